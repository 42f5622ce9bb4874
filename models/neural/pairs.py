"""The log partition function of every pair of Gaussians from two batches, at each step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentbench.models.algebra import log_partition, sweep
from latentbench.models.chain import Potentials


def plain_pairs(a: Potentials, b: Potentials) -> Float[Array, "T #n #m"]:
    """Φ(a_tn + b_tm)."""
    return log_partition(*jax.tree.map(lambda a, b: a[:, :, None] + b[:, None], a, b))


def pairwise_log_partition(a: Potentials, b: Potentials) -> Float[Array, "T #n #m"]:
    """`plain_pairs`, but faster where every pair has a precision of its own to invert."""
    if b.precision.shape[1] == 1 or a.precision.shape[1] < a.shift.shape[1]:
        return plain_pairs(a, b)
    return _swept_pairs(_bordered(a), _bordered(b))


def _bordered(gaussians: Potentials) -> Float[Array, "T K+1 K+1 n"]:
    """[[J, h], [h', 0]], with the batch last."""
    precision, shift = (jnp.moveaxis(a, 1, -1) for a in gaussians)
    bottom = jnp.concatenate([shift, jnp.zeros_like(shift[:, :1])], axis=1)
    return jnp.concatenate([jnp.concatenate([precision, shift[:, :, None]], 2), bottom[:, None]], 1)


@jax.custom_vjp
def _swept_pairs(
    a: Float[Array, "T K+1 K+1 n"], b: Float[Array, "T K+1 K+1 m"]
) -> Float[Array, "T n m"]:
    return _forward(a, b)[0]


def _forward(a: Array, b: Array) -> tuple[Float[Array, "T n m"], Float[Array, "T K+1 K+1 n*m"]]:
    size, pairs = a.shape[1], (a.shape[-1], b.shape[-1])

    # One step's pairs at a time stay in the cache.
    def one_step(both: tuple[Array, Array]) -> tuple[Array, Array]:
        total = (both[0][..., :, None] + both[1][..., None, :]).reshape(size, size, -1)
        swept, _, pivots = sweep(total, size - 1)
        return swept, pivots

    swept, pivots = jax.lax.map(one_step, (a, b))
    return -(swept[:, -1, -1] + jnp.log(pivots).sum((1, 2))).reshape(-1, *pairs) / 2, swept


def _backward(swept: Array, weights: Float[Array, "T n m"]) -> tuple[Array, Array]:
    # dΦ/dJ = −(Σ + μμ') / 2, and dΦ/dh = μ is shared between the two borders.
    _, n, m = weights.shape
    size = swept.shape[1]
    inside = jnp.arange(size)[:, None] < size - 1
    to_sides = jnp.concatenate([jnp.repeat(jnp.eye(n), m, 0), jnp.tile(jnp.eye(m), (n, 1))], axis=1)

    def one_step(now: tuple[Array, Array]) -> Array:
        swept, weights = now
        mean = inside * swept[-1]
        slope = (swept - mean[:, None] * mean[None]) * weights.reshape(1, 1, -1) / 2
        return slope @ to_sides.astype(slope.dtype)

    both = jax.lax.map(one_step, (swept, weights))
    return both[..., :n], both[..., n:]


_swept_pairs.defvjp(_forward, _backward)
