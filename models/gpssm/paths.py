"""Differentiable draws of trajectories from x' = A f + b + chol(S) noise.

Arrays have the time step first, then the trajectory. T counts transitions, so a path holds
T + 1 states.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from latentbench.models import chain
from latentbench.models.algebra import matmul, matvec
from latentbench.models.gpssm.expansion import correlations, expand, profile
from latentbench.models.gpssm.process import JITTER, Moments


class Drive(NamedTuple):
    """All that a trajectory depends on beside f: x' = gain (mean + sd f_noise) + push."""

    first: Float[Array, "B D"]
    gain: Float[Array, "T B D D"]
    push: Float[Array, "T B D"]
    inputs: Float[Array, "T B U"]
    f_noise: Float[Array, "T B D"]


class Path(NamedTuple):
    """States, and the moments of f at each but the last."""

    states: Float[Array, "T+1 B D"]
    mean: Float[Array, "T B D"]
    variance: Float[Array, "T B D"]


def _recur(gains: Float[Array, "T B D D"], pushes: Float[Array, "T+1 B D"]) -> Array:
    """The path x' = gain x + push, which starts at the first push."""
    return chain.propagate(jnp.concatenate([jnp.zeros_like(gains[:1]), gains]), pushes)


@jax.custom_vjp
def _deviations(kicks: Float[Array, "T+1 B D"], gains: Float[Array, "T B D D"]) -> Array:
    """Zero, differentiated as the path d' = gain d + kick, which starts at the first kick."""
    return jnp.zeros_like(kicks)


def _deviations_backward(gains: Array, grad: Array) -> tuple[Array, None]:
    return _recur(gains.mT[::-1], grad[::-1])[::-1], None


_deviations.defvjp(lambda kicks, gains: (jnp.zeros_like(kicks), gains), _deviations_backward)


def _advance(gain: Array, push: Array, noise: Array, mean: Array, variance: Array) -> Array:
    return matvec(gain, mean + jnp.sqrt(variance) * noise) + push


def beside(f: Moments, drive: Drive) -> Path:
    """f_t = x_t: the GP takes no part in the draw, and is evaluated along it."""
    states = _recur(drive.gain, jnp.concatenate([drive.first[None], drive.push]))
    fixed = stop_gradient(states[:-1])
    at, moved = expand(f, fixed, drive.inputs), states[:-1] - fixed
    return Path(
        states,
        at.mean + matvec(at.mean_jacobian, moved),
        at.variance + matvec(at.variance_jacobian, moved),
    )


def through(f: Moments, drive: Drive) -> Path:
    """f_t is drawn from its moments at x_t, independently at each step.

    Autodiff through the loop would add up an M x M gradient at every step. So the loop only finds
    the states. The moments are then evaluated at all of them at once, and the exact gradient passes
    back in time through their Jacobians.
    """
    fixed_f, (first, *fixed_terms) = stop_gradient((f, drive))

    def step(x: Array, terms: list[Array]) -> tuple[Array, Array]:
        gain, push, inputs, noise = terms
        x = _advance(gain, push, noise, *expand(fixed_f, x, inputs)[:2])
        return x, x

    states = jnp.concatenate([first[None], jax.lax.scan(step, first, fixed_terms)[1]])
    at = expand(f, states[:-1], drive.inputs)
    kicks = _advance(drive.gain, drive.push, drive.f_noise, at.mean, at.variance)
    sd_slope = drive.f_noise / (2 * jnp.sqrt(at.variance))
    gains = matmul(drive.gain, at.mean_jacobian + sd_slope[..., None] * at.variance_jacobian)
    moved = _deviations(jnp.concatenate([drive.first[None], kicks]), stop_gradient(gains))
    return Path(
        states + moved,
        at.mean + matvec(at.mean_jacobian, moved[:-1]),
        at.variance + matvec(at.variance_jacobian, moved[:-1]),
    )


def conditioned(f: Moments, drive: Drive) -> Path:
    """f_t is drawn given the trajectory's own earlier draws of f, at a cost cubic in T.

    The draws' covariance has a Cholesky factor G, which gains a row at each step. Its inverse is
    what the loop carries, because a product is cheaper than a triangular solve.
    """
    steps, batch, size = drive.push.shape
    scale = jnp.exp(f.prior.log_variance)[:, None, None]
    precision = jnp.exp(-2 * f.prior.log_lengthscale)
    all_noise = drive.f_noise.T

    def step(carry: tuple[Array, ...], terms: tuple[Array, ...]) -> tuple[tuple[Array, ...], Path]:
        x, visited, ks, inverse = carry
        slot, gain, push, inputs, noise = terms
        z = jnp.concatenate([x, inputs], axis=1)
        k = scale * correlations(f.prior, z)[0]
        product = f.shrinkage @ k
        squared = jnp.tensordot(precision, (visited - z.T[..., None]) ** 2, 1)
        shared = (ks @ product.mT[..., None])[..., 0]
        cross = scale * profile(f.prior.kernel, squared)[0] - shared
        # The inverse is zero at the steps to come, which masks them.
        row = (inverse @ cross[..., None])[..., 0]
        mean = f.mean_function(z).T + (k * f.weights).sum(1) + (row * all_noise).sum(-1)
        variance = jnp.abs(scale[:, 0] - (k * product).sum(1) - (row**2).sum(-1))
        new = slot[None, None] - (row[..., None, :] @ inverse)[..., 0, :]
        new = new / jnp.sqrt(variance + JITTER)[..., None]
        inverse = inverse + slot[None, None, :, None] * new[..., None, :]
        visited = visited + slot[None, None] * z.T[..., None]
        ks = ks + slot[None, None, :, None] * k.mT[..., None, :]
        x = _advance(gain, push, noise, mean.T, variance.T)
        return (x, visited, ks, inverse), Path(x, mean.T, variance.T)

    count, width = f.prior.inducing.shape
    shapes = (width, batch, steps), (size, batch, steps, count), (size, batch, steps, steps)
    start = (drive.first, *map(jnp.zeros, shapes))
    path = jax.lax.scan(step, start, (jnp.eye(steps), *drive[1:]))[1]
    return path._replace(states=jnp.concatenate([drive.first[None], path.states]))
