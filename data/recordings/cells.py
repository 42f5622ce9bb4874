"""What a cell of text holds: a number, a time, nothing, or words."""

import contextlib
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from latentbench.errors import UsageError

Kind = Literal["empty", "number", "time", "words"]

MISSING = ["", "na", "n/a", "nan", "-nan", "nat", "null", "none", "#n/a", "<na>"]
_MISSING = pa.array(MISSING, pa.large_string())
_GROUPING = " '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_CONSTANTS = {"true": "1", "false": "0"}


def _number(mark: str, group: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_GROUPING}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eEdD][-+−]?\d+)?"
    return rf"[-+−]?(?:{digits}|(?i:inf|infinity|true|false))"


#: A number as written with each decimal mark. "1,234" and "1.234" fit both.
NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
#: A number with something about it, such as "2 kg", "$5" or "(1.3)".
QUANTITY = r"[^\w#]{0,3}\d[\d.,]*\s?\D{0,5}"
TIME_OF_DAY = r"(\d{1,3})[:.](\d\d)(?:[:.](\d\d))?([.,]\d+)?\s*([AaPp][Mm])?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}|\d{4}[-/]\d\d|\d{8}"
    rf"|\d{{1,4}}(?:st|nd|rd|th)?[- /]?{_MONTH}[- /]?\d+|{_MONTH}[- ]\d+(?:(?:st|nd|rd|th)?,? \d+)?"
)
_HOUR = r"(?:,? +|[T_])\d[-+\d:.]*(?:,\d{3})?(?: ?[A-Za-z]{1,5}| ?[-+]\d\d:?\d\d)*"
DATE = rf"(?:[A-Za-z]+,? )?(?:{_DAY})(?:{_HOUR})?"
_IS_NUMBER = re.compile("|".join(NUMBER.values()), re.ASCII)
_IS_TIME = re.compile(f"{TIME_OF_DAY}|{DATE}")


def kind(cell: str | None, missing: Sequence[str] = ()) -> Kind:
    if cell is None or cell.lower() in MISSING:
        return "empty"
    if _IS_NUMBER.fullmatch(cell):
        return "number"
    if cell in missing:
        return "empty"
    return "time" if _IS_TIME.fullmatch(cell) else "words"


def matches(column: pd.Series, pattern: str) -> pd.Series:
    """Where a column of text matches in full, by Arrow's engine: quick, and with ASCII digits."""
    found = pc.match_substring_regex(pa.array(column), f"^(?:{pattern})$").fill_null(False)
    return pd.Series(np.asarray(found), column.index)


def share_matching(column: pd.Series, pattern: str) -> float:
    """Of the first cells that are not missing."""
    return float(matches(column.dropna().head(200), pattern).mean())


def blanked(column: pd.Series, missing: Sequence[str]) -> pd.Series:
    """A column of text with its missing cells null."""
    text = pa.array(column)
    is_code = pc.is_in(text, pa.array(missing, text.type))
    absent = np.asarray(pc.or_(pc.is_in(pc.ascii_lower(text), _MISSING), is_code))
    return column.mask(absent) if absent.any() else column


def numbers(column: pd.Series, decimal: str) -> pd.Series:
    """A column of text as floats, NaN wherever a cell is not a number."""
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # Most columns need no tidying.
            return _parsed(column)
    text = column.where(matches(column, NUMBER[decimal])).str.lower().replace(_CONSTANTS)
    text = text.str.replace("−", "-").str.replace("d", "e")
    text = text.str.replace(f"[^-+0-9a-z{decimal}]", "", regex=True).str.replace(",", ".")
    return _parsed(text)


def decimal_mark(frame: pd.DataFrame, *, point_is_usual: bool) -> str:
    """The mark of the cells that fit only one reading. If none does, and it matters, an error."""
    columns = [frame[name] for name in frame]
    if point_is_usual and not any(c.str.contains(",", regex=False).any() for c in columns):
        return "."
    votes, doubts = {".": 0, ",": 0}, []
    for column in columns:
        point, comma = (matches(column, NUMBER[mark]) for mark in ".,")
        own = (point & ~comma).sum(), (comma & ~point).sum()
        votes["."] += own[0]
        votes[","] += own[1]
        either = point & comma & column.str.contains("," if point_is_usual else "[.,]")
        if either.any() and not any(own):
            doubts.append((column, either.idxmax()))
    mark = "," if votes[","] > votes["."] else "."
    for column, row in doubts:
        # Whatever other columns show, 1,360 among numbers such as 965 is no sure decimal.
        among_hundreds = mark in column[row] and matches(column, r"-?\d{3}").any()
        if among_hundreds or not any(votes.values()):
            raise UsageError(
                f"row {row}, column {column.name!r} holds {column[row]!r}, whose mark may stand "
                "for decimals or for thousands; give the decimal mark with --decimal . or "
                "--decimal ,"
            )
    return mark


def _parsed(column: pd.Series) -> pd.Series:
    values = np.asarray(pa.array(column).cast(pa.float64()))
    return pd.Series(values, column.index, name=column.name)
