"""The error that commands show as one line, with no traceback."""


class CommandError(ValueError):
    """Something the user can put right: an option, a file or a server."""
