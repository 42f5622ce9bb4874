"""The formulas behind the scores, on float64 arrays. S is the axis of mixture components."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float


def regress(
    latents: Float[np.ndarray, "n K"],
    targets: Float[np.ndarray, "n D"],
    queries: Float[np.ndarray, "*batch K"],
) -> Float[np.ndarray, "*batch D"]:
    """Least squares with an intercept from latents to each target's known values, at `queries`."""
    # Standardised latents keep the solver's rank cut-off independent of a model's units.
    spread = latents.std(axis=0)
    centre, scale = latents.mean(axis=0), np.where(spread > 0, spread, 1.0)
    design = np.column_stack([(latents - centre) / scale, np.ones(len(latents))])
    weights = np.column_stack(
        [
            np.linalg.lstsq(design[known], target[known])[0]
            for target, known in zip(targets.T, ~np.isnan(targets.T), strict=True)
        ]
    )
    return (queries - centre) / scale @ weights[:-1] + weights[-1]


def r2(
    truth: Float[np.ndarray, "*batch D"], decoded: Float[np.ndarray, "*batch D"]
) -> Float[np.ndarray, " D"]:
    """Each target's share of variance explained, over its known values. NaN for a constant one."""
    truth, decoded = (array.reshape(-1, truth.shape[-1]) for array in (truth, decoded))
    error, variance = np.nanmean((truth - decoded) ** 2, axis=0), np.nanvar(truth, axis=0)
    varies = np.nanmax(truth, axis=0) > np.nanmin(truth, axis=0)
    return 1 - np.divide(error, variance, out=np.full_like(error, np.nan), where=varies)


def log_normal(value: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -0.5 * ((value - mean) ** 2 / variance + np.log(2 * np.pi * variance))


def mixture_nlpp(log_densities: Float[np.ndarray, "S *batch"]) -> Float[np.ndarray, "*batch"]:
    """Minus the log of the components' mean density."""
    peak = log_densities.max(axis=0)
    return -peak - np.log(np.exp(log_densities - peak).mean(axis=0))


def mixture_cdf(
    value: Float[np.ndarray, "*batch"],
    mean: Float[np.ndarray, "S *batch"],
    variance: Float[np.ndarray, "S *batch"],
) -> Float[np.ndarray, "*batch"]:
    from scipy.special import ndtr

    return ndtr((value - mean) / np.sqrt(variance)).mean(axis=0)


def mixture_sd(
    mean: Float[np.ndarray, "S *batch"], variance: Float[np.ndarray, "S *batch"]
) -> Float[np.ndarray, "*batch"]:
    return np.sqrt(mean.var(axis=0) + variance.mean(axis=0))


def covered90(
    value: Float[np.ndarray, "*batch"],
    mean: Float[np.ndarray, "S *batch"],
    variance: Float[np.ndarray, "S *batch"],
) -> Bool[np.ndarray, "*batch"]:
    """Whether each value lies between the mixture's 5% and 95% quantiles."""
    return np.abs(mixture_cdf(value, mean, variance) - 0.5) <= 0.45


def mixture_quantile(
    level: float, mean: Float[np.ndarray, "S *batch"], variance: Float[np.ndarray, "S *batch"]
) -> Float[np.ndarray, "*batch"]:
    """By bisection from Cantelli's bound, to about 1e-4 standard deviations."""
    tail = min(level, 1 - level)
    guess, reach = mean.mean(axis=0), mixture_sd(mean, variance) * np.sqrt((1 - tail) / tail)
    for _ in range(16):
        reach = reach / 2
        guess = guess + np.where(mixture_cdf(guess, mean, variance) < level, reach, -reach)
    return guess


def observed_mean(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """The mean of what is not NaN; NaN, with no warning, where nothing is."""
    count = (~np.isnan(values)).sum(axis=axis)
    return np.nansum(values, axis=axis) / np.where(count > 0, count, np.nan)


def loss[Value: (float, np.ndarray)](metric: str, value: Value) -> Value:
    """A score turned so that lower is better. Coverage is best at its nominal 90%."""
    name = metric.partition(":")[0]
    if name.startswith("r2"):
        return -value
    return abs(value - 0.9) if name.endswith("coverage90") else value
