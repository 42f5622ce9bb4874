"""The training loop that every gradient-trained model shares."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from latentbench.contract import Progress

#: (parameters, state, data, key) -> (loss, state). The state is whatever one step hands to the next.
#: It is compiled once for each shape of its arguments, so make it a module-level function or an
#: Equinox module, not a fresh closure.
Objective = Callable[[Any, Any, Any, PRNGKeyArray], tuple[Float[Array, ""], Any]]

_REPORTS = 25
_KNOTS = np.linspace(0, 1, 401)
_ADAM = optax.scale_by_adam(b2=0.99)


class Rule(NamedTuple):
    """How Adam moves one group of parameters. Changing a rule compiles nothing anew."""

    #: The learning rate, at evenly spaced points from the first step to the last.
    rates: Float[np.ndarray, " knots"]
    #: Decoupled weight decay, of matrices alone.
    decay: float = 0.0


def warm_up(rate: float, share: float = 0.02) -> Float[np.ndarray, " knots"]:
    """A linear rise over a share of the steps, then a constant rate."""
    return rate * np.minimum(_KNOTS / share, 1)


def cosine(rate: float, periods: int = 1, floor: float = 0.02) -> Float[np.ndarray, " knots"]:
    """After a warm-up, a cosine from `rate` down to `floor` times it, reached `periods` times."""
    wave = (1 + np.cos(np.pi * _KNOTS * (2 * periods - 1))) / 2
    return warm_up(rate) * (floor + (1 - floor) * wave)


def steps_for(steps: int, budget: float) -> int:
    return max(1, math.ceil(steps * budget))


class Trained(NamedTuple):
    parameters: Any
    state: Any
    #: The mean training loss over the last stretch of steps.
    loss: float


def train(
    objective: Objective,
    parameters: Mapping[str, PyTree],
    data: PyTree,
    *,
    rules: Mapping[str, Rule],
    steps: int,
    key: PRNGKeyArray,
    progress: Progress,
    state: PyTree = None,
    validate: Callable[[Any], float] | None = None,
) -> Trained:
    """Minimise `objective` over the floating-point arrays in `parameters`, a rule for each group.

    With `validate`, which gives the validation loss of some parameters, the best ones are returned.
    """
    parameters, state, data = jax.tree.map(
        lambda a: jax.device_put(a) if eqx.is_array(a) else a, (dict(parameters), state, data)
    )
    rules = {name: Rule(*map(np.float32, rule)) for name, rule in rules.items()}
    moments = _start(parameters)
    best_loss, best = math.inf, (parameters, state)
    edges = np.unique(np.linspace(0, steps, _REPORTS + 1).round().astype(np.int32))
    for span in np.stack([edges[:-1], edges[1:], np.full(len(edges) - 1, edges[-1])], axis=1):
        parameters, state, moments, total = _advance(
            objective, parameters, state, moments, data, rules, span, key
        )
        loss = float(total) / int(span[1] - span[0])
        if not math.isfinite(loss):
            raise FloatingPointError(f"training diverged: the loss is {loss} by step {span[1]}")
        held_out = None if validate is None else float(validate(parameters))
        if held_out is not None and not math.isfinite(held_out):
            raise FloatingPointError(f"the validation loss is {held_out} at step {span[1]}")
        if held_out is None or held_out < best_loss:
            best_loss, best = math.inf if held_out is None else held_out, (parameters, state)
        progress(int(span[1]), steps, train=loss, validation=held_out)
    return Trained(*best, loss)


def _flatten(parameters: dict[str, PyTree]) -> dict[str, Array]:
    """One vector for each group: Adam is then a few kernels, however many arrays there are."""
    return {
        name: ravel_pytree(eqx.filter(group, eqx.is_inexact_array))[0]
        for name, group in parameters.items()
    }


@eqx.filter_jit
def _start(parameters: dict[str, PyTree]) -> optax.OptState:
    return _ADAM.init(_flatten(parameters))


@eqx.filter_jit
def _advance(
    objective: Objective,
    parameters: dict[str, PyTree],
    state: PyTree,
    moments: optax.OptState,
    data: PyTree,
    rules: dict[str, Rule],
    span: Array,
    key: PRNGKeyArray,
) -> tuple[dict[str, PyTree], PyTree, optax.OptState, Float[Array, ""]]:
    """Take steps `span[0]` to `span[1]`, of `span[2]` in all, in one compiled loop."""
    free, fixed = eqx.partition(parameters, eqx.is_inexact_array)
    unravel = {name: ravel_pytree(group)[1] for name, group in free.items()}
    decayed = _flatten(jax.tree.map(lambda a: jnp.full_like(a, a.ndim > 1), free))

    def unflatten(flat: dict[str, Array]) -> dict[str, PyTree]:
        return eqx.combine({name: unravel[name](vector) for name, vector in flat.items()}, fixed)

    def step(index: Array, carry: tuple) -> tuple:
        flat, state, moments, total = carry
        (loss, state), gradient = jax.value_and_grad(
            lambda flat: objective(unflatten(flat), state, data, jax.random.fold_in(key, index)),
            has_aux=True,
        )(flat)
        direction, moments = _ADAM.update(gradient, moments)
        knot = ((index + 1) / span[2] * (len(_KNOTS) - 1)).round().astype(int)
        flat = {
            name: vector
            - rules[name].rates[jnp.maximum(knot, 1)]
            * (direction[name] + rules[name].decay * decayed[name] * vector)
            for name, vector in flat.items()
        }
        return flat, state, moments, total + loss

    start = _flatten(free), state, moments, jnp.zeros(())
    flat, state, moments, total = jax.lax.fori_loop(span[0], span[1], step, start)
    return unflatten(flat), state, moments, total
