"""Text on its way to a terminal, where no character of it may act as a command."""

import sys


def printable(text: str) -> str:
    """Spell out control, format and unassigned characters as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(text: str) -> None:
    """One line of progress or warning, on stderr."""
    print(printable(text), file=sys.stderr, flush=True)
