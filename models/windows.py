"""Windows of long series, so that a training step costs the same at any length."""

import numpy as np
from jaxtyping import Int

from latentbench.contract import Sequences

#: Fewer frames than this are not worth holding out.
_FEWEST_HELD = 16


def window_starts(
    lengths: Int[np.ndarray, " N"], size: int, stride: int
) -> tuple[Int[np.ndarray, " W"], Int[np.ndarray, " W"]]:
    """The sequence and first step of windows that cover every step, at most `stride` apart."""
    spare = np.maximum(lengths - size, 0)
    starts = [np.linspace(0, s, -(-s // stride) + 1).round().astype(int) for s in spare]
    return np.repeat(np.arange(len(lengths)), [len(s) for s in starts]), np.concatenate(starts)


def cut(data: Sequences, size: int) -> Sequences:
    """Windows of at most `size` steps, end to end: each step lies in exactly one."""
    counts = -(-data.lengths // size)
    edges = [np.arange(n + 1) * end // n for n, end in zip(counts, data.lengths, strict=True)]
    rows = np.repeat(np.arange(len(data)), counts)[:, None]
    lengths = np.concatenate([np.diff(e) for e in edges])
    steps = np.concatenate([e[:-1] for e in edges])[:, None] + np.arange(lengths.max())
    steps = np.minimum(steps, data.steps - 1)
    return Sequences(data.observations[rows, steps], lengths, data.inputs[rows, steps])


def hold_out(data: Sequences) -> tuple[Sequences, Sequences | None]:
    """The data less their last fifth, of the sequences or else of the steps, and that fifth.

    Nothing is held out of data too scarce for it.
    """
    if len(data) >= 5:
        kept = len(data) - len(data) // 5
        head, tail = data[:kept], data[kept:]
    else:
        held = data.lengths.min() // 5
        if not held:
            return data, None
        rows, steps = np.arange(len(data))[:, None], data.lengths[:, None] - held + np.arange(held)
        head = Sequences(data.observations, data.lengths - held, data.inputs)
        tail = Sequences(data.observations[rows, steps], inputs=data.inputs[rows, steps])
    frames = [np.isfinite(part.flat).any(axis=-1).sum() for part in (head, tail)]
    return (head.trimmed(), tail) if min(frames) >= _FEWEST_HELD else (data, None)
