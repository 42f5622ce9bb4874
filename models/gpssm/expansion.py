"""The fast path for `process.Moments`: f's moments and their Jacobians at many points.

Squared distances are one matrix product, and each derivative reuses what the values computed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from latentbench.models.gpssm.process import Moments, Prior

#: Keeps a variance that rounding took below zero fit for a square root.
_LEAST_VARIANCE = 1e-12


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


@jax.custom_vjp
def _quadratic(matrix: Array, k: Array, product: Array) -> Array:
    """k' matrix k for a symmetric matrix, given product = matrix k."""
    return jnp.sum(k * product, axis=1)


def _quadratic_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array, None]:
    k, product = saved
    return (k * grad[:, None]) @ k.mT, 2 * grad[:, None] * product, None


_quadratic.defvjp(lambda m, k, p: (_quadratic(m, k, p), (k, p)), _quadratic_backward)


def profile(kernel: str, squared: Array) -> tuple[Array, Array]:
    """The correlation at squared scaled distances, and its slope as a constant."""
    value, slope = _PROFILES[kernel](stop_gradient(squared))
    return _with_slope(squared, value, slope), slope


def correlations(
    prior: Prior, z: Float[Array, "n E"]
) -> tuple[Float[Array, "D M n"], Float[Array, "D M n"]]:
    """k(Z, z) over the kernel's variance, and its slope in the squared scaled distance."""
    inducing = prior.inducing[None]
    precision = jnp.exp(-2 * prior.log_lengthscale)[:, None]
    scaled = inducing * precision
    constant = jnp.sum(scaled * inducing, axis=-1, keepdims=True)
    terms = [jnp.broadcast_to(precision, scaled.shape), -2 * scaled, constant]
    powers = jnp.concatenate([z**2, z, jnp.ones_like(z[:, :1])], axis=1).T
    return profile(prior.kernel, jnp.tensordot(jnp.concatenate(terms, axis=-1), powers, 1))


class Expansion(NamedTuple):
    """The Jacobians are with respect to the state, and carry no gradient."""

    mean: Float[Array, "*T B D"]
    variance: Float[Array, "*T B D"]
    mean_jacobian: Float[Array, "*T B D D"]
    variance_jacobian: Float[Array, "*T B D D"]


def expand(f: Moments, states: Float[Array, "*T B D"], inputs: Float[Array, "*T B U"]) -> Expansion:
    """Under `jit`, the fields that the caller leaves unused cost nothing."""
    *leading, size = states.shape
    points = jnp.concatenate([states, inputs], axis=-1).reshape(math.prod(leading), -1)
    k, slope = correlations(f.prior, points)
    scale = jnp.exp(f.prior.log_variance)[:, None, None]
    weights, shrinkage = scale * f.weights, scale**2 * f.shrinkage

    def weighted(a: Float[Array, "D M n"]) -> Float[Array, "D M n"]:
        return (a.reshape(*a.shape[:2], -1, weights.shape[-1]) * weights[:, :, None]).reshape(
            a.shape
        )

    def through_distances(grad: Float[Array, "D M n"]) -> Float[Array, "D D n"]:
        inducing = f.prior.inducing[:, :size]
        basis = jnp.concatenate([inducing, jnp.ones_like(inducing[:, :1])], axis=1).T
        sums = jnp.broadcast_to(basis, (size, *basis.shape)) @ grad
        precision = jnp.exp(-2 * f.prior.log_lengthscale[:, :size, None])
        return 2 * precision * (points.T[None, :size] * sums[:, -1:] - sums[:, :-1])

    def by_point(a: Array) -> Array:
        return jnp.moveaxis(a, -1, 0).reshape(*leading, *a.shape[:-1])

    product = stop_gradient(shrinkage @ k)
    mean = f.mean_function(points).T + weighted(k).sum(axis=1)
    variance = jnp.maximum(scale[:, 0] - _quadratic(shrinkage, k, product), _LEAST_VARIANCE)
    mean_jacobian = f.mean_function.weights[:, :size, None] + through_distances(weighted(slope))
    variance_jacobian = -2 * through_distances(product * slope)
    jacobians = stop_gradient((mean_jacobian, variance_jacobian))
    return Expansion(*map(by_point, (mean, variance, *jacobians)))
