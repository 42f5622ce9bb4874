"""The small JSON extracts of predictions that a record keeps for figures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench.contract import Sequences
from latentbench.scoring import Outcomes, Windows

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

#: The caps: lines in one artefact, and points on one line.
MAX_PANELS, MAX_STEPS = 4, 200


def compact(values: Float[np.ndarray, " n"]) -> list[float | None]:
    """A line's first points, rounded to a ten-thousandth of their range, with None for NaN."""
    values = np.asarray(values, dtype=float)[:MAX_STEPS]
    known = values[np.isfinite(values)]
    scale = (np.ptp(known) or np.abs(known).max() / 100 or 1.0) if known.size else 1.0
    digits = 4 - int(np.floor(np.log10(scale)))
    return [round(value, digits) if np.isfinite(value) else None for value in values.tolist()]


def shown(windows: Windows, data: Sequences) -> Bool[np.ndarray, "W P"]:
    """The forecasts to keep: the first channels, and further windows if channels are few."""
    outputs = data.flat.shape[2]
    picks = np.zeros((len(windows), outputs), dtype=bool)
    if len(windows) and len(data.frame_shape) == 1:
        count = max(1, (MAX_PANELS - 1) // outputs)
        picks[np.arange(count) * len(windows) // count, :MAX_PANELS] = True
    return picks


def observed_around(data: Sequences, panel: dict[str, Any]) -> dict[str, Any]:
    """The observations that a forecast is drawn against, from the step `first`."""
    start, horizon = panel["start"], len(panel["mean"])
    first = max(0, start - min(horizon, MAX_STEPS // 4))
    values = data.flat[panel["sequence"], first : start + horizon, panel["channel"]]
    return {"first": first, "observed": compact(values)}


def forecasts(
    outcomes: Outcomes, windows: Windows, data: Sequences, names: Sequence[str], *, private: bool
) -> list[dict[str, Any]]:
    """One panel for each window and channel with a band. A private one holds no observation."""
    panels = []
    for w, channel in np.argwhere(~np.isnan(outcomes.lower[:, 0]))[:MAX_PANELS].tolist():
        sequence, start = int(windows.sequence[w]), int(windows.start[w])
        last = data.flat[sequence, start - 1, channel]
        if private and np.allclose(outcomes.mean[w, :, channel], last, rtol=1e-6, atol=0):
            continue  # A forecast that repeats the last measurement would disclose it.
        panel = {
            "name": names[channel] if names else f"output {channel + 1}",
            "sequence": sequence,
            "start": start,
            "channel": channel,
            **{
                line: compact(getattr(outcomes, line)[w, :, channel])
                for line in ("mean", "lower", "upper")
            },
        }
        panels.append(panel if private else panel | observed_around(data, panel))
    return panels


def latents(
    decoded: Float[np.ndarray, "T D"], truth: Float[np.ndarray, "T D"] | None, names: Sequence[str]
) -> list[dict[str, Any]]:
    """One panel for each of a sequence's first states, with the truth where there is one."""
    return [
        {"name": names[d] if names else f"state {d + 1}", "decoded": compact(decoded[:, d])}
        | ({} if truth is None else {"truth": compact(truth[:, d])})
        for d in range(min(decoded.shape[1], MAX_PANELS))
    ]
