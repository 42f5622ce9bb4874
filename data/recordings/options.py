"""What a user can say about a recording, and the limits on its size."""

import csv
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from latentbench.errors import UsageError

MAX_BYTES = 500_000_000
MAX_VALUES = 50_000_000
MAX_CHANNELS = 5_000


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a recording. Lists of names are comma-separated, and * matches any text.

    Attributes:
        outputs: The columns or variables to model. By default, all the numbers with no other role.
        inputs: The columns or variables that drive the system.
        truth: The columns or variables of true states or behaviour, which r2 decodes.
        exclude: The columns or variables to leave out.
        id: The columns that tell sequences apart, or "none".
        time: The column or variable of times, or "none" to take the rows as evenly spaced.
        missing: The numbers or words that mean a missing value, such as -200.
        fill_gaps: Insert missing steps where time skips, and hold inputs over their gaps.
        axes: An array's axes in order, such as sequence,time,channel.
        sheet: The sheets of a workbook. Each is a sequence.
        rows: The part of a table to read, header included, as FIRST:LAST, counted from 1.
        decimal: The decimal mark, where the file leaves it open.
    """

    outputs: Sequence[str] = ()
    inputs: Sequence[str] = ()
    truth: Sequence[str] = ()
    exclude: Sequence[str] = ()
    id: Sequence[str] = ()
    time: str | None = None
    missing: Sequence[str] = ()
    fill_gaps: bool = False
    axes: Sequence[str] = ()
    sheet: Sequence[str] = ()
    rows: str | None = None
    decimal: Literal[".", ","] | None = None


def split(listed: object, whole: Iterable[str] = ()) -> list[str]:
    """The items of a list, or of comma-separated text that is not itself one of `whole`."""
    if listed is None:
        return []
    if not isinstance(listed, str):
        items = listed if isinstance(listed, Iterable) else [listed]
        return [part for item in items for part in split(str(item), whole)]
    if listed in whole:
        return [listed]
    return [item.strip() for item in next(csv.reader([listed]), []) if item.strip()]


def match(listed: object, names: Sequence[str], kind: str = "column") -> list[str]:
    """The names that a user's list picks, in its order. A name also picks its `name[0]`, ..."""
    found: list[str] = []
    for item in split(listed, names):
        pattern = item.replace("[", "[[]")
        picked = [item] if item in names else []
        picked = picked or [
            name
            for name in names
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + "[[]*]")
        ]
        if not picked:
            nearest = difflib.get_close_matches(item, names, n=1)
            hint = f"did you mean {nearest[0]!r}? It has" if nearest else "it has"
            raise UsageError(f"there is no {kind} {item!r}; {hint} {some(names)}")
        found += picked
    return list(dict.fromkeys(found))


def some(names: Iterable[str], most: int = 20) -> str:
    """Names for a message, cut short if they are many."""
    shown = list(names)
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def check_size(count: int, what: str = "values", limit: int = MAX_VALUES) -> None:
    if count > limit:
        raise UsageError(
            f"{count:,} {what} are over the limit of {limit:,}; save a shorter, coarser or "
            "narrower part of the recording"
        )
