"""The subcommands of `coda`, and the options and output that they share."""
