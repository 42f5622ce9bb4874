"""A model in plain NumPy: each step is a linear function of the step before and its input."""

import dataclasses
from typing import ClassVar

import numpy as np

import latentbench as lb


@lb.register_model("autoregression")
@dataclasses.dataclass(frozen=True)
class Autoregression:
    """A first-order vector autoregression, fitted by ridge regression."""

    ridge: float = 1e-3
    grid: ClassVar = {"ridge": (1e-3, 1e-1, 1e1, 1e3)}

    def fit(self, problem: lb.Problem, *, key) -> Fitted:
        values, inputs = problem.train.flat, problem.train.inputs
        mean = np.nanmean(values, axis=(0, 1))
        values = values - mean[None, None]
        before, after = np.concatenate([values, inputs], axis=-1)[:, :-1], values[:, 1:]
        whole = ~np.isnan(np.concatenate([before, after], axis=-1)).any(axis=-1)
        x, y = before[whole], after[whole]
        weights = np.linalg.solve(x.T @ x + self.ridge * np.eye(x.shape[1]), x.T @ y)
        return Fitted(mean, weights, (y - x @ weights).T @ (y - x @ weights) / len(y))


@dataclasses.dataclass(frozen=True)
class Fitted:
    mean: np.ndarray
    weights: np.ndarray
    noise: np.ndarray

    def forecast(self, past: lb.Sequences, inputs, *, samples: int, key) -> lb.Forecast:
        state = np.nan_to_num(past.flat[np.arange(len(past)), past.lengths - 1] - self.mean[None])
        matrix, cov = self.weights[: len(self.mean)], np.zeros_like(self.noise)
        means, variances = [], []
        for step in range(inputs.shape[1]):
            state = np.concatenate([state, inputs[:, step]], axis=-1) @ self.weights
            cov = matrix.T @ cov @ matrix + self.noise
            means.append(state + self.mean[None])
            variances.append(np.broadcast_to(np.diag(cov) + 1e-12, state.shape))
        shape = (1, *inputs.shape[:2], *past.frame_shape)
        return lb.Forecast(np.stack(means, 1).reshape(shape), np.stack(variances, 1).reshape(shape))
