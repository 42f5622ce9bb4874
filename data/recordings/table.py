"""The one form that every kind of file is brought to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True, eq=False)
class Table:
    """Uniquely named columns of numbers, times or text, one row a step."""

    frame: pd.DataFrame
    #: Where the row with this index is to be found, in the user's terms.
    place: Callable[[Any], str] = "row {}".format
    #: What was decided on the way here, for the user to check.
    notes: list[str] = field(default_factory=list)
    #: The decimal mark of numbers that are still text.
    decimal: str = "."
    #: Each row's sequence and time, where an array's layout gives them and no column does.
    sequence: pd.Series | None = None
    time: pd.Series | None = None
    #: The file's variables that are not in the frame.
    unread: Sequence[str] = ()

    def cell(self, column: str, wrong: pd.Series) -> str:
        """The place of the first cell that is `wrong`."""
        return f"{self.place(wrong.idxmax())}, column {column!r}"


def unique(names: list[str]) -> list[str]:
    """The names, with an empty one replaced by its position and a repeated one numbered."""
    result: dict[str, None] = {}
    for position, given in enumerate(names):
        name, copy = given or str(position), 1
        while name in result:
            copy += 1
            name = f"{given or position} ({copy})"
        result[name] = None
    return list(result)
