"""Finds how many agents a node carries, and the command that starts it."""
