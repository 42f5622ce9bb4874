"""One training step: closed-form q(X), a natural-gradient step on q(u), and Adam on the rest."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, PRNGKeyArray

from latentbench.models.gpssm import feedback
from latentbench.models.gpssm.families import (
    FAMILIES,
    Batch,
    Gaussian,
    Model,
    Noises,
    Posterior,
    antithetic_draws,
    bound,
)
from latentbench.models.gpssm.feedback import Curvature, Visited
from latentbench.models.gpssm.kernel_guess import lengthscale_scores
from latentbench.models.gpssm.process import Affine, Prior, SparseGP, inverse_cholesky
from latentbench.models.identification import LEAST_NOISE
from latentbench.models.training import Adam, Clock

#: The natural step is damped by this share of the curvature with the states held.
_DAMPING = 0.01
#: And by this precision on the change of f at each visited point, where no data restrain it.
_PROXIMITY = 10.0
#: The steps over which the loss is averaged.
MEMORY = 10
#: A loss within this many nats a time step of the usual is never an outlier.
_SLACK = 0.5


class Metric(NamedTuple):
    """A running mean of the curvature, and what follows from it."""

    curvature: Curvature
    #: The factor of q(w)'s covariance.
    root: Float[Array, "D M M"]
    #: The Cholesky factor of the natural step's matrix, over the weights that are learned.
    chol: Float[Array, "learned learned"]


class Trend(NamedTuple):
    """Running means of the loss and of its deviation. The level is infinite before any step."""

    level: Float[Array, ""]
    deviation: Float[Array, ""]

    @classmethod
    def unknown(cls) -> Trend:
        return cls._make(map(np.array, (np.inf, 0.0)))

    @classmethod
    def lenient(cls) -> Trend:
        """One under which only a loss that overflows is an outlier."""
        return cls._make(map(np.array, (0.0, 1e100)))

    @classmethod
    def of(cls, losses: Float[np.ndarray, " n"]) -> Trend:
        """That of some batches' losses, without those of escaped trajectories."""
        above = losses - np.median(losses)
        usual = losses[above <= _SLACK + 20 * np.median(np.abs(above))]
        return cls._make(map(np.array, (usual.mean(), np.abs(usual - usual.mean()).mean())))

    def ceiling(self) -> Float[Array, ""]:
        """The highest loss that is no outlier."""
        return self.level + _SLACK + 5 * self.deviation

    def after(self, loss: Float[Array, ""]) -> Trend:
        level, rate = jnp.where(jnp.isinf(self.level), loss, self.level), 1 / MEMORY
        deviation = self.deviation + rate * (jnp.abs(loss - level) - self.deviation)
        return Trend(level + rate * (loss - level), deviation)


class State(NamedTuple):
    #: It moves the kernels, the inducing points and the noises.
    adam: Adam
    gp: SparseGP
    initial: Gaussian
    metric: Metric
    visited: Visited
    trend: Trend


class Data(NamedTuple):
    windows: Batch
    #: The schedule of the natural step's length.
    rates: Float[np.ndarray, " knots"]
    #: The steps between renewals of the curvature.
    renewal: Int[np.ndarray, ""]


def assemble(kernel: str, parameters: dict[str, Any]) -> tuple[Prior, Noises]:
    """The model's parts, from Adam's groups.

    A kernel's variance is Q plus a free part. Were it to vanish, so would all uncertainty about
    that component of f, and all gradient towards a bend in it.
    """
    (log_excess, log_lengthscale), log_process = parameters["kernels"], parameters["process"]
    prior = Prior(
        kernel, jnp.logaddexp(log_excess, log_process), log_lengthscale, parameters["inducing"]
    )
    matrix, offset = parameters["emission"]
    return prior, Noises(log_process, matrix, offset, parameters["observation"])


class Step(eqx.Module):
    """A step for `training.iterate`. Its loss is in nats for each time step."""

    family: str
    trajectories: int
    #: The windows in one batch.
    count: int
    learns_first: bool

    def __call__(
        self, state: State, data: Data, clock: Clock, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        family, total = FAMILIES[self.family], data.windows.moves.shape[1]
        weight, size = total / self.count, data.windows.moves.sum() + total
        rows: Array | slice = slice(None)
        if self.count < total:
            # The windows are in random order, so that a run of them is a random batch.
            key, rows_key = jax.random.split(key)
            rows = (jax.random.randint(rows_key, (), 0, total) + jnp.arange(self.count)) % total
        batch = jax.tree.map(lambda a: a[:, rows], data.windows)
        visited = Visited(state.visited.states[:, :, rows], state.visited.variance[:, rows])
        fresh = jnp.maximum(data.rates.max(), 1 / (clock.index + 1))

        def renewed(model: Model, loop: feedback.ClosedLoop) -> Metric:
            now = feedback.curvature(model, batch, visited.states[:, 0], loop)
            curvature = jax.tree.map(
                lambda old, new: old + fresh * (weight * new - old), state.metric.curvature, now
            )
            return _metric(curvature, model, len(state.metric.chol), coupled=family.coupled)

        def loss(parameters: dict[str, Any], change: Float[Array, "D F"]) -> tuple[Array, tuple]:
            prior, noises = assemble(state.gp.prior.kernel, parameters)
            gp = _changed(state.gp.under(prior), change)
            held = stop_gradient(Model(gp, noises, state.initial))
            q, loop = feedback.posterior(family, held, batch, visited)
            due = (clock.index < data.renewal) | (clock.index % data.renewal == 0)
            metric = jax.lax.cond(due, renewed, lambda *_: state.metric, held, loop)
            model = Model(dataclasses.replace(gp, root=metric.root), noises, state.initial)
            draws = antithetic_draws(model, batch, self.trajectories, key)
            terms, path = bound(family, model, q, batch, draws)
            return _penalty(gp) - terms.elbo(weight), (model.gp, q, path, metric)

        (value, (gp, q, path, metric)), (gradient, slope) = jax.value_and_grad(
            loss, argnums=(0, 1), has_aux=True
        )(state.adam.parameters, jnp.zeros(state.metric.curvature.held.shape[:2]))
        adam, change = state.adam.descend(gradient, clock), _natural_step(metric, slope)
        # The curvature is local: trust it for no more than a nat for each time step.
        reach = jnp.sqrt(size / jnp.abs(jnp.sum(change * slope)))
        states, variance = (
            a.reshape(len(a), self.trajectories, self.count, -1)[:, : visited.states.shape[1]]
            for a in (path.states, path.variance)
        )
        moved = (
            adam._replace(parameters=_within_limits(adam.parameters)),
            _changed(gp, -jnp.minimum(clock.along(data.rates), reach) * change),
            _first_state(state.initial, q, fresh) if self.learns_first else state.initial,
            metric,
            Visited(states, variance.mean(axis=1)),
        )
        # Now and then a draw of u defeats the feedback and a trajectory escapes. Nothing is
        # learned from such a step, but a run of them raises the ceiling.
        usual = value / size < state.trend.ceiling()
        *kept, visited = jax.tree.map(
            lambda new, old: jnp.where(usual, new, old), moved, (*state[:4], visited)
        )
        visited = Visited(
            state.visited.states.at[:, :, rows].set(visited.states),
            state.visited.variance.at[:, rows].set(visited.variance),
        )
        value = jnp.where(usual, value / size, state.trend.ceiling())
        return State._make((*kept, visited, state.trend.after(value))), value


def _penalty(gp: SparseGP) -> Float[Array, ""]:
    """Minus the log of weak priors on the lengthscales and on the mean function's weights."""
    scores = lengthscale_scores(gp.prior.log_lengthscale)
    return (jnp.sum(scores**2) + jnp.sum(gp.mean_function.weights**2)) / 2


def _within_limits(parameters: dict[str, Any]) -> dict[str, Any]:
    """States start with variance 1. The ceiling on Q keeps an unobserved one from drifting far."""
    (log_excess, log_lengthscale), least = parameters["kernels"], jnp.log(LEAST_NOISE)
    return parameters | {
        "kernels": (log_excess.clip(-16, 7), log_lengthscale.clip(-3, 7)),
        "process": parameters["process"].clip(least, 1),
        "observation": parameters["observation"].clip(least),
    }


def _changed(gp: SparseGP, change: Float[Array, "D F"]) -> SparseGP:
    of_mean, of_weights = jnp.split(change, [gp.mean.shape[1]], axis=1)
    mean_function = Affine(gp.mean_function.weights + of_weights)
    return dataclasses.replace(gp, mean=gp.mean + of_mean, mean_function=mean_function)


def _metric(curvature: Curvature, model: Model, learned: int, *, coupled: bool) -> Metric:
    (size, inducing), width = model.gp.mean.shape, curvature.held.shape[-1]
    # Here the families part: states that cannot respond to u make it look more certain.
    blocks = jnp.einsum("jfjg->jfg", curvature.closed) if coupled else curvature.held
    root = inverse_cholesky(jnp.eye(inducing)[None] + blocks[:, :inducing, :inducing]).mT
    # The mean of q(u) moves by the closed loop in every family, since q(X) is refitted at once.
    damping = _DAMPING + jnp.minimum(_PROXIMITY * jnp.exp(model.noises.log_process), 1)
    own = jnp.eye(width)[None] + damping[:, None, None] * curvature.held
    matrix = curvature.closed + jnp.eye(size)[:, None, :, None] * own[:, :, None, :]
    matrix = matrix[:, : learned // size, :, : learned // size].reshape(learned, learned)
    return Metric(curvature, root, jnp.linalg.cholesky(matrix, symmetrize_input=False))


def _natural_step(metric: Metric, slope: Float[Array, "D F"]) -> Float[Array, "D F"]:
    size, width = slope.shape
    free = len(metric.chol) // size
    change = jax.scipy.linalg.cho_solve((metric.chol, True), slope[:, :free].ravel())
    return jnp.pad(change.reshape(size, free), ((0, 0), (0, width - free)))


def _first_state(old: Gaussian, q: Posterior, rate: Array) -> Gaussian:
    """A step towards the p(x_1) that maximises the bound."""
    mean = old.mean + rate * (q.b[0].mean(axis=0) - old.mean)
    gaps = q.b[0] - mean[None]
    cov = gaps.T @ gaps / len(gaps) + jnp.mean(q.chol_s[0] @ q.chol_s[0].mT, axis=0)
    return Gaussian(mean, old.cov + rate * (cov + LEAST_NOISE * jnp.eye(len(mean)) - old.cov))
