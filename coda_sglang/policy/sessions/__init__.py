"""Groups requests into sessions, and decides which idle session's KV is evicted first."""
