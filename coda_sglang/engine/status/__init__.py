"""What a worker reports when asked. This runs on one rank, so it reads and changes nothing."""
