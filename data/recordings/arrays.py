"""Named arrays, as in MATLAB and NumPy files: which to read, and which axis is time."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from latentbench.data.recordings import clock
from latentbench.data.recordings.options import (
    MAX_CHANNELS,
    ReadOptions,
    check_size,
    match,
    some,
    split,
)
from latentbench.data.recordings.table import Table
from latentbench.errors import UsageError

#: One array, or a list with an array for each sequence.
Variable = np.ndarray | list[np.ndarray]
type Axes = tuple[str, ...]

SEQUENCE, TIME, CHANNEL = "sequence", "time", "channel"


def array_table(content: Any, options: ReadOptions) -> Table:
    """`content` is an array, a list of arrays, or any nesting of those in mappings."""
    variables = dict(_variables("", content))
    clocks = {name: value for name, value in variables.items() if _is_clock(name, value)}
    if named := [name for name in split(options.time) if name in variables]:
        clocks = {name: variables[name] for name in named}
    chosen = _chosen(variables, clocks, options)
    check_size(sum(part.size for name in chosen for part in _parts(variables[name])))
    notes: list[str] = []
    laid_out: dict[str, list[np.ndarray]] = {}
    for name in sorted(chosen, key=lambda name: -_parts(variables[name])[0].ndim):
        value = variables[name]
        axes = _given_axes(value, options) or _evident_axes(name, variables, clocks, laid_out)
        laid_out[name] = _lay_out(value, axes)
        if len(axes) > 1:
            notes.append(f"{_describe(name, value)} is read as {' x '.join(axes)}")

    inputs = _picked(options.inputs, variables)
    lead = next((name for name in chosen if name not in inputs), chosen[0])
    lengths = [len(sequence) for sequence in laid_out[lead]]
    blocks = []
    for name in chosen:
        sequences = laid_out[name]
        if name in inputs and [len(sequence) + 1 for sequence in sequences] == lengths:
            # The last input drives no step, so some simulators leave it out.
            sequences = [np.concatenate([sequence, sequence[-1:]]) for sequence in sequences]
        if [len(sequence) for sequence in sequences] != lengths:
            one, other = (_describe(n, variables[n]) for n in (name, lead))
            raise UsageError(f"{one} and {other} do not have the same sequences and steps")
        values = np.concatenate(sequences, dtype=float)
        check_size(values.shape[1], "channels", MAX_CHANNELS)
        names = [f"{name}[{i}]" if name else str(i) for i in range(values.shape[1])]
        blocks.append(pd.DataFrame(values, columns=[name] if name and len(names) == 1 else names))
    sequence = np.repeat(np.arange(len(lengths)), lengths)

    def place(row: Any) -> str:
        step = f"row {row - sum(lengths[: sequence[row]])} (counting from 0)"
        return step if len(lengths) == 1 else f"sequence {sequence[row]}, {step}"

    time = _times({name: clocks[name] for name in clocks if name not in chosen}, lengths)
    if named and time is None:
        raise UsageError(f"{_describe(named[0], clocks[named[0]])} is not one time for each step")
    return Table(
        pd.concat(blocks, axis=1),
        place,
        notes,
        sequence=pd.Series(sequence) if len(lengths) > 1 else None,
        time=time,
        unread=[name for name in variables if name not in chosen],
    )


def _variables(name: str, value: Any) -> Iterator[tuple[str, Variable]]:
    """The arrays of numbers, with dotted names. Text and single numbers are passed over."""
    if scipy.sparse.issparse(value):
        check_size(math.prod(value.shape))
        value = value.toarray()
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {field: value[field] for field in value.dtype.names}
    if isinstance(value, Mapping):
        for field, inner in value.items():
            if not str(field).startswith("__"):
                yield from _variables(f"{name}.{field}" if name else str(field), inner)
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        items = [dict(_variables(name, item)) for item in value]
        for field in dict.fromkeys(field for item in items for field in item):
            parts = [part for item in items for part in _parts(item.get(field, np.empty(0)))]
            yield field, parts
    elif (array := np.asanyarray(value)).dtype.kind in "biuf" and array.size > 1:
        is_masked = isinstance(array, np.ma.MaskedArray)
        yield name, np.ma.filled(array.astype(float), np.nan) if is_masked else array
    elif array.dtype.kind in "biuf" and array.shape:
        yield from [(name, array)] if not name else []
    elif array.dtype.kind == "c" and not name:
        raise UsageError("it holds complex numbers; save the real and imaginary parts as channels")


def _parts(value: Variable) -> list[np.ndarray]:
    return value if isinstance(value, list) else [value]


def _describe(name: str, value: Variable) -> str:
    shapes = dict.fromkeys(" x ".join(map(str, part.shape)) for part in _parts(value))
    count = f"{len(value)} arrays of " if isinstance(value, list) else ""
    return f"{name or 'the array'} ({count}{some(shapes, 3)})"


def _is_clock(name: str, value: Variable) -> bool:
    first = max(_parts(value), key=np.size)
    last_name = name.rpartition(".")[2]
    return (
        bool(name) and first.ndim == 1 and clock.is_clock(last_name, pd.Series(first.astype(float)))
    )


def _picked(listed: object, variables: Mapping[str, Variable]) -> list[str]:
    """The variables that a list names, whole or by a column."""
    if "" in variables:
        return []
    whole = [re.sub(r"\[[\d*]+\]$", "", item) for item in split(listed, variables)]
    return match(whole, list(variables), "array of real numbers")


def _chosen(
    variables: dict[str, Variable], clocks: Mapping[str, Variable], options: ReadOptions
) -> list[str]:
    if not variables:
        raise UsageError(
            "it holds no array of real numbers; MATLAB's tables and timetables cannot be read, so "
            "save those with writetable or as arrays"
        )
    outputs = _picked(options.outputs, variables)
    others = [
        name
        for listed in (options.inputs, options.truth, options.id)
        for name in (_picked(listed, variables) if split(listed) != ["none"] else [])
    ]
    if not outputs:
        left_out = _picked([n for n in split(options.exclude) if n[-1] != "]"], variables)
        outputs = [n for n in variables if n not in clocks and n not in others + left_out]
        shapes = {tuple(part.shape for part in _parts(variables[name])) for name in outputs}
        are_columns = len(shapes) == 1 and all(len(shape) == 1 for shape in min(shapes))
        if len(outputs) > 1 and not are_columns:
            listing = some((_describe(name, value) for name, value in variables.items()), 40)
            raise UsageError(f"choose among its variables with --outputs: {listing}")
    return list(dict.fromkeys(outputs + others)) or list(variables)


def _given_axes(value: Variable, options: ReadOptions) -> Axes:
    """The user's axes, less those that this variable is too flat to have."""
    axes = tuple(split(options.axes))
    if not axes:
        return ()
    if axes.count(TIME) != 1 or axes.count(SEQUENCE) > 1 or set(axes) - {SEQUENCE, TIME, CHANNEL}:
        raise UsageError(
            f"--axes must list time once, sequence at most once, and channel, not {','.join(axes)}"
        )
    in_a_list = tuple(axis for axis in axes if axis != SEQUENCE or not isinstance(value, list))
    dimensions = max(part.ndim for part in _parts(value))
    for fewer in (in_a_list, tuple(axis for axis in in_a_list if axis != CHANNEL), (TIME,)):
        if len(fewer) == dimensions:
            return fewer
    raise UsageError(f"--axes {','.join(axes)} does not fit {_describe('', value)}")


def _evident_axes(
    name: str,
    variables: Mapping[str, Variable],
    clocks: Mapping[str, Variable],
    laid_out: Mapping[str, list[np.ndarray]],
) -> Axes:
    """The axes that the file's other variables show, or else the usual ones if they are likely."""
    value = variables[name]
    shape = max((part.shape for part in _parts(value)), key=lambda s: (len(s), math.prod(s)))
    if len(shape) == 1:
        return (TIME,)
    is_list = isinstance(value, list)
    known = next(iter(laid_out.values()), [])
    steps = {max(map(len, known))} if known else set()
    steps = steps or {max(map(len, _parts(times))) for times in clocks.values()}
    timed = [axis for axis, size in enumerate(shape) if size in steps]
    if is_list:
        sizes = zip(*(part.shape for part in value if part.ndim == len(shape)), strict=True)
        timed = [axis for axis, size in enumerate(sizes) if len(set(size)) > 1] or timed
    if len(shape) == 2:
        rows, columns = shape
        if not is_list and len(known) == rows > 1 and max(steps) - columns in (0, 1):
            return (SEQUENCE, TIME)
        is_tall = rows > columns and (columns <= 10 or rows >= 2 * columns)
        if timed == [0] or (not timed and is_tall) or columns == 1:
            return (TIME, CHANNEL)
        if rows == 1 or (timed == [1] and (is_list or known)):
            return (CHANNEL, TIME)
        if timed == [1] and any(_labels_trials(other, rows) for other in variables.values()):
            return (SEQUENCE, TIME)
    elif len(shape) == 3 and not is_list:
        is_usual = shape[2] < shape[1] and shape[0] <= 20 * shape[1]
        if timed == [1] or (not timed and is_usual):
            return (SEQUENCE, TIME, CHANNEL)
    examples = "time,channel or channel,time or sequence,time"
    if len(shape) > 2:
        examples = f"sequence,time{',channel' * (len(shape) - 2)}, in the array's own order"
    raise UsageError(
        f"the axes of {_describe(name, value)} are ambiguous; say which is the time axis and what "
        f"the others are with --axes {examples}"
    )


def _labels_trials(value: Variable, count: int) -> bool:
    """Whether this gives each of so many rows one of a few conditions, as trials have."""
    is_vector = isinstance(value, np.ndarray) and value.shape == (count,)
    return is_vector and 1 < len(np.unique(value)) <= count // 2


def _lay_out(value: Variable, axes: Axes) -> list[np.ndarray]:
    """Each sequence as [steps, channels]."""
    order = sorted(range(len(axes)), key=lambda i: (SEQUENCE, TIME, CHANNEL).index(axes[i]))
    if isinstance(value, np.ndarray) and SEQUENCE in axes:
        return [part.reshape(len(part), -1) for part in value.transpose(order)]
    sequences = []
    for number, part in enumerate(_parts(value)):
        if not part.size:
            raise UsageError(f"sequence {number} (counting from 0) has fewer than two values")
        # MATLAB files lose the time axis of a sequence of one step.
        turned = part.transpose(order) if part.ndim == len(axes) else part[None]
        sequences.append(turned.reshape(len(turned), -1))
    if len(widths := {sequence.shape[1] for sequence in sequences}) > 1:
        raise UsageError(f"its sequences have different numbers of channels: {sorted(widths)}")
    return sequences


def _times(clocks: Mapping[str, Variable], lengths: list[int]) -> pd.Series | None:
    for name, value in clocks.items():
        parts = value if isinstance(value, list) else [value] * len(lengths)
        if [part.shape for part in parts] == [(length,) for length in lengths]:
            return pd.Series(np.concatenate(parts, dtype=float), name=name)
    return None
