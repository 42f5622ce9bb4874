"""First guesses at the states, by linear algebra alone, and the regressions that they allow."""

import numpy as np
import scipy.linalg
from jaxtyping import Bool, Float

from latentbench.contract import Sequences
from latentbench.models.scaling import filled

#: The most time steps that enter a decomposition.
_MOST_ROWS = 20_000
_RIDGE = 1e-8


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(int)]


def leading_components(
    values: Float[np.ndarray, "N T P"], within: Bool[np.ndarray, "N T"], count: int
) -> Float[np.ndarray, "N T count"]:
    """Centred values, on their first principal axes if there are more than `count` of them."""
    size = values.shape[-1]
    if size <= count:
        return values
    rows = _thinned(values[within])
    axes = scipy.linalg.eigh(rows.T @ rows, subset_by_index=(size - count, size - 1))[1]
    return values @ axes[:, ::-1]


def regress(
    features: Float[np.ndarray, "n F"], targets: Float[np.ndarray, "n P"], ridge: float = _RIDGE
) -> tuple[Float[np.ndarray, "P F+1"], Float[np.ndarray, "n P"]]:
    """Least-squares weights, the intercept last, and the residuals. `ridge` is for one row."""
    design = np.column_stack([features, np.ones(len(features))])
    gram = design.T @ design + ridge * (len(design) + 1) * np.eye(design.shape[1])
    weights = np.linalg.solve(gram, design.T @ targets)
    return weights.T, targets - design @ weights


def second_moment(rows: Float[np.ndarray, "n P"], floor: float) -> Float[np.ndarray, "P P"]:
    return rows.T @ rows / max(len(rows), 1) + floor * np.eye(rows.shape[1])


def whitened(
    values: Float[np.ndarray, "N T K"], within: Bool[np.ndarray, "N T"]
) -> Float[np.ndarray, "N T K"]:
    """Each column less its regression on those before it, with mean 0 and variance 1."""
    centred = values - values[within].mean(axis=0)
    return centred @ np.linalg.inv(np.linalg.cholesky(second_moment(centred[within], _RIDGE))).T


def transitions(
    states: Float[np.ndarray, "N T K"], data: Sequences
) -> tuple[Float[np.ndarray, "n K+U"], Float[np.ndarray, "n K"]]:
    """The state and input before each step, and the state after it."""
    moves = data.within[:, 1:]
    return np.concatenate([states, data.inputs], axis=-1)[:, :-1][moves], states[:, 1:][moves]


def canonical_states(data: Sequences, size: int, horizon: int) -> Float[np.ndarray, "N T size"]:
    """The combinations of the past that best predict the future (Larimore 1990), whitened.

    The data are standardised. `horizon` is the steps in the past and in the future, and is cut
    where the data could not support so many. States that the data do not determine are zero.
    """
    outputs = leading_components(filled(data), data.within, max(2 * size, 16))
    both = np.concatenate([outputs, data.inputs], axis=-1)
    supported = min(data.lengths.sum() // (8 * both.shape[-1]), data.lengths.max() // 4)
    horizon = max(1, min(horizon, supported))
    margin = min(horizon, data.lengths.max() // 4)
    time = np.arange(data.steps)
    usable = (time >= margin) & (time + horizon <= data.lengths[:, None])
    rows, now = _thinned(np.argwhere(usable)).T[:, :, None]
    lags = np.arange(horizon)
    past = both[rows, np.maximum(now - 1 - lags, 0)].reshape(len(rows), -1)
    future = outputs[rows, now + lags].reshape(len(rows), -1)
    future_inputs = data.inputs[rows, now + lags[:-1]].reshape(len(rows), -1)

    def whitening(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = regress(future_inputs, values)[1]
        matrix = np.linalg.inv(np.linalg.cholesky(second_moment(residuals, _RIDGE))).T
        return matrix, residuals @ matrix

    (to_white, white_past), (_, white_future) = whitening(past), whitening(future)
    directions = np.linalg.svd(white_past.T @ white_future, full_matrices=False)[0][:, :size]
    taps = np.pad(to_white @ directions, ((0, 0), (0, size - directions.shape[1])))
    taps = taps.reshape(horizon, -1, size)
    states = sum(both[:, np.maximum(time - 1 - lag, 0)] @ taps[lag] for lag in lags)
    return whitened(np.asarray(states), data.within)
