"""Finding the table in a grid of cells: past its titles, under its header, before its notes."""

import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from latentbench.data.recordings import cells
from latentbench.data.recordings.clock import CLOCK_NAME, words_of
from latentbench.data.recordings.options import MAX_CHANNELS, ReadOptions, check_size, split
from latentbench.data.recordings.table import Table, unique
from latentbench.errors import UsageError

#: The values must start within this many rows, or fewer if the rows are very long.
HEAD = 400
#: "#N/A" and "#DIV/0!" are a spreadsheet's values, not comments.
COMMENT = r"(?:#|%|//)(?:$|[^A-Z]|[A-Z](?:$|[^A-Z/]))"
SUMMARY = re.compile(r"(?i)(?:(?:grand )?totals?|sum|mean|average|median|min|max|sd|std\w*)\W*")
UNIT = re.compile(
    r"\[.*\]|\(.*\)|[-%]|[°º].?|(?i:deg\w*|volts?|sec\w*|min|rad|rpm|bar|psi|ppm|a\.?u\.?)"
    r"|[numcdhkMµμ]?(?:m|s|g|V|A|N|W|J|K|Pa|Hz|Nm|Nmm|N\.mm?|[lL])(?:[/^²³].*)?"
)
ROWS_ARE_STEPS = ["time", "channel"]

Row = list[str | None]


class NoValues(UsageError):
    """A grid with no table of numbers in it."""


def row_range(options: ReadOptions) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d{0,8})?:([1-9]\d{0,8})?", options.rows or ":")
    if not found:
        raise UsageError(f"--rows must be FIRST:LAST, counted from 1, not {options.rows!r}")
    return int(found[1] or 1), int(found[2] or sys.maxsize)


def grid_table(rows: Iterable[Sequence[str]], options: ReadOptions, delimiter: str = "") -> Table:
    """The table in rows of cells. A spreadsheet has no delimiter."""
    if split(options.axes) not in ([], ROWS_ARE_STEPS):
        raise UsageError("a table's axes can only be time,channel; save it with one row a step")
    grid = _grid(rows, options)
    # The length of each cell's text; NaN past the end of a short row.
    sizes = pd.DataFrame(np.column_stack([grid[i].str.len() for i in grid]), grid.index, dtype="f4")
    head: list[Row] = grid.head(HEAD).to_numpy(object, na_value=None).tolist()
    start = _first_values(head, split(options.missing), grid.index[0])
    notes: list[str] = []
    steps = _steps(grid.iloc[start:], sizes.iloc[start:], delimiter, notes)
    body, filled = grid.loc[steps], sizes.loc[steps] > 0
    with_values = np.flatnonzero(filled.any()).tolist()
    header = _header(head[:start], body, filled, delimiter, notes)
    names = _names(header, with_values) if header else [""] * grid.shape[1]
    used = sorted({*with_values, *(i for i in grid if names[i])})
    frame = body[used].set_axis(unique([names[i] for i in used]), axis=1)
    if not any(names) and len(used) > max(len(frame), 10) and split(options.axes) != ROWS_ARE_STEPS:
        raise UsageError(
            f"with {len(frame)} rows, {len(used)} columns and no header, its time axis is "
            "ambiguous; save it with one row a step or, if it has that, give --axes time,channel"
        )
    if start:
        notes.insert(0, f"the values start in row {grid.index[start]}")
    decimal = options.decimal or cells.decimal_mark(frame, point_is_usual=delimiter != ";")
    if decimal == ",":
        notes.append("the decimal mark is a comma")
    return Table(frame, notes=notes, decimal=decimal)


def _grid(rows: Iterable[Sequence[str]], options: ReadOptions) -> pd.DataFrame:
    """Stripped text, indexed by row number; null past the end of a short row."""
    first, last = row_range(options)
    remaining, chunks, height, width = islice(rows, first - 1, last), [], 0, 0
    size = HEAD
    while chunk := list(islice(remaining, size)):
        height, width = height + len(chunk), max(width, *map(len, chunk))
        check_size(width, "columns", 4 * MAX_CHANNELS)
        check_size(height * width, "cells")
        columns = (pa.array(column, pa.large_string()) for column in zip_longest(*chunk))
        stripped = {str(i): pc.utf8_trim_whitespace(each) for i, each in enumerate(columns)}
        chunks.append(pa.table(stripped or {"0": pa.nulls(len(chunk), pa.large_string())}))
        size = 1_000_000 // max(width, 10)
    if not width:
        raise NoValues("it is empty")
    grid = pa.concat_tables(chunks, promote_options="default").to_pandas()
    return grid.set_axis(range(first, first + height)).set_axis(range(width), axis=1)


def _first_values(head: list[Row], missing: list[str], first_row: int) -> int:
    """The first row of values. Titles may hold numbers too, but not a full row of them."""
    head = head[: max(40, 40_000 // len(head[0]))]
    kinds = [[cells.kind(cell, missing) for cell in row] for row in head]
    with_values = [row for row in kinds if {"number", "time"} & set(row)]
    if not with_values:
        raise NoValues("it holds no table of numbers")
    later = with_values[len(with_values) // 2 :]
    tallies = [Counter(column) for column in zip(*later, strict=True)]
    valued = [i for i, n in enumerate(tallies) if n["number"] + n["time"] > n["words"]]
    words = [sum(row[i] == "words" for i in valued) for row in kinds]
    values = [sum(row[i] in ("number", "time") for i in valued) for row in kinds]
    usual = statistics.median_low(
        len(row) - row.count("empty") - row.count("words") for row in later
    )
    full = [r for r in range(len(head)) if not words[r] and 2 * values[r] > usual]
    if not full:
        raise NoValues("it holds no table of numbers")
    if _is_numbered_header(head[full[0]], head[full[0] + 1 :]) and not any(words[: full[0]]):
        return full[0] + 1

    def is_values(r: int) -> bool:
        """Words among values are a fault to report, unless the row is like "time, 400, 410"."""
        if not words[r] or not values[r]:
            return not words[r]
        above = next((a for a in range(r - 1, -1, -1) if words[a] and not values[a]), None)
        under_header = above is not None and 2 * words[above] > len(valued)
        labels = pd.to_numeric(pd.Series(head[r]), errors="coerce").dropna()
        could_label = values[r] < words[r] or (labels.diff().dropna() > 0).all()
        return under_header or kinds[r][valued[0]] != "words" or not could_label

    start = full[0]
    while start and is_values(start - 1):
        start -= 1
    # Empty rows, and a title over a column of words, hold no step.
    while not values[start] and (
        not any(head[start]) or ("words" in kinds[start] and not any(words[:start]))
    ):
        start += 1
    if len(passed := [r for r in range(start) if values[r] and not words[r]]) > 4:
        raise UsageError(
            f"it has values from row {first_row + passed[0]} and again, after some text, from row "
            f"{first_row + start}; choose one table with --rows"
        )
    return start


def _is_numbered_header(row: Row, below: list[Row]) -> bool:
    """Whether this is the 0, 1, 2 that pandas writes over columns that have no names."""
    labels = row[1:] if row[0] == "" else row
    if labels != [str(i) for i in range(len(labels))] or not below:
        return False
    return row[0] == "" or not any(
        cell.isdecimal() for later in below for cell in filter(None, later)
    )


def _steps(grid: pd.DataFrame, sizes: pd.DataFrame, delimiter: str, notes: list[str]) -> pd.Index:
    """The rows that are steps."""
    counts = (sizes > 0).sum(axis=1)
    end = (counts > 0)[::-1].idxmax()
    counts, lengths, first = counts.loc[:end], sizes.loc[:end].count(axis=1), grid[0].loc[:end]
    width = int(lengths[counts > 0].mode().max())
    skipped = cells.matches(first, f"{COMMENT}.*")
    skipped &= skipped.mean() < 0.5  # Otherwise they are labels such as "#1".
    if delimiter and width > 1:
        skipped |= (lengths <= 1) & (counts == 0)
    for row in counts.index[:0:-1]:
        column = (sizes.loc[row] > 0).idxmax()
        text = grid.at[row, column] if counts[row] else ""
        is_remark = counts[row] == 1 and cells.kind(text) == "words" and counts.median() > 1
        is_summary = SUMMARY.fullmatch(text) and (grid[column] == text).sum() == 1
        if text and not is_remark and not is_summary:
            break
        skipped[row] = True
    if skipped.any():
        notes.append(
            f"skipped {skipped.sum()} blank, comment or summary rows, from row {skipped.idxmax()}"
        )
    uneven = ~skipped & (lengths != width) & (width > 1)
    if delimiter == " " and uneven.any():
        row = uneven.idxmax()
        raise UsageError(
            f"row {row} has {lengths[row]} cells where the others have {width}, and spaces cannot "
            "show which column is meant; write NaN for a missing value, or choose rows with --rows"
        )
    if delimiter and (short := uneven & (lengths < width)).any():
        notes.append(
            f"{short.sum()} rows end early, from row {short.idxmax()}; the rest is missing"
        )
    return skipped.index[~skipped]


def _header(
    above: list[Row], body: pd.DataFrame, has_value: pd.DataFrame, delimiter: str, notes: list[str]
) -> list[Row]:
    """The rows of labels over the values, last first."""
    counts = has_value.sum()
    used = np.flatnonzero(2 * counts > len(body)).tolist() or [int(counts.idxmax())]
    block: list[Row] = []
    for row in reversed(above):
        is_comment = re.match(COMMENT, row[0] or "")
        row = _uncommented(row, delimiter)
        row = _rejoined(row) if delimiter == " " else row
        filled = [i for i, cell in enumerate(row) if cell]
        is_title = len(filled) == 1 and filled[0] <= used[0] and (len(used) > 1 or bool(block))
        # Under several rows of labels, pandas gives the name of the index a row of its own.
        is_title = is_title and not (not block and CLOCK_NAME.fullmatch(words_of(row[0] or " ")))
        if block and (not filled or is_title or cells.kind(row[0]) == "number"):
            break
        if is_title and is_comment:
            continue
        if is_title and (delimiter != "," or len(used) != 2):
            break
        if filled:
            block.append(row)
    if not block or not delimiter:
        return block
    named = max(sum(cell is not None for cell in row) for row in block)
    if delimiter == " ":  # Spaces leave no empty cells, so labels fit only one to a column.
        block = list(takewhile(lambda row: sum(map(bool, row)) == len(used), block)) or block[:1]
        named = sum(map(bool, block[0]))
    if named <= used[-1] or (delimiter == " " and named > len(used)):
        return _misfit_header(block[0][:named], body[used], delimiter, notes)
    stray = has_value.iloc[:, named:].any(axis=1)
    if stray.any() and len(block) == 1:
        raise UsageError(
            f"row {stray.idxmax()} has more cells than the {named} that the header names; mend "
            "it, or choose rows with --rows"
        )
    return block


def _uncommented(row: Row, delimiter: str) -> Row:
    """The labels in a header such as "# x y", as NumPy writes it."""
    if not row[0] or not re.match(r"[#%]", row[0]):
        return row
    first = row[0].lstrip("#% ")
    if not first:
        return [*row[1:], None] if delimiter == " " else row
    if not any(row[1:]) and delimiter != " ":
        labels: Row = [*first.split()]
        if len(labels) == len(row):
            return labels
    return [first, *row[1:]]


def _rejoined(row: Row) -> Row:
    """With "time (s)" as one label again, where spaces split it."""
    labels: list[str] = []
    for word in filter(None, row):
        if labels and word[0] in "([" and labels[-1][0] not in "([":
            labels[-1] += f" {word}"
        else:
            labels.append(word)
    return [*labels, *[None] * (len(row) - len(labels))]


def _misfit_header(labels: Row, body: pd.DataFrame, delimiter: str, notes: list[str]) -> list[Row]:
    """What to make of labels that are not one to a column."""
    width = body.shape[1]
    counts_rows = (cells.numbers(body.iloc[:, 0], ".").diff().iloc[1:] == 1).all()
    if width == len(labels) + 1 and counts_rows and width > 2:
        return [["", *labels]]  # R and pandas leave row numbers without a label.
    whole = body.apply(lambda column: column.fillna("0").str.fullmatch(r"-?\d+")).to_numpy().all()
    if delimiter == "," and whole and width <= 2 * len(labels):
        raise UsageError(
            f"the header names {len(labels)} columns but row {body.index[0]} has {width} cells; "
            "if its commas are decimal marks, give --decimal , or else skip the header with --rows"
        )
    notes.append("the row above the values does not fit them, so the columns are numbered")
    return []


def _names(header: list[Row], used: list[int]) -> list[str]:
    """Labels are joined from the bottom up, as in "nose.x", until they tell the columns apart."""
    # OptiTrack puts a row of serial numbers between its markers' names and their coordinates.
    header = [
        row
        for depth, row in enumerate(header)
        if not (depth and next(filter(None, row)) in ("ID", "Parent"))
        and not (depth == 0 < len(header) - 1 and _is_units(row))
    ]
    names = [label or "" for label in header[0]]
    for row in header[1:]:
        counts = Counter(names[i] for i in used)
        if len(counts) == len(used) and "" not in counts:
            break
        label = ""  # A merged cell has its text in its first column alone.
        for i, own in enumerate(row):
            label = own or label
            if not names[i]:
                names[i] = own or ""
            elif label and not (counts[names[i]] == 1 and CLOCK_NAME.fullmatch(words_of(names[i]))):
                names[i] = f"{label}.{names[i]}"
    if not names[0] and 0 in used:
        names[0] = "row index"
    return [" ".join(name.split()) for name in names]


def _is_units(row: Row) -> bool:
    labels = [label for label in row if label]
    return 2 * sum(bool(UNIT.fullmatch(label)) for label in labels) > len(labels)
