"""The floor that knows nothing of dynamics: each channel stays at its last observed value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latentbench.contract import Forecast, Problem, Sequences
from latentbench.models.scaling import Scaling
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray

#: A lag with fewer pairs of observations than this takes the variance of the lag before it.
ENOUGH_PAIRS = 10
#: In scaled units, in which a channel has unit variance.
LEAST_VARIANCE = 1e-9


@register_model("persistence", role="floor")
@dataclass(frozen=True)
class Persistence:
    """Forecasts the last observed value, with the error that this makes on the training data."""

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedPersistence:
        scaling = Scaling.fit(problem.train)
        squares, pairs = _changes_by_lag(scaling.apply(problem.train.trimmed()))
        # Lag 0 is never forecast. Its row serves where no lag so far has enough pairs, and holds
        # the squared difference of two independent values.
        variance = squares / np.maximum(pairs, 1)
        variance[0] = 2.0
        lags = np.arange(len(variance))[:, None]
        nearest = np.maximum.accumulate(np.where(pairs >= ENOUGH_PAIRS, lags, 0))
        variance = np.take_along_axis(variance, nearest, axis=0)
        return FittedPersistence(scaling, np.maximum(variance, LEAST_VARIANCE))


@dataclass(frozen=True, eq=False)
class FittedPersistence:
    scaling: Scaling
    variance_by_lag: Float[np.ndarray, "T P"]

    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        """A channel that the past never shows gets its training mean and variance."""
        horizon, values = inputs.shape[1], self.scaling.apply(past).flat
        seen = ~np.isnan(values)
        ever = seen.any(axis=1, keepdims=True)
        last = past.steps - 1 - seen[:, ::-1].argmax(axis=1, keepdims=True)
        lags = past.lengths[:, None, None] + np.arange(horizon)[None, :, None] - last
        lags = np.clip(lags, 0, len(self.variance_by_lag) - 1)
        by_lag = self.variance_by_lag[lags, np.arange(seen.shape[2])]
        mean = np.nan_to_num(np.take_along_axis(values, last, axis=1)).repeat(horizon, axis=1)
        return self.scaling.forecast(mean[None], np.where(ever, by_lag, 1.0))


def _changes_by_lag(data: Sequences) -> tuple[Float[np.ndarray, "T P"], Float[np.ndarray, "T P"]]:
    """The sum of (y[t + lag] - y[t])² over observed pairs, and the number of pairs.

    Expanding the square leaves three correlations, which the FFT gives for every lag at once.
    """
    size = 2 * data.steps
    squares = pairs = np.zeros((data.steps + 1, data.flat.shape[2]))
    for sequence in data.flat:
        values, seen = np.nan_to_num(sequence), ~np.isnan(sequence)
        y, y2, m = (np.fft.rfft(x, size, axis=0) for x in (values, values**2, seen.astype(float)))
        squares = squares + 2 * (y2 * m.conj()).real - 2 * np.abs(y) ** 2
        pairs = pairs + np.abs(m) ** 2
    squares, pairs = (np.fft.irfft(x, size, axis=0)[: data.steps] for x in (squares, pairs))
    return squares, pairs.round()
