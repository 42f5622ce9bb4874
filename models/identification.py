"""Maximum likelihood for a linear-Gaussian model, by L-BFGS from subspace starts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float

from latentbench.contract import NotApplicable, Progress, Sequences
from latentbench.models import subspace
from latentbench.models.emission import Observed
from latentbench.models.linear_gaussian import Dynamics, LinearGaussian, time_first
from latentbench.models.scaling import filled
from latentbench.models.windows import cut

#: The least variance of any noise, for data and states of variance 1.
LEAST_NOISE = 1e-6
#: The lengths of past and future from which the subspace starts come.
_HORIZONS = (10, 5, 20)
#: Longer sequences are fitted as independent windows, which run side by side.
_WINDOW = 2048
#: The evaluations after which the coordinates of the search are centred anew.
_ROUND = 100
#: A round that gains fewer nats than this ends the search.
_SETTLED = 0.05


def require_transitions(data: Sequences) -> None:
    if data.lengths.max() < 2:
        raise NotApplicable("no training sequence has two steps, so there are no dynamics to learn")


def learns_first_state(data: Sequences, size: int, window: int) -> bool:
    """Whether enough sequences begin in the data to show where the next one will."""
    return bool(len(data) > 4 * size + 4 and data.lengths.max() <= window)


class Identified(NamedTuple):
    model: LinearGaussian
    #: The smoothed means.
    states: Float[np.ndarray, "N T K"]
    #: The covariance of the state at a random step.
    spread: Float[np.ndarray, "K K"]


@jax.enable_x64(True)
def identify(data: Sequences, size: int, steps: int, progress: Progress) -> Identified:
    """The likeliest model of standardised data that `steps` evaluations find."""
    require_transitions(data)
    first = learns_first_state(data, size, _WINDOW)
    windows = cut(data, _WINDOW)
    outputs, inputs = jax.device_put((time_first(windows.flat), time_first(windows.inputs)))
    observed = jax.jit(Observed.of)(outputs)
    if not np.isnan(windows.flat).any():
        observed = observed.complete()
    count, spent = int(windows.lengths.sum()), 0

    def climb(model: LinearGaussian, evaluations: int) -> tuple[float, LinearGaussian]:
        units, best = _units(model, count, len(windows) if first else np.inf), (np.inf, model)
        leaves, tree = jax.tree.flatten(model)
        edges = np.cumsum([leaf.size for leaf in leaves])

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best, spent
            parts = np.split(flat, edges[:-1])
            move = jax.tree.unflatten(
                tree, map(np.reshape, parts, map(np.shape, leaves), strict=True)
            )
            (value, moved), gradient = jax.device_get(_loss(move, model, units, observed, inputs))
            spent += 1
            slope = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
            if not np.isfinite(value + slope.sum()):
                # The line search overshot into overflow; a high value sends it back.
                return best[0] + count, np.zeros_like(flat)
            best = min(best, (float(value), moved), key=lambda pair: pair[0])
            return value, slope

        options = {"maxfun": evaluations, "maxcor": 30, "ftol": 0, "gtol": 1e-4}
        scipy.optimize.minimize(
            loss, np.zeros(edges[-1]), jac=True, method="L-BFGS-B", options=options
        )
        if not np.isfinite(best[0]):
            raise FloatingPointError("the linear model's likelihood is not finite at its start")
        progress(min(spent, steps), steps, train=best[0] / count)
        return best

    starts = [_start(data, size, horizon) for horizon in _HORIZONS[: 1 + steps // (2 * _ROUND)]]
    value, model = min((climb(start, min(steps, _ROUND)) for start in starts), key=lambda p: p[0])
    gain = np.inf
    while spent < steps and gain > _SETTLED:
        previous, (value, model) = value, climb(model, min(steps - spent, _ROUND))
        gain = previous - value
    progress(steps, steps, train=value / count)
    mean, cov = map(time_first, jax.jit(LinearGaussian.smooth)(model, outputs, inputs))
    states = np.zeros((*data.within.shape, size))
    states[data.within] = rows = mean[windows.within]
    cov = np.broadcast_to(cov, (*mean.shape, size)).mean(
        (0, 1), where=windows.within[..., None, None]
    )
    cov = cov + subspace.second_moment(rows - rows.mean(axis=0), LEAST_NOISE)
    if not first:
        # A new sequence may start anywhere that the training data went.
        dynamics = model.dynamics._replace(initial_mean=rows.mean(axis=0), initial_cov=cov)
        model = model._replace(dynamics=dynamics)
    return Identified(model, states, cov)


def _start(data: Sequences, size: int, horizon: int) -> LinearGaussian:
    states = subspace.canonical_states(data, size, horizon)
    weights, steps = subspace.regress(*subspace.transitions(states, data))
    emission, errors = subspace.regress(states[data.within], filled(data)[data.within])
    cov = subspace.second_moment(steps, 1e-4)
    dynamics = np.zeros(size), np.eye(size), weights[:, :size], weights[:, size:-1], weights[:, -1]
    noise = np.mean(errors**2, axis=0) + 2 * LEAST_NOISE
    return LinearGaussian._make(
        (Dynamics._make((*dynamics, cov)), emission[:, :-1], emission[:, -1], noise)
    )


def _units(model: LinearGaussian, steps: int, sequences: float) -> tuple[np.ndarray, ...]:
    """Roughly the parameters' standard errors. In these units a gradient step is an EM step."""

    def root(cov: Array) -> np.ndarray:
        # The margin lets a variance that has collapsed grow again.
        margin = (1e-3 * np.trace(cov) / len(cov) + LEAST_NOISE) * np.eye(len(cov))
        return np.linalg.cholesky(cov + margin)

    return (
        root(model.dynamics.initial_cov) / np.sqrt(sequences),
        root(model.dynamics.cov) / np.sqrt(steps),
        np.sqrt((model.noise + 1e-4) / steps),
    )


def _moved(model: LinearGaussian, move: LinearGaussian, units: tuple) -> LinearGaussian:
    """Variances move by their square roots, so that an optimum of zero is a finite way off."""
    (first, step, output), old, new = units, model.dynamics, move.dynamics

    def widened(cov: Array, change: Array) -> Array:
        floor = LEAST_NOISE / 100 * jnp.eye(len(cov))
        root = jnp.linalg.cholesky(cov - 0.99 * floor) + change
        return root @ root.T + floor

    dynamics = Dynamics(
        old.initial_mean + first @ new.initial_mean,
        widened(old.initial_cov, first @ new.initial_cov),
        old.matrix + step @ new.matrix,
        old.control + step @ new.control,
        old.offset + step @ new.offset,
        widened(old.cov, step @ new.cov),
    )
    sd = jnp.sqrt(model.noise - 0.99 * LEAST_NOISE) + output * move.noise
    loading = model.loading + output[:, None] * move.loading
    return LinearGaussian(dynamics, loading, model.bias + output * move.bias, sd**2 + LEAST_NOISE)


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def _loss(
    move: LinearGaussian,
    model: LinearGaussian,
    units: tuple,
    observed: Observed,
    inputs: Float[Array, "T N U"],
) -> tuple[Float[Array, ""], LinearGaussian]:
    model = _moved(model, move, units)
    return -jnp.sum(model.condition(observed, inputs)[1]), model
