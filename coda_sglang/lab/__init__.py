"""The laboratory: what people use beside a server. No server loads it."""
