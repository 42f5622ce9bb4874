"""Asking a fitted model for predictions, in chunks, and checking what comes back.

Axes as in `contract`, and W forecast windows. Models get copies, never views of the test data.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench import metrics
from latentbench.contract import Latents, NotApplicable, Sequences

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, PRNGKeyArray

#: The most numbers that one call takes in, and that one forecast returns, unless one row has more.
MAX_OBSERVED, MAX_FORECAST = 1_000_000, 4_000_000


class BadPrediction(ValueError):
    """A model broke the contract. The message says how."""


@dataclass(frozen=True, eq=False)
class Windows:
    """Window w forecasts `horizon` steps of `sequence[w]` from step `start[w]`.

    It is given the `context` steps before that, or all of them. Steps past the sequence's end are
    driven by its last input, and are not scored.
    """

    sequence: Int[np.ndarray, " W"]
    start: Int[np.ndarray, " W"]
    horizon: int
    context: int | None = None

    @classmethod
    def middles(cls, data: Sequences, horizon: int, context: int | None = None) -> Windows:
        """From the middle of each sequence longer than the horizon, or earlier if need be."""
        rows = np.flatnonzero(data.lengths > horizon)
        lengths = data.lengths[rows]
        return cls(rows, np.minimum(lengths // 2, lengths - horizon), horizon, context)

    @classmethod
    def rolling(
        cls, data: Sequences, horizon: int, context: int, stride: int, first: int | None = None
    ) -> Windows:
        """Every `stride` steps from `first` (by default `context`), while the horizon fits."""
        first = context if first is None else first
        starts = [np.arange(first, length - horizon + 1, stride) for length in data.lengths]
        rows = np.repeat(np.arange(len(data)), [len(each) for each in starts])
        return cls(rows, np.concatenate(starts), horizon, context)

    def __len__(self) -> int:
        return len(self.start)

    @property
    def begin(self) -> Int[np.ndarray, " W"]:
        """The first step of each window's past."""
        return np.maximum(self.start - (self.context or self.start), 0)

    def groups(self) -> list[np.ndarray]:
        """Sets of windows that may share a call: no past in a set holds another's future."""
        groups: list[list[int]] = []
        free_from: dict[int, list[int]] = {}
        begin = self.begin
        for w in np.argsort(self.start, kind="stable"):
            ends = free_from.setdefault(self.sequence[w], [])
            slot = next((i for i, end in enumerate(ends) if end <= begin[w]), len(ends))
            ends[slot : slot + 1] = [self.start[w] + self.horizon]
            if slot == len(groups):
                groups.append([])
            groups[slot].append(int(w))
        return [np.array(group) for group in groups]

    def past(self, data: Sequences, which: Int[np.ndarray, " n"]) -> Sequences:
        """Padded to the longest past of all the windows, so that every call has one shape."""
        lengths = self.start - self.begin
        rows, start = self.sequence[which, None], self.start[which, None]
        steps = np.minimum(self.begin[which, None] + np.arange(lengths.max()), start - 1)
        return Sequences(data.observations[rows, steps], lengths[which], data.inputs[rows, steps])

    def future(
        self, data: Sequences, which: Int[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, "n H U"], Float[np.ndarray, "n H P"]]:
        """The inputs that drive the forecast steps, and what was observed at them."""
        rows = self.sequence[which, None]
        steps, last = self.start[which, None] + np.arange(self.horizon), data.lengths[rows] - 1
        observed = data.flat[rows, np.minimum(steps, last)]
        observed[steps > last] = np.nan
        return data.inputs[rows, np.minimum(steps - 1, last)], observed


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Forecasts beside what happened, value by value. A score is NaN where nothing was observed."""

    observed: Float[np.ndarray, "W H P"]
    mean: Float[np.ndarray, "W H P"]
    sd: Float[np.ndarray, "W H P"]
    #: The mixture's 5% and 95% quantiles, where they were asked for.
    lower: Float[np.ndarray, "W H P"]
    upper: Float[np.ndarray, "W H P"]
    nlpp: Float[np.ndarray, "W H P"]
    #: Of all the outputs of a step together.
    joint_nlpp: Float[np.ndarray, "W H"]
    covered: Float[np.ndarray, "W H P"]

    def __getitem__(self, index: Any) -> Outcomes:
        """Select windows, or windows and steps."""
        return Outcomes(*(getattr(self, each.name)[index] for each in dataclasses.fields(self)))

    @property
    def squared_error(self) -> Float[np.ndarray, "W H P"]:
        return (self.mean - self.observed) ** 2

    def summary(self, axis: tuple[int, ...] | None = None) -> dict[str, np.ndarray]:
        """The three forecast metrics: overall, by channel (`axis=(0, 1)`) or by step (`(0, 2)`)."""
        return {
            "nlpp": metrics.observed_mean(self.nlpp, axis),
            "rmse": np.sqrt(metrics.observed_mean(self.squared_error, axis)),
            "coverage90": metrics.observed_mean(self.covered, axis),
        }


def forecast(
    fitted: Any,
    data: Sequences,
    windows: Windows,
    *,
    samples: int,
    key: PRNGKeyArray,
    bands: Bool[np.ndarray, "W P"] | bool = False,
) -> Outcomes:
    """Forecast every window. `bands` picks the windows and channels whose quantiles are found."""
    method = _method(fitted, "forecast")
    if not len(windows):
        raise NotApplicable(f"no test sequence is long enough for {windows.horizon} forecast steps")
    horizon, outputs = windows.horizon, data.flat.shape[2]
    longest = (windows.start - windows.begin).max()
    limit = min(MAX_FORECAST // (samples * horizon * outputs), MAX_OBSERVED // (longest * outputs))
    groups = windows.groups()
    rows = _rows_per_call([len(group) for group in groups], limit)
    banded = np.broadcast_to(bands, (len(windows), outputs))
    order, parts = [], []
    for which, real, call_key in _calls(groups, rows, key):
        inputs, observed = windows.future(data, which)
        result = method(windows.past(data, which), inputs, samples=samples, key=call_key)
        mean, variance = _fields(result, "forecast", "mean", "variance")
        shape = (rows, horizon, *data.frame_shape)
        _check_shape("forecast mean", mean, (samples, *shape), (1, *shape))
        _check_shape("forecast variance", variance, mean.shape)
        _check_moments("forecast", mean, variance)
        mean, variance = (a.reshape(-1, rows, horizon, outputs)[:, :real] for a in (mean, variance))
        parts.append(_judge(observed[:real], mean, variance, banded[which[:real]]))
        order.append(which[:real])
    joined = Outcomes(*map(np.concatenate, zip(*parts, strict=True)))
    return joined[np.argsort(np.concatenate(order))]


def _judge(
    observed: Float[np.ndarray, "n H P"],
    mean: Float[np.ndarray, "S n H P"],
    variance: Float[np.ndarray, "S n H P"],
    banded: Bool[np.ndarray, "n P"],
) -> tuple[np.ndarray, ...]:
    """The fields of `Outcomes`, in order."""
    missing = np.isnan(observed)
    with np.errstate(over="ignore", invalid="ignore"):
        log_density = metrics.log_normal(observed, mean, variance)
        log_density[:, missing] = 0
        nlpp = metrics.mixture_nlpp(log_density)
        joint = metrics.mixture_nlpp(log_density.sum(axis=-1))
        sd = metrics.mixture_sd(mean, variance)
    if not (np.isfinite(nlpp).all() and np.isfinite(sd).all()):
        raise BadPrediction("the forecast is so far from the data that its density overflows")
    covered = metrics.covered90(observed, mean, variance).astype(float)
    nlpp[missing] = covered[missing] = joint[missing.all(axis=-1)] = np.nan
    lower, upper = np.full((2, *observed.shape), np.nan)
    at = np.broadcast_to(banded[:, None], observed.shape)
    for band, level in ((lower, 0.05), (upper, 0.95)):
        band[at] = metrics.mixture_quantile(level, mean[:, at], variance[:, at])
    return observed, mean.mean(axis=0), sd, lower, upper, nlpp, joint, covered


def smooth(
    fitted: Any, sets: Sequence[Sequences], *, latent_dim: int, key: PRNGKeyArray
) -> list[Latents]:
    """Smooth each set of sequences, in calls of its own. Padding comes back as NaN."""
    import jax

    method = _method(fitted, "smooth")
    limit = MAX_OBSERVED // max(data.flat[0].size for data in sets)
    rows = _rows_per_call([len(data) for data in sets], limit)
    smoothed = []
    for data, set_key in zip(sets, jax.random.split(key, len(sets)), strict=True):
        means, covs = [], []
        for which, real, call_key in _calls([np.arange(len(data))], rows, set_key):
            within = data.within[which]
            mean, cov = _fields(method(data[which], key=call_key), "smooth", "mean", "cov")
            # More latents than the task allows would buy a better regression.
            allowed = [(rows, data.steps, size) for size in range(latent_dim, 0, -1)]
            _check_shape("smoothed mean", mean, *allowed, named=1)
            _check_shape("smoothed covariance", cov, (*mean.shape, mean.shape[-1]))
            _check_finite("smoothed mean", mean[within])
            _check_finite("smoothed covariance", cov[within])
            # Zero is right for a state that is known exactly.
            if (np.einsum("nkk->nk", cov[within]) < 0).any():
                raise BadPrediction("the smoothed covariance holds a negative variance")
            means.append(np.where(within[..., None], mean, np.nan)[:real])
            covs.append(np.where(within[..., None, None], cov, np.nan)[:real])
        smoothed.append(Latents(np.concatenate(means), np.concatenate(covs)))
    return smoothed


def transition(
    fitted: Any, states: Float[np.ndarray, "n K"], inputs: Float[np.ndarray, "n U"]
) -> tuple[Float[np.ndarray, "n K"], Float[np.ndarray, "n K"]]:
    """The checked mean and variance of f. The variance of a point estimate is zero throughout."""
    result = _method(fitted, "transition")(states.copy(), inputs.copy())
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise BadPrediction("transition must return a mean and a variance")
    mean, variance = (np.asarray(array, dtype=float) for array in result)
    _check_shape("transition mean", mean, states.shape)
    _check_shape("transition variance", variance, states.shape)
    _check_moments("transition", mean, variance if variance.any() else variance + 1)
    return mean, variance


def _rows_per_call(counts: Sequence[int], limit: int) -> int:
    """The one batch size that wastes least, taking a call to cost as much as four more rows."""
    sizes = range(1, max(1, min(limit, max(counts))) + 1)
    return min(sizes, key=lambda rows: (rows + 4) * sum(-(-count // rows) for count in counts))


def _calls(
    groups: Sequence[np.ndarray], rows: int, key: PRNGKeyArray
) -> Iterator[tuple[np.ndarray, int, PRNGKeyArray]]:
    """Each call's rows, how many of them are not repeats that fill it up, and its key."""
    import jax

    chunks = (group[at : at + rows] for group in groups for at in range(0, len(group), rows))
    for number, chunk in enumerate(chunks):
        yield np.resize(chunk, rows), len(chunk), jax.random.fold_in(key, number)


def _method(fitted: Any, name: str) -> Any:
    method = getattr(fitted, name, None)
    if not callable(method):
        raise NotApplicable(f"the model has no {name} method")
    return method


def _fields(result: Any, method: str, *names: str) -> list[np.ndarray]:
    if not all(hasattr(result, name) for name in names):
        kind = type(result).__name__
        raise BadPrediction(f"{method} returned a {kind}, which lacks {' or '.join(names)}")
    return [np.asarray(getattr(result, name), dtype=float) for name in names]


def _check_shape(what: str, array: np.ndarray, *allowed: tuple[int, ...], named: int = 2) -> None:
    if array.shape not in allowed:
        expected = " or ".join(str(list(shape)) for shape in allowed[:named])
        raise BadPrediction(f"the {what} has shape {list(array.shape)}, not {expected}")


def _check_finite(what: str, array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise BadPrediction(
            f"the {what} is not finite (NaN or infinite): the fit may have diverged"
        )


def _check_moments(what: str, mean: np.ndarray, variance: np.ndarray) -> None:
    _check_finite(f"{what} mean", mean)
    _check_finite(f"{what} variance", variance)
    if variance.min() <= 0:
        raise BadPrediction(f"the {what} variance must be positive, but reaches {variance.min():g}")
