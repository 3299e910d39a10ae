"""Traces, workloads, load generation and metrics."""
