"""Who waits when a worker cannot serve everyone on time."""
