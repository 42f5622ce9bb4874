"""What a cell of text holds: a number, a time, nothing, or words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from latentbench.errors import UsageError

Kind = Literal["empty", "number", "time", "words"]

MISSING = ["", "na", "n/a", "nan", "-nan", "nat", "null", "none", "#n/a", "<na>"]
_GROUPING = " '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_CONSTANTS = {"true": "1", "false": "0"}


def _number(mark: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUPING}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eEdD][-+−]?\d+)?"
    return rf"[-+−]?(?:{digits}|(?i:inf|infinity|true|false))"


#: A number as written with each decimal mark. "1,234" and "1.234" fit both.
NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
TIME_OF_DAY = r"(\d{1,3})[:.](\d\d)(?:[:.](\d\d))?([.,]\d+)?\s*([AaPp][Mm])?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"(?:[A-Za-z]+,? )?(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}[-/]\d\d|\d{8}T"
    rf"|\d{{1,4}}[- /]{_MONTH}[- /]\d+|{_MONTH}[- ]\d+).*"
)
_IS_NUMBER = re.compile("|".join(NUMBER.values()))
_IS_TIME = re.compile(f"{TIME_OF_DAY}|{DATE}")


def kind(cell: str | None, missing: Sequence[str] = ()) -> Kind:
    if cell is None or cell.lower() in MISSING:
        return "empty"
    if _IS_NUMBER.fullmatch(cell):
        return "number"
    if cell in missing:
        return "empty"
    return "time" if _IS_TIME.fullmatch(cell) else "words"


def blanked(column: pd.Series, missing: Sequence[str]) -> pd.Series:
    """A column of text with its missing cells null."""
    return column.mask(column.str.lower().isin(MISSING) | column.isin(missing))


def numbers(column: pd.Series, decimal: str) -> pd.Series:
    """A column of text as floats, NaN wherever a cell is not a number."""
    if decimal == "." and (plain := _plain(column)) is not None:
        return plain
    text = column.where(column.str.fullmatch(NUMBER[decimal])).str.lower().replace(_CONSTANTS)
    text = text.str.replace("−", "-").str.replace("d", "e")
    text = text.str.replace(f"[^-+0-9a-z{decimal}]", "", regex=True).str.replace(",", ".")
    return text.astype("float64[pyarrow]").astype(float)


def decimal_mark(frame: pd.DataFrame, *, point_is_usual: bool) -> str:
    """The mark that the cells which fit only one reading show; an error if it matters and none do."""
    columns = [frame[name] for name in frame]
    if point_is_usual and not any(c.str.contains(",", regex=False).any() for c in columns):
        return "."
    votes, open_cell = {".": 0, ",": 0}, None
    for column in columns:
        point, comma = (column.str.fullmatch(NUMBER[mark]) for mark in ".,")
        votes["."] += (point & ~comma).sum()
        votes[","] += (comma & ~point).sum()
        either = point & comma & column.str.contains("," if point_is_usual else "[.,]")
        if open_cell is None and either.any():
            row = either.idxmax()
            open_cell = f"row {row}, column {column.name!r} holds {column[row]!r}"
    if open_cell and not any(votes.values()):
        raise UsageError(
            f"{open_cell}, whose mark may stand for decimals or for thousands; give the decimal "
            "mark with --decimal . or --decimal ,"
        )
    return "," if votes[","] > votes["."] else "."


def _plain(column: pd.Series) -> pd.Series | None:
    """The quick way, for a column that holds nothing but plainly written numbers."""
    try:
        values = pa.array(column).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return pd.Series(np.asarray(values), column.index, name=column.name)
