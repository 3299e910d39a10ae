"""Turns sessions into load, sends it to a server, and measures the result."""
