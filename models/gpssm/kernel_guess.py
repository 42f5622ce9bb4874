"""Kernels and inducing points for given states, in NumPy, by exact regression with an RBF kernel.

A sparse bound cannot find a short lengthscale by itself: until the inducing points resolve it,
the variance that they leave unexplained costs more than the better fit gains.
"""

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Float

#: The most transitions in the exact regression, and among which inducing points are chosen.
_REGRESSED, _CANDIDATES = 300, 2000


def _subset(count: int, most: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(count, min(count, most), replace=False)


def regress_kernels(
    points: Float[np.ndarray, "n E"],
    residuals: Float[np.ndarray, "n D"],
    *,
    linear: bool,
    evaluations: int,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, " D"], Float[np.ndarray, "D E"], Float[np.ndarray, " D"]]:
    """The logs of the likeliest kernel variances, lengthscales and noise variances."""
    rows = _subset(len(points), _REGRESSED, rng)
    z, width, eye = points[rows], points.shape[1], np.eye(len(rows))
    squares, trend = (z[:, None] - z[None]) ** 2, linear * (z @ z.T + 1)

    def loss(logs: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
        variance, noise, precision = np.exp(logs[0]), np.exp(logs[1]), np.exp(-2 * logs[2:])
        gram = variance * np.exp(-(squares @ precision) / 2)
        chol = np.linalg.cholesky(gram + trend + noise * eye)
        inverse = scipy.linalg.cho_solve((chol, True), eye, check_finite=False)
        weights = inverse @ target
        slope = (inverse - np.outer(weights, weights)) / 2
        by_distance = np.tensordot(slope * gram, squares, 2) * precision
        gradient = np.r_[np.sum(slope * gram), noise * np.trace(slope), by_distance]
        prior = (logs[2:] - np.log(width) / 2) / 1.5
        value = target @ weights / 2 + np.log(np.diag(chol)).sum() + prior @ prior / 2
        return value, gradient + np.r_[0, 0, prior / 1.5]

    found, scales = [], np.mean(residuals**2, axis=0) + 1e-4
    for target in (residuals[rows] / np.sqrt(scales)).T:
        start, limits = np.r_[0, -1, np.zeros(width)], [(-3, 4), (-5, 1)] + [(-2.5, 5)] * width
        options = {"maxfun": evaluations, "ftol": 1e-4}
        found.append(
            scipy.optimize.minimize(
                loss, start, (target,), jac=True, bounds=limits, options=options
            ).x
        )
    logs = np.array(found)
    return logs[:, 0] + np.log(scales), logs[:, 2:], logs[:, 1] + np.log(scales)


def choose_inducing(
    points: Float[np.ndarray, "n E"],
    log_lengthscale: Float[np.ndarray, "D E"],
    importance: Float[np.ndarray, " D"],
    count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "count E"]:
    """Each is the point where those before it leave most variance (Burt et al. 2020)."""
    z = points[_subset(len(points), _CANDIDATES, rng)]
    # Noise keeps the choices apart where the data hold too few distinct points.
    z = np.resize(z, (max(len(z), 2 * count), z.shape[1]))
    z = z + 0.01 * rng.standard_normal(z.shape)
    precision = np.exp(-2 * log_lengthscale)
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
