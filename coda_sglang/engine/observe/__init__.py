"""What a worker records as it serves: counters, request logs, lost cache and metrics."""
