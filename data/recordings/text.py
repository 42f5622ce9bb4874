"""A text file as rows of cells."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import charset_normalizer

from latentbench.data.recordings.cells import kind
from latentbench.data.recordings.headers import HEAD, row_range
from latentbench.data.recordings.options import ReadOptions, check_size
from latentbench.errors import UsageError

#: A space stands for any run of white space. Where two serve equally well, the first is taken.
DELIMITERS = "\t;|, "
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def text_rows(path: Path, options: ReadOptions) -> tuple[Iterator[list[str]], str]:
    """The rows and the delimiter."""
    text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1).best()
    if text is None or "\0" in str(text):
        raise UsageError(
            "this is not a text table, nor named as .xlsx, .mat, .npy, .npz or .parquet; save it "
            "as one of those, or as CSV in UTF-8"
        )

    def lines() -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(text.raw), text.encoding)

    first, last = row_range(options)
    head = [line for line in islice(lines(), first - 1, min(last, first + HEAD)) if line.strip()]
    body = head[len(head) // 2 :][-20:]
    delimiter = max(DELIMITERS, key=lambda delimiter: _merit(body, delimiter, options))
    if delimiter != " ":
        check_size(text.raw.count(delimiter.encode()), "cells")
    check_size(text.raw.count(b"\n"), "rows")
    return _split(lines(), delimiter), delimiter


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    lines = (line.lstrip("\ufeff") for line in lines)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _merit(lines: list[str], delimiter: str, options: ReadOptions) -> tuple[int, bool]:
    """How many digits land in cells that are numbers or times, and whether anything is split."""
    rows = [row for line in lines for row in _split([line[:100_000]], delimiter)]
    values = "".join(cell for row in rows for cell in row if kind(cell.strip()) != "words")
    splits = 2 * sum(len(row) > 1 for row in rows) > len(rows) and delimiter != options.decimal
    return sum(map(str.isdigit, values)), splits
