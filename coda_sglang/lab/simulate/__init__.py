"""Runs SGLang's real scheduler on a simulated GPU."""
