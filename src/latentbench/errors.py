"""The errors and notices that reach users as a message, with no traceback."""

import difflib
import sys
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in a name, an option or a file. The message names the cause and the remedy."""


class Unavailable(Exception):
    """Outside data is absent and could not be downloaded. The message says where to put it."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a misspelt name, with the nearest names, or all of them if none is near."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=3, cutoff=0.5):
        return UsageError(f"unknown {kind} {name!r}; nearest: {', '.join(nearest)}")
    return UsageError(f"unknown {kind} {name!r}; known: {', '.join(names) or 'none'}")


def tell(message: str) -> None:
    """Print a notice on standard error, which leaves standard output to results."""
    print(message, file=sys.stderr, flush=True)
