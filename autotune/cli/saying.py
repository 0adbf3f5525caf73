"""Progress and notes for the user. Unlike `display`, this is quick to import."""

import sys


def say(text: str) -> None:
    """Writes a line to standard error, since standard output is for results."""
    print(text, file=sys.stderr, flush=True)
