"""Kernels and inducing points for given states, in NumPy, by exact regression with an RBF kernel.

A sparse bound cannot find a short lengthscale by itself: until the inducing points resolve it,
the variance that they leave unexplained costs more than the better fit gains.
"""

import math
from typing import TypeVar

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Array, Float

#: The most transitions that a start looks at, and the most of them in the exact regression.
MOST_POINTS, _REGRESSED = 2000, 300
#: The standard deviation of the prior on a log lengthscale.
_SPREAD = 1.5

Logs = TypeVar("Logs", np.ndarray, Array)


def lengthscale_scores(log_lengthscale: Logs) -> Logs:
    """Standard scores under a prior centred on the typical distance between standardised points."""
    return (log_lengthscale - math.log(log_lengthscale.shape[-1]) / 2) / _SPREAD


def regress_kernels(
    points: Float[np.ndarray, "n E"], residuals: Float[np.ndarray, "n D"], *, linear: bool
) -> tuple[Float[np.ndarray, " D"], Float[np.ndarray, "D E"], Float[np.ndarray, " D"]]:
    """The logs of the most probable kernel variances, lengthscales and noise variances.

    The points are in random order. A `linear` trend is integrated out.
    """
    z = points[:_REGRESSED]
    squares, trend, eye = (z[:, None] - z[None]) ** 2, linear * (z @ z.T + 1), np.eye(len(z))

    def loss(logs: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
        variance, noise, precision = np.exp(logs[0]), np.exp(logs[1]), np.exp(-2 * logs[2:])
        gram = variance * np.exp(-(squares @ precision) / 2)
        chol = np.linalg.cholesky(gram + trend + noise * eye)
        inverse = scipy.linalg.cho_solve((chol, True), eye)
        weights, scores = inverse @ target, lengthscale_scores(logs[2:])
        slope = (inverse - np.outer(weights, weights)) / 2
        of_lengthscales = np.tensordot(slope * gram, squares, 2) * precision + scores / _SPREAD
        value = (target @ weights + scores @ scores) / 2 + np.log(np.diag(chol)).sum()
        return value, np.r_[np.sum(slope * gram), noise * np.trace(slope), of_lengthscales]

    def search(target: np.ndarray) -> np.ndarray:
        width, options = z.shape[1], {"maxfun": 30, "ftol": 1e-4}
        start, limits = np.r_[0, -1, np.zeros(width)], [(-3, 4), (-5, 1)] + [(-2.5, 5)] * width
        found = scipy.optimize.minimize(
            loss, start, target, jac=True, bounds=limits, options=options
        )
        return found.x

    scales = np.mean(residuals**2, axis=0) + 1e-4
    logs = np.array([search(target) for target in (residuals[:_REGRESSED] / np.sqrt(scales)).T])
    return logs[:, 0] + np.log(scales), logs[:, 2:], logs[:, 1] + np.log(scales)


def choose_inducing(
    points: Float[np.ndarray, "n E"],
    log_variance: Float[np.ndarray, " D"],
    log_lengthscale: Float[np.ndarray, "D E"],
    log_process: Float[np.ndarray, " D"],
    count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "count E"]:
    """Each is where those before it leave most variance, relative to Q (Burt et al. 2020)."""
    # Noise keeps the choices apart where the data hold too few distinct points.
    z = np.resize(points, (max(len(points), 2 * count), points.shape[1]))
    z = z + 0.01 * rng.standard_normal(z.shape)
    precision, importance = np.exp(-2 * log_lengthscale), 1 + np.exp(log_variance - log_process)
    factor, left = np.zeros((len(precision), count, len(z))), np.ones((len(precision), len(z)))
    chosen: list[int] = []
    for m in range(count):
        score = importance @ left
        score[chosen] = -np.inf
        chosen.append(best := int(score.argmax()))
        column = np.exp(-precision @ ((z - z[best]) ** 2).T / 2)
        column -= (factor[:, None, :m, best] @ factor[:, :m])[:, 0]
        factor[:, m] = column / np.sqrt(np.abs(left[:, best, None]) + 1e-8)
        left -= factor[:, m] ** 2
    return z[chosen]
