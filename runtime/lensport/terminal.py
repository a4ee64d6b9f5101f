"""Print text to a terminal so that none of its characters can act as a command."""

import sys


def printable(text: str) -> str:
    """Spell out control, format and unassigned characters as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(text: str) -> None:
    """Print one line of progress or warning to stderr."""
    print(printable(text), file=sys.stderr, flush=True)
