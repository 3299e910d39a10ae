"""Status and metrics. They run on one rank, so they read and change nothing."""
