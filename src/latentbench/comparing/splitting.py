"""Which steps of which sequences train, validate and test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latentbench.comparing.options import CompareOptions
from latentbench.contract import Sequences
from latentbench.data.recordings.options import match
from latentbench.errors import UsageError
from latentbench.task import Split

if TYPE_CHECKING:
    from jaxtyping import Int

PARTS = ("train", "validation", "test")
#: From this many sequences on, whole ones are held out.
MANY_SEQUENCES = 10


@dataclass(frozen=True, eq=False)
class Stretches:
    """Stretch i is the steps from `start[i]` up to `stop[i]` of `sequence[i]`."""

    sequence: Int[np.ndarray, " n"]
    start: Int[np.ndarray, " n"]
    stop: Int[np.ndarray, " n"]

    def __len__(self) -> int:
        return len(self.sequence)

    @property
    def lengths(self) -> Int[np.ndarray, " n"]:
        return self.stop - self.start

    def cut(self, whole: Split, steps: int = 0) -> Split:
        """A copy of the stretches, padded to at least so many steps."""
        offsets = np.arange(max(steps, self.lengths.max()))
        at = self.sequence[:, None], np.minimum(self.start[:, None] + offsets, whole.data.steps - 1)
        data = Sequences(whole.data.observations[at], self.lengths, whole.data.inputs[at])
        return Split(data, None if whole.truth is None else whole.truth[at])


def divide(
    lengths: Int[np.ndarray, " N"], ids: list[str], options: CompareOptions
) -> tuple[dict[str, Stretches], str]:
    """The parts that are not empty, and whether by "time" or "sequence". No seed changes it."""
    count, shares = len(lengths), np.array(options.shares)
    named = np.isin(ids, match(options.test, ids, "sequence"))
    many = count >= MANY_SEQUENCES
    by = "sequence" if named.any() else options.split_by or ("sequence" if many else "time")
    if by == "time":
        held_out = np.floor(np.outer(lengths, shares[1:]) + 1e-9).astype(int)
        sizes = np.column_stack([lengths - held_out.sum(axis=1), held_out])
    else:
        sizes = lengths[:, None] * np.eye(3, dtype=int)[_assign(named, shares)]
    stops = sizes.cumsum(axis=1)
    parts = {
        part: Stretches(rows, (stops - sizes)[rows, p], stops[rows, p])
        for p, part in enumerate(PARTS)
        if len(rows := np.flatnonzero(sizes[:, p]))
    }
    if absent := [part for part in ("train", "test") if part not in parts]:
        raise UsageError(
            f"split by {by}, {count} sequences of {lengths.sum()} steps in all leave nothing to "
            f"{absent[0]} on; give more data, or change --split, --split-by or --test"
        )
    return parts, by


def _assign(named: np.ndarray, shares: np.ndarray) -> Int[np.ndarray, " N"]:
    """Each sequence's part. They are shuffled, since files often list trials by condition."""
    part = np.where(named, 2, 0)
    free = np.random.default_rng(0).permutation(np.flatnonzero(~named))
    if not named.any():
        tested = max(1, round(shares[2] * len(free)))
        part[free[:tested]], free = 2, free[tested:]
    validated = round(shares[1] / shares[:2].sum() * len(free))
    part[free[: max(0, min(validated, len(free) - 1))]] = 1
    return part
