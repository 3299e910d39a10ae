"""Terminal output. Text from traces and servers is shown as it is, never interpreted."""

from rich.console import Console

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: str, console: Console = stdout) -> None:
    """Prints one line, with control characters spelled out so that a terminal cannot obey them."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = console.encoding
    console.print(shown.encode(encoding, "backslashreplace").decode(encoding), soft_wrap=True)


def print_error(message: str) -> None:
    say(f"coda: {message}", stderr)
