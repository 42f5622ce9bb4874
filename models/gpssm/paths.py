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
from latentbench.models.gpssm.expansion import (
    Expansion,
    Tables,
    as_function_of,
    expand,
    expand_along,
)
from latentbench.models.gpssm.process import Moments
from latentbench.models.gpssm.products import matmul, matvec


class Drive(NamedTuple):
    """All that a trajectory depends on beside f: x' = gain (mean + sd f_noise) + push."""

    first: Float[Array, "B D"]
    inputs: Float[Array, "T B U"]
    gain: Float[Array, "T B D D"]
    push: Float[Array, "T B D"]
    f_noise: Float[Array, "T B D"]


class Path(NamedTuple):
    """States, and the moments of f at each but the last."""

    states: Float[Array, "T+1 B D"]
    mean: Float[Array, "T B D"]
    variance: Float[Array, "T B D"]


def advance(mean: Array, variance: Array, gain: Array, push: Array, noise: Array) -> Array:
    """The next state, from the moments of f and one step of a `Drive`."""
    return matvec(gain, mean + jnp.sqrt(variance) * noise) + push


@jax.custom_vjp
def _deviations(kicks: Float[Array, "T+1 B D"], gains: Float[Array, "T B D D"]) -> Array:
    """Zero, differentiated as the path d' = gain d + kick, which starts at the first kick."""
    return jnp.zeros_like(kicks)


def _deviations_backward(gains: Array, grad: Array) -> tuple[Array, None]:
    backwards = jnp.concatenate([jnp.zeros_like(gains[:1]), gains.mT[::-1]])
    return chain.propagate(backwards, grad[::-1])[::-1], None


_deviations.defvjp(lambda kicks, gains: (jnp.zeros_like(kicks), gains), _deviations_backward)


def beside(f: Moments, drive: Drive) -> Path:
    """f_t = x_t: the GP takes no part in the draw, and is evaluated along it."""
    gains = jnp.concatenate([jnp.zeros_like(drive.gain[:1]), drive.gain])
    states = chain.propagate(gains, jnp.concatenate([drive.first[None], drive.push]))
    fixed = stop_gradient(states)
    at = expand_along(f, fixed[:-1], drive.inputs)
    return _moved(Path(fixed, at.mean, at.variance), at, states - fixed)


def through(f: Moments, drive: Drive) -> Path:
    """f_t is drawn from its moments at x_t, independently at each step.

    Autodiff through the loop would add up an M x M gradient at every step. So the loop runs
    without it and keeps the Jacobians, through which the exact gradient passes back in time.
    """
    tables = Tables.of(f)
    fixed, (first, *terms) = stop_gradient((tables, drive))

    def step(x: Array, terms: list[Array]) -> tuple[Array, tuple]:
        inputs, *others = terms
        at, saved = expand(f.prior.kernel, fixed, x, inputs)
        x = advance(at.mean, at.variance, *others)
        return x, (x, at, saved)

    later, at, saved = jax.lax.scan(step, first, terms)[1]
    mean, variance = as_function_of(tables, (at.mean, at.variance), saved)
    kicks = advance(mean, variance, drive.gain, drive.push, drive.f_noise)
    sd_slope = drive.f_noise / (2 * jnp.sqrt(at.variance))
    gains = matmul(drive.gain, at.mean_jacobian + sd_slope[..., None] * at.variance_jacobian)
    moved = _deviations(jnp.concatenate([drive.first[None], kicks]), stop_gradient(gains))
    return _moved(Path(jnp.concatenate([first[None], later]), mean, variance), at, moved)


@jax.custom_jvp
def _linearised(value: Array, jacobian: Array, moved: Array) -> Array:
    """value + jacobian moved. As `moved` is zero, only a gradient ever needs the Jacobian."""
    return value


_linearised.defjvps(
    lambda tangent, *_: tangent,
    None,
    lambda tangent, _, value, jacobian, moved: matvec(jacobian, tangent),
)


def _moved(path: Path, at: Expansion, moved: Float[Array, "T+1 B D"]) -> Path:
    """The path, differentiable in its states. `moved` is zero, and carries their gradient."""
    return Path(
        path.states + moved,
        _linearised(path.mean, at.mean_jacobian, moved[:-1]),
        _linearised(path.variance, at.variance_jacobian, moved[:-1]),
    )
