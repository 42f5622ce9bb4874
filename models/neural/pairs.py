"""The log partition function of every pair of Gaussians from two batches, at each step."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentbench.models.algebra import log_partition, stepwise, sweep
from latentbench.models.chain import Potentials


def plain_pairs(a: Potentials, b: Potentials) -> Float[Array, "T #n #m"]:
    """Φ(a_tn + b_tm)."""
    return log_partition(*jax.tree.map(lambda a, b: a[:, :, None] + b[:, None], a, b))


def pairwise_log_partition(a: Potentials, b: Potentials) -> Float[Array, "T #n #m"]:
    """`plain_pairs`, but faster where every pair has a precision of its own to invert."""
    if b.precision.shape[1] == 1 or a.precision.shape[1] < a.shift.shape[1]:
        return stepwise(lambda *now: plain_pairs(*jax.tree.map(lambda x: x[None], now))[0], a, b)
    return jnp.moveaxis(_swept_pairs(_bordered(a), _bordered(b)), -1, 0)


def _bordered(gaussians: Potentials) -> Float[Array, "n K+1 K+1 T"]:
    """[[J, h], [h', 0]], with time last."""
    precision, shift = (jnp.moveaxis(a, 0, -1) for a in gaussians)
    bottom = jnp.concatenate([shift, jnp.zeros_like(shift[:, :1])], axis=1)
    return jnp.concatenate([jnp.concatenate([precision, shift[:, :, None]], 2), bottom[:, None]], 1)


@jax.custom_vjp
def _swept_pairs(
    a: Float[Array, "n K+1 K+1 T"], b: Float[Array, "m K+1 K+1 T"]
) -> Float[Array, "n m T"]:
    return _forward(a, b)[0]


def _forward(a: Array, b: Array) -> tuple[Float[Array, "n m T"], Float[Array, "n*m K+1 K+1 T"]]:
    # One pair at a time stays in the cache, and vectorises over the steps.
    def one_pair(index: Array) -> tuple[Array, Array]:
        swept, _, pivots = sweep(a[index // len(b)] + b[index % len(b)], a.shape[1] - 1)
        return -(swept[-1, -1] + jnp.log(pivots).sum((0, 1))) / 2, swept

    values, swept = jax.lax.map(one_pair, jnp.arange(len(a) * len(b), dtype="uint32"))
    return values.reshape(len(a), len(b), -1), swept


def _backward(swept: Array, weights: Float[Array, "n m T"]) -> tuple[Array, Array]:
    # dΦ/dJ = −(Σ + μμ') / 2, and dΦ/dh = μ is shared between the two borders.
    n, m, _ = weights.shape
    inside = jnp.arange(swept.shape[1])[:, None] < swept.shape[1] - 1

    def add_pair(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, pair = inside * swept[index, -1], (index // m, index % m)
        slope = (swept[index] - mean[:, None] * mean[None]) * weights[pair][None, None] / 2
        of_a, of_b = (
            jax.lax.dynamic_update_index_in_dim(total, total[row] + slope, row, 0)
            for total, row in zip(totals, pair, strict=True)
        )
        return of_a, of_b

    zeros = jnp.zeros_like(swept[:n]), jnp.zeros_like(swept[:m])
    return jax.lax.fori_loop(0, n * m, add_pair, zeros)


_swept_pairs.defvjp(_forward, _backward)
