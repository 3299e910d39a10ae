"""Which waiting request is prepared next, and who waits under overload."""
