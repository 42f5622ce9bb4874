"""A fit's training curve, and whether it was still falling when the fit stopped."""

from collections.abc import Callable

import numpy as np

MAX_POINTS = 100


class Curve:
    """The `Progress` callback of a fit. It passes the share done on to `on_progress`."""

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        self.on_progress = on_progress
        self.points: list[tuple[float, float, float]] = []
        self.share_done = 0.0

    def __call__(
        self, step: int, steps: int, *, train: float | None = None, validation: float | None = None
    ) -> None:
        self.share_done = float(step) / max(float(steps), 1.0)
        self.on_progress(min(self.share_done, 1.0))
        if train is not None or validation is not None:
            first, second = (np.nan if x is None else float(x) for x in (train, validation))
            self.points.append((float(step), first, second))

    def thinned(self) -> dict[str, list[float | None]]:
        """At most `MAX_POINTS`, evenly spread over each loss, with the first and the last."""
        if not self.points:
            return {}
        points = np.array(self.points)
        rows = np.arange(len(points))
        if len(points) > MAX_POINTS:
            known = [np.flatnonzero(np.isfinite(points[:, column])) for column in (1, 2)]
            spread = np.linspace(0, 1, MAX_POINTS // 2)
            picks = [at[np.rint(spread * (len(at) - 1)).astype(int)] for at in known if len(at)]
            rows = np.unique(np.concatenate(picks or [rows[:0]]))
        step, *losses = points[rows].T
        train, validation = (
            [float(f"{x:.7g}") if np.isfinite(x) else None for x in loss] for loss in losses
        )
        return {"step": [int(x) for x in step], "train": train, "validation": validation}

    def still_improving(self) -> bool:
        """Whether the fit ran to its cap with the loss's last fifth clearly below the one before.

        The loss is the validation loss where there is one. Clearly means by more than twice the
        noise, and by more than 2% of the whole fall after the first fifth.
        """
        if len(self.points) < 5 or self.share_done < 0.9:
            return False
        _, train, validation = (column[np.isfinite(column)] for column in np.array(self.points).T)
        loss = validation if len(validation) >= 5 else train
        if (fifth := len(loss) // 5) == 0:
            return False
        last, before = loss[-fifth:].mean(), loss[-2 * fifth : -fifth].mean()
        # Second differences cancel the trend, and have six times the variance of white noise.
        noise = np.sqrt(np.mean(np.diff(loss[-max(2 * fifth, 3) :], 2) ** 2) / 6)
        clear = max(2 * noise * np.sqrt(2 / fifth), 0.02 * (loss[fifth] - last), 1e-5 * abs(last))
        return bool(before - last > clear)
