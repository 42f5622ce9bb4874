"""Giving each column of a table its role, and cutting the rows into sequences."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from latentbench.data.recordings import cells, clock
from latentbench.data.recordings.options import (
    MAX_CHANNELS,
    ReadOptions,
    check_size,
    match,
    some,
    split,
)
from latentbench.data.recordings.table import Table, unique
from latentbench.errors import UsageError

if TYPE_CHECKING:
    from jaxtyping import Float

ID_NAME = re.compile(
    r"id|(?:trial|seq|sequence|series|episode|session|subject|participant|run|track|traj"
    r"|trajectory|recording|sweep)(?: ?(?:id|no|nr|num|number|index|idx))?"
)


@dataclass(frozen=True, eq=False)
class Part:
    """The sequences of one table. Their columns are the outputs, the inputs, then the truth."""

    outputs: list[str]
    inputs: list[str]
    truth: list[str]
    sequences: dict[str, Float[np.ndarray, "T C"]]
    step: float | None
    notes: list[str]


def sequences_of(table: Table, options: ReadOptions) -> Part:
    missing = split(options.missing)
    roles = _named_roles(table, options)
    taken = {name for names in roles.values() for name in names}
    excluded = set(roles["exclude"])
    frame = pd.DataFrame(
        {name: _typed(table.frame[name], missing, table.decimal) for name in table.frame}
    )
    free = [name for name in frame if name not in taken]
    clocks = roles["time"] or [name for name in free if clock.is_clock(name, frame[name])]
    ids = roles["id"] or _id_columns(frame, [n for n in free if n not in clocks], options)
    free = [name for name in free if name not in clocks and name not in ids]
    if roles["time"]:
        free = [name for name in free if not clock.is_clock(name, frame[name])]
    if not clocks and table.time is None and table.sequence is None:
        clocks = _unnamed_clock(frame, free)
        free = [name for name in free if name not in clocks]
    if clocks and not roles["outputs"]:
        table.notes.append(f"not outputs, as they tell the time: {some(clocks)}")
    outputs = roles["outputs"] or _default_outputs(table, frame, free)
    if not outputs:
        raise UsageError(f"no column of numbers is left to be an output; it has {some(frame)}")
    check_size(len(outputs), "outputs", MAX_CHANNELS)

    if clocks or ids:  # These place each step, so an empty row is only a gap in the layout.
        frame = frame[frame[[name for name in frame if name not in excluded]].notna().any(axis=1)]
    chosen = outputs + roles["inputs"] + roles["truth"]
    checked = chosen + [name for name in clocks if frame[name].dtype.kind == "f"]
    for name in checked if options.time != "none" else chosen:
        _check_numbers(table, frame[name], missing)
    times = {name: frame[name] for name in clocks}
    if table.time is not None and not roles["time"]:
        times = {str(table.time.name): table.time}
    sequence, labels = _sequence_numbers(
        table, frame.index, ids, ordered=bool(times or roles["id"])
    )
    steps, step = clock.step_numbers(
        table, {} if options.time == "none" else times, sequence, fill_gaps=options.fill_gaps
    )
    lengths = steps.groupby(sequence).max().to_numpy() + 1
    check_size(int(lengths.sum()) * len(chosen))
    ends = lengths.cumsum()
    values = np.full((ends[-1], len(chosen)), np.nan)
    values[(ends - lengths)[sequence] + steps] = frame[chosen].to_numpy()
    sequences = dict(zip(labels, np.split(values, ends[:-1]), strict=True))
    for name in roles["inputs"]:
        if frame[name].isna().any() and not options.fill_gaps:
            raise UsageError(
                f"{table.cell(name, frame[name].isna())} is missing, and every step needs its "
                "input; --fill-gaps holds an input at its last value"
            )
    return Part(outputs, roles["inputs"], roles["truth"], sequences, step, table.notes)


def _named_roles(table: Table, options: ReadOptions) -> dict[str, list[str]]:
    roles = {}
    for role in ("outputs", "inputs", "truth", "id", "time", "exclude"):
        listed = getattr(options, role)
        is_off = role in ("id", "time") and split(listed) == ["none"]
        named = [] if is_off else match(listed, [*table.frame, *table.unread])
        roles[role] = [name for name in named if name in table.frame]
    for role in ("outputs", "inputs", "truth"):
        kept = [name for name in roles[role] if name not in roles["exclude"]]
        if roles[role] and not kept:
            raise UsageError(f"--exclude leaves nothing of --{role}")
        roles[role] = kept
    for one, other in combinations(("outputs", "inputs", "truth", "id", "time"), 2):
        if both := [name for name in roles[one] if name in roles[other]]:
            raise UsageError(f"{both[0]!r} is named by both --{one} and --{other}; choose one")
    return roles


def _typed(column: pd.Series, missing: list[str], decimal: str) -> pd.Series:
    """Floats if most of the column is numbers, else times or text; null where missing."""
    if column.dtype.kind in "mM":
        return column
    if column.dtype.kind != "f":
        text = cells.blanked(column, missing)
        column = cells.numbers(text, decimal)
        if 2 * column.count() < text.count():
            return text
    for code in cells.numbers(pd.Series(missing, dtype="str"), ".").dropna() if missing else ():
        # A code that was stored in single precision no longer equals what the user types.
        column = column.mask((column == code) | (column == float(np.float32(code))))
    return column


def _check_numbers(table: Table, column: pd.Series, missing: list[str]) -> None:
    name = str(column.name)
    given = table.frame[name]
    if given.dtype.kind != "f" and (column.dtype.kind != "f" or column.hasnans):
        text = cells.blanked(given.loc[column.index].astype("str"), missing)
        suspect = text if column.dtype.kind != "f" else text[column.isna()]
        wrong = suspect.notna() & cells.numbers(suspect, table.decimal).isna()
        if wrong.any():
            mark = " with a decimal comma, as the others have" if table.decimal == "," else ""
            raise UsageError(
                f"{table.cell(name, wrong)} holds {text[wrong.idxmax()][:40]!r}, which is not a "
                f"number{mark}; mend it, give it as --missing if it marks a missing value, or "
                "narrow the table with --exclude or --rows"
            )
    if (infinite := np.isinf(column)).any():
        raise UsageError(
            f"{table.cell(name, infinite)} is infinite; mend it, or read it as missing with "
            f"--missing={column[infinite.idxmax()]}"
        )


def _id_columns(frame: pd.DataFrame, free: list[str], options: ReadOptions) -> list[str]:
    def is_id(column: pd.Series) -> bool:
        known = column.dropna()
        is_label = column.dtype.kind != "f" or (known % 1 == 0).all()
        return is_label and 0 < 2 * known.nunique() <= len(known)

    if split(options.id) == ["none"]:
        return []
    return [name for name in free if ID_NAME.fullmatch(clock.words_of(name)) and is_id(frame[name])]


def _unnamed_clock(frame: pd.DataFrame, free: list[str]) -> list[str]:
    """A first column that rises evenly, where no other does, tells the time whatever its name."""
    numbers = [name for name in frame if frame[name].dtype.kind == "f"]
    if len(numbers) < 2 or numbers[0] not in free or numbers[0] != frame.columns[0]:
        return []
    first, *others = (frame[name].dropna() for name in numbers)
    if numbers[0] == "0" and len(first) >= 20:
        # With no name to go by, a clock that skips must still be known for one.
        changes = np.diff(first)
        rises = (changes > 0).all() and np.isclose(
            changes, np.median(changes), 0.01, 0
        ).mean() > 0.9
    else:
        rises = clock.is_ramp(first)
    return [numbers[0]] if rises and not any(map(clock.is_ramp, others)) else []


def _default_outputs(table: Table, frame: pd.DataFrame, free: list[str]) -> list[str]:
    """Numbers with a unit or a currency sign stay in, to be refused by name rather than lost."""
    words = [
        name
        for name in free
        if frame[name].dtype.kind != "f" and cells.share_matching(frame[name], cells.QUANTITY) < 0.3
    ]
    settings = [
        name
        for name in free
        if name not in words
        and len(frame) > 10
        and table.sequence is None
        and table.frame[name].dtype.kind != "f"
        and frame[name].last_valid_index() == frame.index[0]
    ]
    if words:
        table.notes.append(f"not outputs, as they hold text: {some(words)}")
    if settings:
        table.notes.append(f"not outputs, as only the first row has a value: {some(settings)}")
    return [name for name in free if name not in words and name not in settings]


def _sequence_numbers(
    table: Table, rows: pd.Index, ids: list[str], *, ordered: bool
) -> tuple[pd.Series, list[str]]:
    """Each row's sequence, numbered as they first appear, and the sequences' labels."""
    if not ids:
        given = pd.Series("", rows) if table.sequence is None else table.sequence.loc[rows]
        numbers, labels = pd.factorize(given)
        return pd.Series(numbers, rows), [str(label) for label in labels]
    keys = table.frame.loc[rows, ids]
    for name in ids:
        if (absent := keys[name].isna() | (keys[name] == "")).any():
            raise UsageError(f"{table.cell(name, absent)} is empty, so the row has no sequence")
    if table.sequence is not None:
        keys.insert(0, "", table.sequence)
    numbers, found = pd.MultiIndex.from_frame(keys).factorize()
    sequence = pd.Series(numbers, rows)
    if not ordered and (returns := sequence.diff() < 0).any():
        raise UsageError(
            f"{table.cell(ids[0], returns)} returns to an earlier value; if it tells sequences "
            "apart name it with --id, and if it does not give --id none"
        )
    table.notes.append(f"sequences are told apart by {some(ids)}")
    labels = ["/".join(re.sub(r"\.0$", "", str(part)) for part in key) for key in found]
    return sequence, unique(labels)
