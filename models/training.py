"""The training loop that every gradient-trained model shares."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from latentbench.contract import Progress


class Clock(eqx.Module):
    """Where a step stands in a fit. Both numbers are traced, so no length compiles anew."""

    index: Int[Array, ""]
    steps: Int[Array, ""]

    def along(self, schedule: Float[Array | np.ndarray, " knots"]) -> Float[Array, ""]:
        """A schedule's value, from its values at even spaces from the start to the end."""
        knot = jnp.ceil((self.index + 1) / self.steps * (len(schedule) - 1)).astype(int)
        return jnp.asarray(schedule)[knot]


# Each of these is compiled once for each shape of its arguments, so make it a module-level
# function or an Equinox module, not a fresh closure.
#: (state, data, clock, key) -> (the next state, loss)
type Step = Callable[[Any, Any, Clock, PRNGKeyArray], tuple[Any, Float[Array, ""]]]
#: (parameters, data, clock, key) -> loss
type Objective = Callable[[Any, Any, Clock, PRNGKeyArray], Float[Array, ""]]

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


def plateau(rate: float) -> Float[np.ndarray, " knots"]:
    """After a warm-up, a constant rate that falls to 2% over the last fifth of the steps."""
    return warm_up(rate) * np.interp(_KNOTS, [0.8, 1], [1, 0.02])


def cosine(rate: float, periods: int = 1, floor: float = 0.02) -> Float[np.ndarray, " knots"]:
    """After a warm-up, a cosine from `rate` down to `floor` times it, reached `periods` times."""
    wave = (1 + np.cos(np.pi * _KNOTS * (2 * periods - 1))) / 2
    return warm_up(rate) * (floor + (1 - floor) * wave)


def steps_for(steps: int, budget: float) -> int:
    return max(1, math.ceil(steps * budget))


def iterate[State](
    step: Step,
    state: State,
    data: PyTree,
    *,
    steps: int,
    key: PRNGKeyArray,
    progress: Progress,
    validate: Callable[[State], float] | None = None,
) -> tuple[State, float]:
    """Repeat `step`, and return the state with the mean loss of the last stretch of steps.

    With `validate`, which gives a state's validation loss, the best state is returned.
    """
    state, data = jax.tree.map(lambda a: jax.device_put(a) if eqx.is_array(a) else a, (state, data))
    best_loss, best = math.inf, state
    edges = np.unique(np.linspace(0, steps, _REPORTS + 1).round().astype(int)).tolist()
    for first, last in itertools.pairwise(edges):
        state, total = _advance(step, state, data, np.array([first, last, steps], np.int32), key)
        loss = float(total) / (last - first)
        held_out = None if validate is None else validate(state)
        if not math.isfinite(loss + (held_out or 0)):
            raise FloatingPointError(f"training diverged: the loss is not finite by step {last}")
        if held_out is None or held_out < best_loss:
            best_loss, best = math.inf if held_out is None else held_out, state
        progress(last, steps, train=loss, validation=held_out)
    return best, loss


@eqx.filter_jit
def _advance[State](
    step: Step, state: State, data: PyTree, span: Any, key: PRNGKeyArray
) -> tuple[State, Float[Array, ""]]:
    """Take steps `span[0]` to `span[1]`, of `span[2]` in all, in one compiled loop."""
    arrays, fixed = eqx.partition(state, eqx.is_array)

    def body(index: Array, carry: tuple) -> tuple:
        clock = Clock(index, span[2])
        state, loss = step(
            eqx.combine(carry[0], fixed), data, clock, jax.random.fold_in(key, index)
        )
        return eqx.filter(state, eqx.is_array), carry[1] + loss

    arrays, total = jax.lax.fori_loop(span[0], span[1], body, (arrays, jnp.zeros(())))
    return eqx.combine(arrays, fixed), total


class Adam(NamedTuple):
    """Adam over the floating-point arrays of named groups of parameters, with a rule for each.

    A group is updated as one vector: a few kernels, however many arrays it has.
    """

    parameters: dict[str, PyTree]
    moments: optax.OptState
    rules: dict[str, Rule]

    @classmethod
    def start(cls, parameters: Mapping[str, PyTree], rules: Mapping[str, Rule]) -> Adam:
        groups = dict(parameters)
        shapes = eqx.filter_eval_shape(lambda groups: _ADAM.init(_flatten(groups)), groups)
        moments = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
        return cls(groups, moments, jax.tree.map(np.float32, dict(rules)))

    def descend(self, gradient: Mapping[str, PyTree], clock: Clock) -> Adam:
        directions, moments = _ADAM.update(_flatten(gradient), self.moments)
        moved = {}
        for name, group in self.parameters.items():
            free, fixed = eqx.partition(group, eqx.is_inexact_array)
            flat, unravel = ravel_pytree(free)
            decayed, _ = ravel_pytree(jax.tree.map(lambda a: a * (a.ndim > 1), free))
            rates, decay = self.rules[name]
            change = clock.along(rates) * (directions[name] + decay * decayed)
            moved[name] = eqx.combine(unravel(flat - change), fixed)
        return Adam(moved, moments, self.rules)


def _flatten(groups: Mapping[str, PyTree]) -> dict[str, Array]:
    return {
        k: ravel_pytree(eqx.filter(group, eqx.is_inexact_array))[0] for k, group in groups.items()
    }


class _Descent(eqx.Module):
    objective: Objective
    project: Callable[[Any], Any] | None

    def __call__(
        self, adam: Adam, data: PyTree, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Adam, Float[Array, ""]]:
        loss, gradient = eqx.filter_value_and_grad(self.objective)(
            adam.parameters, data, clock, key
        )
        adam = adam.descend(gradient, clock)
        if self.project is not None:
            adam = adam._replace(parameters=self.project(adam.parameters))
        return adam, loss


def train(
    objective: Objective,
    parameters: Mapping[str, PyTree],
    data: PyTree,
    *,
    rules: Mapping[str, Rule],
    steps: int,
    key: PRNGKeyArray,
    progress: Progress,
    validate: Callable[[Any], float] | None = None,
    project: Callable[[Any], Any] | None = None,
) -> dict[str, PyTree]:
    """Minimise `objective` by Adam, and return the parameters.

    With `validate`, which gives the validation loss of some parameters, the best are returned.
    `project` puts the parameters back within their limits after each step.
    """
    best, _ = iterate(
        _Descent(objective, project),
        Adam.start(parameters, rules),
        data,
        steps=steps,
        key=key,
        progress=progress,
        validate=None if validate is None else lambda adam: validate(adam.parameters),
    )
    return best.parameters
