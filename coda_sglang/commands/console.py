"""Terminal output. Text from traces and servers is shown as it is, never interpreted."""

from rich.console import Console

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: str, console: Console = stdout) -> None:
    console.print(printable(text, console), soft_wrap=True)


def printable(text: str, console: Console = stdout) -> str:
    """One line, with control characters spelled out so that a terminal cannot obey them."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return shown.encode(console.encoding, "backslashreplace").decode(console.encoding)


def print_error(message: str) -> None:
    say(f"coda: {message}", stderr)
