"""What a worker reports when asked. This runs on one rank, so it must not change any state."""
