"""Kernels and inducing points for given states, in NumPy, by exact regression with an RBF kernel.

A sparse bound cannot find a short lengthscale by itself: until the inducing points resolve it,
the variance that they leave unexplained costs more than the better fit gains.
"""

import math

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Array, Float

#: The most transitions that a start looks at, and the most of them in the exact regression.
MOST_POINTS, _REGRESSED = 2000, 300
#: The standard deviation of the prior on a log lengthscale.
_SPREAD = 1.5
#: A kernel has found no bend if it gains fewer nats, or if its variance is a smaller share of Q.
_EVIDENCE, _IDLE = 5, 0.2


def _typical(width: int) -> float:
    """The log of a typical distance between standardised points."""
    return math.log(width) / 2


def lengthscale_scores[Logs: (np.ndarray, Array)](log_lengthscale: Logs) -> Logs:
    """Standard scores under the prior on the log lengthscales."""
    return (log_lengthscale - _typical(log_lengthscale.shape[-1])) / _SPREAD


def regress_kernels(
    points: Float[np.ndarray, "n E"],
    residuals: Float[np.ndarray, "n D"],
    log_process: Float[np.ndarray, " D"],
    *,
    linear: bool,
) -> tuple[Float[np.ndarray, " D"], Float[np.ndarray, "D E"], Float[np.ndarray, " D"]]:
    """The logs of the most probable kernel variances, lengthscales and noise variances.

    The points are in random order. A `linear` trend is integrated out.
    """
    z, width = points[:_REGRESSED], points.shape[1]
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

    def search(target: np.ndarray) -> tuple[np.ndarray, float]:
        """The best logs, and the nats that they gain over no kernel at all."""
        found = scipy.optimize.minimize(
            loss,
            np.r_[0, -1, np.zeros(width)],
            target,
            jac=True,
            bounds=[(-3, 4), (-5, 1)] + [(-2.5, 5)] * width,
            options={"maxfun": 30, "ftol": 1e-4},
        )
        nothing = np.r_[-30, np.log(np.mean(target**2) + 1e-2), np.full(width, _typical(width))]
        return found.x, loss(nothing, target)[0] - found.fun

    scales = np.mean(residuals**2, axis=0) + 1e-4
    targets = (residuals[:_REGRESSED] / np.sqrt(scales)).T
    logs, gains = map(np.array, zip(*map(search, targets), strict=True))
    log_variance, log_noise = logs[:, :2].T + np.log(scales)
    idle = (gains < _EVIDENCE) | (log_variance < log_process + np.log(_IDLE))
    flat = nearly_linear(residuals, log_process, width)
    return (
        np.where(idle, flat[0], log_variance),
        np.where(idle[:, None], flat[1], logs[:, 2:]),
        np.where(idle, flat[2], log_noise),
    )


def nearly_linear(
    residuals: Float[np.ndarray, "n D"], log_process: Float[np.ndarray, " D"], width: int
) -> tuple[Float[np.ndarray, " D"], Float[np.ndarray, "D E"], Float[np.ndarray, " D"]]:
    """The same logs for kernels with no bend to explain, so smooth that few points resolve them."""
    log_lengthscale = np.full((len(log_process), width), _typical(width) + np.log(5))
    return log_process - 3, log_lengthscale, np.log(np.mean(residuals**2, axis=0) + 1e-4)


def choose_inducing(
    points: Float[np.ndarray, "n E"],
    logs: tuple[Float[np.ndarray, " D"], Float[np.ndarray, "D E"], Float[np.ndarray, " D"]],
    count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "count E"]:
    """Each is where those before it leave most variance, relative to Q (Burt et al. 2020)."""
    log_variance, log_lengthscale, log_process = logs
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
