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

    def lead(self, context: int) -> Int[np.ndarray, " n"]:
        """How many earlier steps each stretch can be given as the past of its first forecast."""
        return np.minimum(self.start, context)

    def cut(self, whole: Split, context: int = 0, steps: int = 0) -> Split:
        """The stretches, each led by its context, padded to at least so many steps.

        The context belongs to another part, so its truth is left out.
        """
        begin = self.start - self.lead(context)
        lengths = self.stop - begin
        at = np.minimum(
            begin[:, None] + np.arange(max(steps, lengths.max())), self.stop[:, None] - 1
        )
        rows, data = self.sequence[:, None], whole.data
        cut = Sequences(data.observations[rows, at], lengths, data.inputs[rows, at])
        if whole.truth is None:
            return Split(cut)
        is_own = at >= self.start[:, None]
        return Split(cut, np.where(is_own[..., None], whole.truth[rows, at], np.nan))


def divide(
    lengths: Int[np.ndarray, " N"], ids: list[str], options: CompareOptions
) -> tuple[dict[str, Stretches], str]:
    """The parts that are not empty, and the split in words. No seed changes it."""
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
    counts = {p: (s.stop - s.start).sum() if by == "time" else len(s) for p, s in parts.items()}
    listing = ", ".join(f"{n} to {part.replace('ion', 'e')}" for part, n in counts.items())
    return parts, f"Split by {by}: {'steps' if by == 'time' else 'sequences'}, {listing}."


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
