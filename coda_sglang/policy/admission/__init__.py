"""Decides which waiting request starts next, and which requests are parked under overload."""
