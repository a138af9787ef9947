"""Errors that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Names a cause and a remedy. The commands print it as one line, with no traceback."""


class Stopped(Exception):
    """A signal asked the command to stop, and it has. The arguments are what was saved, and the signal's number."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    names = list(valid)
    near = [other for other in names if other.endswith(f"-{name}")] or get_close_matches(name, names, n=1)
    remedy = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}"
    return UserError(f"unknown {kind} {name!r}: {remedy}")


def some(items: Iterable[object], most: int = 5) -> str:
    """A list short enough for a one-line message."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
