"""Which waiting request is prepared next."""
