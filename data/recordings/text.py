"""A text file as rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from bs4 import UnicodeDammit

from latentbench.data.recordings.cells import QUANTITY, kind
from latentbench.data.recordings.headers import HEAD, row_range
from latentbench.data.recordings.options import ReadOptions, check_size
from latentbench.errors import UsageError

#: A space stands for any run of white space. Where two serve equally well, the first is taken.
DELIMITERS = "\t;|, "
#: Tried in order where there is no byte-order mark.
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
#: A line with its ending, which Python on Windows often writes as "\r\r\n".
LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")


def text_rows(path: Path, options: ReadOptions) -> tuple[Iterator[list[str]], str]:
    """The rows and the delimiter."""
    text = UnicodeDammit(path.read_bytes(), user_encodings=ENCODINGS).unicode_markup or ""
    if "\0" in text[:4096]:
        raise UsageError(
            "this is not a text table, nor named as .xlsx, .mat, .npy, .npz or .parquet; save it "
            "as one of those, or as CSV in UTF-8"
        )

    def lines() -> Iterator[str]:
        return (line[0] for line in LINE.finditer(text))

    first, last = row_range(options)
    head = [line for line in islice(lines(), first - 1, min(last, first + HEAD)) if line.strip()]
    body = head[len(head) // 2 :][-20:]
    delimiter = max(DELIMITERS, key=lambda delimiter: _merit(body, delimiter, options))
    if delimiter != " ":
        check_size(text.count(delimiter), "cells")
    check_size(text.count("\n"), "rows")
    return _split(lines(), delimiter), delimiter


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _merit(lines: list[str], delimiter: str, options: ReadOptions) -> tuple[int, bool]:
    """How many digits land in cells that are numbers or times, and whether anything is split."""
    rows = [row for line in lines for row in _split([line[:100_000]], delimiter)]
    found = [cell.strip() for row in rows for cell in row]
    values = "".join(c for c in found if kind(c) != "words" or re.fullmatch(QUANTITY, c))
    splits = 2 * sum(len(row) > 1 for row in rows) > len(rows) and delimiter != options.decimal
    return sum(map(str.isdigit, values)), splits
