"""The learned linear-Gaussian prior."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentbench.models.linear_gaussian import Dynamics
from latentbench.models.neural.layers import Triangle


class Prior(eqx.Module):
    """A general prior, or a stationary one whose marginals without inputs are all N(0, I)."""

    matrix: Float[Array, "K K"]
    control: Float[Array, "K U"]
    #: m₁ and b.
    means: Float[Array, "2 K"]
    #: The free numbers of the factors of Q₁ and Q.
    factors: Float[Array, "2 count"]
    stationary: bool

    @classmethod
    def start(cls, near: Float[np.ndarray, "K K"], inputs: int, stationary: bool) -> Prior:
        """Both kinds start with marginals N(0, I), and with a contraction for A."""
        size, (left, values, right) = len(near), np.linalg.svd(near)
        first = left * np.minimum(values, 0.995) @ right
        factors = [
            Triangle(size).free(cov) for cov in (np.eye(size), np.eye(size) - first @ first.T)
        ]
        arrays = first, np.zeros((size, inputs)), np.zeros((2, size)), np.stack(factors)
        matrix, control, means, free = jax.device_put(arrays)
        return cls(matrix, control, means, free, stationary)

    def dynamics(self) -> Dynamics:
        eye, zero = jnp.eye(len(self.matrix)), jnp.zeros(len(self.matrix))
        if self.stationary:
            noise = eye - self.matrix @ self.matrix.T
            return Dynamics(zero, eye, self.matrix, self.control, zero, noise)
        chol, _ = Triangle(len(eye))(self.factors)
        first, noise = chol @ chol.mT
        return Dynamics(self.means[0], first, self.matrix, self.control, self.means[1], noise)

    def stabilised(self) -> Prior:
        """With A's singular values cut to 1, or to just under it where Q = I − A A'."""
        left, values, right = jnp.linalg.svd(self.matrix)
        values = jnp.minimum(values, 1 - 1e-4 * self.stationary)
        return eqx.tree_at(lambda prior: prior.matrix, self, left * values[None] @ right)
