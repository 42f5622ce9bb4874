"""Each kind of file, or object in memory, as tables."""

import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentbench.data.recordings.arrays import array_table
from latentbench.data.recordings.cells import decimal_mark
from latentbench.data.recordings.headers import NoValues, grid_table
from latentbench.data.recordings.options import MAX_BYTES, ReadOptions, check_size, match, some
from latentbench.data.recordings.table import Table, unique
from latentbench.data.recordings.text import text_rows
from latentbench.errors import UsageError

#: A sheet with fewer rows of numbers than this holds remarks, not a recording.
FEWEST_ROWS = 5


def file_tables(path: Path, options: ReadOptions) -> dict[str, Table]:
    """A file's tables by name. Only a workbook can have more than one."""
    if not path.is_file():
        raise UsageError(
            "it is a folder; name the files in it" if path.is_dir() else "no such file"
        )
    if not (size := path.stat().st_size):
        raise UsageError("it is empty")
    check_size(size, "bytes", MAX_BYTES)
    try:
        match path.suffix.lower():
            case ".xlsx" | ".xlsm":
                return _sheets(path, options)
            case ".mat":
                return {"": array_table(_matlab(path), options)}
            case ".npy" | ".npz":
                return {"": array_table(_numpy(path), options)}
            case ".parquet" | ".pq":
                return {"": frame_table(_parquet(path), options)}
        rows, delimiter = text_rows(path, options)
        return {"": grid_table(rows, options, delimiter)}
    except UsageError:
        raise
    except Exception as error:  # The libraries share no type of error for a damaged file.
        reason = str(error) or type(error).__name__
        raise UsageError(
            f"it cannot be read as a {path.suffix or 'text'} file: {reason}"
        ) from error


def frame_table(frame: pd.DataFrame, options: ReadOptions) -> Table:
    """An index that is named, or holds times, counts as a column."""
    check_size(frame.size)
    if frame.empty:
        raise UsageError("it is empty")
    labels = frame.columns
    if labels.nlevels > 1:
        levels = [n for n in range(labels.nlevels - 1) if len(labels.unique(n)) > 1]
        frame = frame.set_axis(
            [".".join(filter(None, (str(label[n]) for n in [*levels, -1]))) for label in labels],
            axis=1,
        )
    is_time = frame.index.inferred_type in ("datetime64", "timedelta64", "period", "floating")
    if any(frame.index.names) or is_time:
        frame = frame.rename_axis(frame.index.names if any(frame.index.names) else "time")
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.reset_index(drop=True).set_axis(unique(list(map(str, frame.columns))), axis=1)
    typed = pd.DataFrame({name: _plain_column(frame[name]) for name in frame})
    decimal = options.decimal or decimal_mark(typed.select_dtypes("str"), point_is_usual=True)
    return Table(typed, "row {} (counting from 0)".format, decimal=decimal)


def _plain_column(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind in "biuf":
        # Past 2**53 floats would merge distinct ids.
        is_exact = column.dtype.kind in "bf" or not (column.abs() > 2**53).any()
        return column.astype(float) if is_exact else column.astype("str")
    return column if column.dtype.kind in "mM" else column.astype("str").str.strip()


def _sheets(path: Path, options: ReadOptions) -> dict[str, Table]:
    import openpyxl

    _check_unpacked(path)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        named = match(options.sheet, [sheet.title for sheet in book.worksheets], "sheet")
        tables = {}
        for name in named or [s.title for s in book.worksheets if s.sheet_state == "visible"]:
            book[name].reset_dimensions()
            rows = book[name].iter_rows(values_only=True)
            text = (["" if cell is None else str(cell) for cell in row] for row in rows)
            try:
                tables[name] = grid_table(text, options)
            except UsageError as error:
                if named or not isinstance(error, NoValues):
                    raise UsageError(f"sheet {name!r}: {error}") from error
    if not tables:
        raise UsageError("no sheet holds a table of numbers")
    if not named:
        tables = {n: t for n, t in tables.items() if len(t.frame) >= FEWEST_ROWS} or tables
        if len(tables) > 1:
            listing = some(f"{n} ({len(t.frame)} x {t.frame.shape[1]})" for n, t in tables.items())
            raise UsageError(
                f"choose among its sheets with --sheet ('*' makes each a sequence): {listing}"
            )
    for name, table in tables.items():
        table.notes.insert(0, f"read the sheet {name!r}")
    return tables


def _matlab(path: Path) -> dict[str, Any]:
    import h5py
    import pymatreader

    shapes = [shape for _, shape, _ in pymatreader.whosmat(path)]
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            shapes = []
            file.visititems(lambda _, item: shapes.append(getattr(item, "shape", None) or ()))
    check_size(sum(map(math.prod, shapes)))
    with warnings.catch_warnings(action="ignore"):
        content = pymatreader.read_mat(path)
    # Version 7.3 gives its variables in no fixed order.
    return _sorted(content) if h5py.is_hdf5(path) else content


def _sorted(content: Any) -> Any:
    if isinstance(content, dict):
        return {name: _sorted(content[name]) for name in sorted(content) if name[0] != "#"}
    return [_sorted(item) for item in content] if isinstance(content, list) else content


def _numpy(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        _check_unpacked(path)
    try:
        content = np.load(path, mmap_mode="r")
        if not isinstance(content, np.ndarray):
            with content:
                content = dict(content)
    except ValueError as error:
        raise UsageError(
            "it is damaged, or holds pickled Python objects, which are never loaded; save "
            "sequences of different lengths with numpy.savez(path, *sequences)"
        ) from error
    if isinstance(content, dict) and list(content) == [f"arr_{n}" for n in range(len(content))]:
        return list(content.values()) if len(content) != 1 else content["arr_0"]
    return content


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    layout = pyarrow.parquet.read_metadata(path)
    check_size(layout.num_rows * layout.num_columns)
    return pd.read_parquet(path)


def _check_unpacked(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(item.file_size for item in archive.infolist()), "unpacked bytes", MAX_BYTES)
