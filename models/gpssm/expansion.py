"""The fast path for `process.Moments`: f's moments and their Jacobians at many points.

Squared distances are one matrix product, and each derivative reuses what the values computed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from latentbench.models.gpssm.process import Affine, Moments

#: Keeps a variance that rounding took below zero fit for a square root.
_LEAST_VARIANCE = 1e-12
#: The kernel values in one block of the gradient's sum.
_BLOCK = 2**16


def _rbf(squared: Array) -> tuple[Array, Array]:
    decay = jnp.exp(-squared / 2)
    return decay, -decay / 2


def _matern32(squared: Array) -> tuple[Array, Array]:
    r = jnp.sqrt(3 * jnp.abs(squared))
    decay = jnp.exp(-r)
    return (1 + r) * decay, -1.5 * decay


def _matern52(squared: Array) -> tuple[Array, Array]:
    r = jnp.sqrt(5 * jnp.abs(squared))
    decay = jnp.exp(-r)
    return (1 + r + r**2 / 3) * decay, -5 / 6 * (1 + r) * decay


#: Each kernel's correlation, and its slope, as functions of the squared scaled distance.
_PROFILES: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "rbf": _rbf,
    "matern32": _matern32,
    "matern52": _matern52,
}


@jax.custom_jvp
def _with_slope(argument: Array, value: Array, slope: Array) -> Array:
    """`value`, differentiated as an elementwise function of `argument` with the given slope."""
    return value


_with_slope.defjvps(lambda tangent, _, argument, value, slope: tangent * slope, None, None)


def profile(kernel: str, squared: Array) -> tuple[Array, Array]:
    """The correlation at squared scaled distances, and its slope as a constant."""
    value, slope = _PROFILES[kernel](stop_gradient(squared))
    return _with_slope(squared, value, slope), slope


class Tables(NamedTuple):
    """A `Moments` as the matrices that its evaluation multiplies by."""

    #: The squared scaled distance to each inducing point is [z², z, 1] times this.
    distances: Float[Array, "D 2*E+1 M"]
    affine: Float[Array, "D E+1"]
    variance: Float[Array, " D"]
    #: These two apply to correlations, not covariances.
    weights: Float[Array, "D #B M"]
    shrinkage: Float[Array, "D M M"]

    @classmethod
    def of(cls, f: Moments) -> Tables:
        inducing = f.prior.inducing.T[None]
        precision = jnp.exp(-2 * f.prior.log_lengthscale)[..., None]
        scaled = inducing * precision
        constant = jnp.sum(scaled * inducing, axis=1, keepdims=True)
        terms = [jnp.broadcast_to(precision, scaled.shape), -2 * scaled, constant]
        variance = jnp.exp(f.prior.log_variance)
        scale = variance[:, None, None]
        weights, shrinkage = scale * f.weights.mT, scale**2 * f.shrinkage
        return cls(jnp.concatenate(terms, 1), f.mean_function.weights, variance, weights, shrinkage)


def _powers(z: Float[Array, "B E"], copies: int) -> Float[Array, "D B 2*E+1"]:
    return jnp.tile(jnp.concatenate([z**2, z, jnp.ones_like(z[:, :1])], axis=1), (copies, 1, 1))


def correlations(
    kernel: str, tables: Tables, z: Float[Array, "B E"]
) -> tuple[Float[Array, "D B M"], Float[Array, "D B M"]]:
    """k(z, Z) over the kernel's variance, and its slope in the squared scaled distance."""
    return profile(kernel, _powers(z, len(tables.distances)) @ tables.distances)


class Expansion(NamedTuple):
    """The moments of f, and their Jacobians with respect to the state."""

    mean: Float[Array, "*T B D"]
    variance: Float[Array, "*T B D"]
    mean_jacobian: Float[Array, "*T B D D"]
    variance_jacobian: Float[Array, "*T B D D"]


class Saved(NamedTuple):
    """What the gradient reuses."""

    z: Float[Array, "*T B E"]
    k: Float[Array, "*T D B M"]
    #: The derivatives of the mean and the variance in each squared distance.
    mean_slope: Float[Array, "*T D B M"]
    variance_slope: Float[Array, "*T D B M"]


def expand(
    kernel: str, tables: Tables, states: Float[Array, "B D"], inputs: Float[Array, "B U"]
) -> tuple[Expansion, Saved]:
    """Under `jit`, the parts that the caller leaves unused cost nothing."""
    z, size = jnp.concatenate([states, inputs], axis=1), states.shape[1]
    k, slope = correlations(kernel, tables, z)
    product = k @ tables.shrinkage
    saved = Saved(z, k, slope * tables.weights, -2 * slope * product)

    # A row for each coordinate of the state, and one that sums over the inducing points.
    linear = tables.distances[:, z.shape[1] :][:, :size]
    basis = jnp.concatenate([linear, jnp.ones_like(linear[:, :1])], axis=1)
    basis = jnp.pad(basis, ((0, 0), (0, -(size + 1) % 4), (0, 0))).mT

    def jacobian(slopes: Float[Array, "D B M"]) -> Float[Array, "B D D"]:
        sums = (slopes @ basis).swapaxes(0, 1)
        quadratic = 2 * states[:, None] * tables.distances[None, :, :size, 0]
        return sums[..., :size] + quadratic * sums[..., size, None]

    mean = Affine(tables.affine)(z) + jnp.sum(k * tables.weights, axis=-1).T
    variance = tables.variance[None] - jnp.sum(k * product, axis=-1).T
    return Expansion(
        mean,
        jnp.maximum(variance, _LEAST_VARIANCE),
        tables.affine[None, :, :size] + jacobian(saved.mean_slope),
        jacobian(saved.variance_slope),
    ), saved


@jax.custom_vjp
def as_function_of(
    tables: Tables, moments: tuple[Array, Array], saved: Saved
) -> tuple[Float[Array, "T B D"], Float[Array, "T B D"]]:
    """The means and variances of T calls of `expand`, given their gradient in the tables."""
    return moments


def _pull_back(kept: tuple[Tables, Saved], grads: tuple[Array, Array]) -> tuple:
    """The sum over blocks of steps, each small enough to stay in the processor's cache."""
    tables, saved = kept
    steps = len(saved.k)
    block = max(1, min(_BLOCK // saved.k[0].size, steps))

    def add(index: Array, total: Tables) -> Tables:
        # The last block overlaps the one before it, whose steps must not count twice.
        start = jnp.minimum(index * block, steps - block)
        part, (of_mean, of_variance) = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, start, block), (saved, grads)
        )
        new = (start + jnp.arange(block) >= index * block)[:, None, None]
        gradient = _gradient(part, new * of_mean, new * of_variance, tables.weights.shape[1] == 1)
        return jax.tree.map(jnp.add, total, gradient)

    zeros = jax.tree.map(jnp.zeros_like, tables)
    return jax.lax.fori_loop(0, -(-steps // block), add, zeros), None, None


def _gradient(
    saved: Saved, of_mean: Float[Array, "T B D"], of_variance: Float[Array, "T B D"], shared: bool
) -> Tables:
    size, width = of_mean.shape[-1], saved.z.shape[-1]

    def by_component(a: Float[Array, "T D B M"]) -> Float[Array, "D TB M"]:
        return a.swapaxes(0, 1).reshape(size, -1, a.shape[-1])

    on_mean, on_variance = of_mean.mT[..., None], of_variance.mT[..., None]
    of_distances = by_component(on_mean * saved.mean_slope + on_variance * saved.variance_slope)
    powers, k = _powers(saved.z.reshape(-1, width), size), by_component(saved.k)
    return Tables(
        powers.mT @ of_distances,
        of_mean.reshape(-1, size).T @ powers[0, :, width:],
        of_variance.sum(axis=(0, 1)),
        by_component(on_mean).mT @ k if shared else jnp.sum(on_mean * saved.k, axis=0),
        -(k * by_component(on_variance)).mT @ k,
    )


as_function_of.defvjp(lambda tables, moments, saved: (moments, (tables, saved)), _pull_back)


def expand_along(
    f: Moments, states: Float[Array, "*T D"], inputs: Float[Array, "*T U"]
) -> Expansion:
    """`expand` at any number of known points, a block at a time, for one set of weights.

    The moments are differentiable in f.
    """
    tables, leading = Tables.of(f), states.shape[:-1]
    count = math.prod(leading)
    blocks = -(-count * tables.weights.size // _BLOCK)
    rows = -(-count // blocks)

    def blocked(a: Array) -> Array:
        flat = a.reshape(count, a.shape[-1])
        return jnp.pad(flat, ((0, blocks * rows - count), (0, 0))).reshape(
            blocks, rows, a.shape[-1]
        )

    evaluate = functools.partial(expand, f.prior.kernel, stop_gradient(tables))
    at, saved = jax.lax.map(lambda z: evaluate(*z), (blocked(states), blocked(inputs)))
    mean, variance = as_function_of(tables, (at.mean, at.variance), saved)
    return jax.tree.map(
        lambda a: a.reshape(-1, *a.shape[2:])[:count].reshape(*leading, *a.shape[2:]),
        at._replace(mean=mean, variance=variance),
    )
