"""What `coda simulate` runs and how long its GPU takes. engine/sim/ does the running."""
