"""A user's recordings, from files or from memory, as sequences with names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentbench.contract import Sequences
from latentbench.data.recordings.arrays import array_table
from latentbench.data.recordings.columns import Part, sequences_of
from latentbench.data.recordings.files import file_tables, frame_table
from latentbench.data.recordings.options import ReadOptions, check_size, some
from latentbench.data.recordings.table import Table, unique
from latentbench.errors import UsageError

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclass(frozen=True, eq=False)
class Recording:
    data: Sequences
    #: True states or behaviour, NaN where missing. D is 0 where none are named.
    truth: Float[np.ndarray, "N T D"]
    ids: list[str]
    output_names: list[str]
    input_names: list[str]
    truth_names: list[str]
    #: What the reader decided, for the user to check.
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        """What `latentbench inspect --json` prints."""
        rows = self.data.flat[self.data.within]
        first, last = ([None if np.isnan(v) else float(v) for v in rows[at]] for at in (0, -1))
        return {
            "sequences": len(self.data),
            "steps": self.data.steps,
            "lengths": self.data.lengths.tolist(),
            "ids": self.ids,
            "outputs": self.output_names,
            "inputs": self.input_names,
            "truth": self.truth_names,
            "missing": int(np.isnan(rows).sum()),
            "first": first,
            "last": last,
            "notes": self.notes,
        }


def read(source: Any, **options: Any) -> Recording:
    """Read a path, an array, a pandas frame, a mapping of arrays, a list of these, or Sequences.

    The options are the fields of `ReadOptions`.
    """
    return read_with(source, ReadOptions(**options))


def read_with(source: Any, options: ReadOptions) -> Recording:
    if isinstance(source, Sequences):
        source, options = _unpadded(source, options)
    parts: list[tuple[str, str, Part]] = []
    size = 0
    for label, title, item in _sources(source):
        with _naming(title):
            tables = _tables(item, options)
        for sheet, table in tables.items():
            several = len(tables) > 1
            where = f"{title}, sheet {sheet!r}" if several else title
            with _naming(where):
                part = sequences_of(table, options)
                parts.append((f"{label}/{sheet}" if several else label, where, part))
                check_size(size := size + sum(each.size for each in part.sequences.values()))
    return _gather(parts, options)


def _unpadded(data: Sequences, options: ReadOptions) -> tuple[dict[str, Any], ReadOptions]:
    arrays = {"y": data.flat, "u": data.inputs}
    content = {
        name: [sequence[:end] for sequence, end in zip(array, data.lengths, strict=True)]
        for name, array in arrays.items()
        if array.size
    }
    outputs, inputs = options.outputs or "y", options.inputs or list(content)[1:]
    return content, replace(options, outputs=outputs, inputs=inputs, axes="time,channel")


def _sources(source: Any) -> list[tuple[str, str, Any]]:
    """Each source with a label for its sequences and a title for messages."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    if not items:
        raise UsageError("there is nothing to read")
    if all(isinstance(item, str | os.PathLike) for item in items):
        paths = [Path(item) for item in items]
        if len({path.resolve() for path in paths}) < len(paths):
            raise UsageError("a file is named twice, which could put the test data in training")
        stems_differ = len({path.stem for path in paths}) == len(paths)
        return [(path.stem if stems_differ else str(path), str(path), path) for path in paths]
    if len(items) > 1 and all(isinstance(item, pd.DataFrame | pd.Series) for item in items):
        return [(str(n), f"frame {n}", item) for n, item in enumerate(items)]
    is_nested = all(isinstance(item, list | tuple) for item in items)
    if is_nested and len(set(map(len, items))) == 1 and all(map(np.isscalar, items[0])):
        source = np.array(items)  # Lists of numbers are rows, unless they differ in length.
    is_frame = len(items) == 1 and isinstance(items[0], pd.DataFrame | pd.Series)
    return [("0", "the data", items[0] if is_frame else source)]


def _tables(item: Any, options: ReadOptions) -> Mapping[str, Table]:
    if isinstance(item, Path):
        return file_tables(item, options)
    if isinstance(item, pd.DataFrame | pd.Series):
        return {"": frame_table(pd.DataFrame(item), options)}
    return {"": array_table(item, options)}


@contextmanager
def _naming(title: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{title}: {error}") from error
    except MemoryError as error:
        raise UsageError(f"{title}: it is too large for the memory available") from error


def _gather(parts: list[tuple[str, str, Part]], options: ReadOptions) -> Recording:
    _, first_title, first = parts[0]
    names = first.outputs + first.inputs + first.truth
    ids, sequences = [], []
    for label, title, part in parts:
        own = part.outputs + part.inputs + part.truth
        if differing := sorted(set(own) ^ set(names)):
            raise UsageError(
                f"{title} and {first_title} differ in the columns {some(differing)}; name the "
                "columns that they share with --outputs"
            )
        if part.step and first.step and abs(part.step / first.step - 1) > 0.02:
            raise UsageError(
                f"{title} has time steps of {part.step:.6g} and {first_title} of {first.step:.6g}; "
                "resample one, or --time none takes the steps as equal"
            )
        order = pd.Index(own).get_indexer(names)
        for name, values in part.sequences.items():
            ids.append(f"{label}/{name}" if name and len(parts) > 1 else name or label)
            sequences.append(values[:, order])
    lengths = [len(sequence) for sequence in sequences]
    check_size(len(lengths) * max(lengths) * len(names), "values, once padded to one length,")
    padded = np.full((len(lengths), max(lengths), len(names)), np.nan)
    ends = len(first.outputs), len(first.outputs) + len(first.inputs)
    for number, sequence in enumerate(sequences):
        padded[number, : len(sequence)] = sequence
        if np.isnan(drive := sequence[:, slice(*ends)]).any():
            held = pd.DataFrame(drive, columns=first.inputs).ffill().bfill()
            if (absent := held.isna().any()).any():
                raise UsageError(f"sequence {ids[number]} has no value of {absent.idxmax()!r}")
            padded[number, : len(sequence), slice(*ends)] = held
    outputs, inputs, truth = np.split(padded, ends, axis=2)
    if np.isnan(outputs).all():
        raise UsageError(f"{first_title}: every value of the outputs is missing")
    notes = [note for *_, part in parts for note in part.notes] + _likely_codes(outputs)
    return Recording(
        Sequences(outputs, np.array(lengths), inputs),
        truth,
        unique(ids),
        first.outputs,
        first.inputs,
        first.truth,
        list(dict.fromkeys(notes)),
    )


def _likely_codes(outputs: Float[np.ndarray, "N T P"]) -> list[str]:
    """A hint where the lowest value is a repeated whole number, far below all the others."""
    lowest = np.nanmin(outputs)
    count, higher = (outputs == lowest).sum(), outputs[outputs > lowest]
    if lowest <= -9 and lowest % 1 == 0 and count > 2 and higher.size and higher.min() > lowest / 2:
        return [f"{lowest:g} occurs {count} times; if it means missing, give --missing={lowest:g}"]
    return []
