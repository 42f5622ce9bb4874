"""One training step: closed-form q(X), a natural-gradient step on q(u), and Adam's gradient."""

import dataclasses
import os
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PRNGKeyArray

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
from latentbench.models.gpssm.process import Affine, Prior, SparseGP, inverse_cholesky
from latentbench.models.identification import LEAST_NOISE
from latentbench.models.training import Adam, Clock

#: The share of the held-state curvature that damps the step on q(u).
_DAMPING = 0.01


class State(NamedTuple):
    #: It moves the kernels, the inducing points and the noises.
    adam: Adam
    gp: SparseGP
    initial: Gaussian
    visited: Visited
    curvature: Curvature


class Data(NamedTuple):
    windows: Batch
    #: The schedule of the natural-gradient step's length.
    rates: Float[Array, " knots"]
    knobs: Any


def assemble(kernel: str, parameters: dict[str, Any]) -> tuple[Prior, Noises]:
    """The model's parts from Adam's groups."""
    prior = Prior(kernel, *parameters["kernels"], parameters["inducing"])
    return prior, Noises(parameters["process"], *parameters["emission"], parameters["observation"])


def _within_limits(parameters: dict[str, Any]) -> dict[str, Any]:
    least = jnp.log(LEAST_NOISE)
    log_variance, log_lengthscale = parameters["kernels"]
    return parameters | {
        "kernels": (jnp.clip(log_variance, least - 5, 7), jnp.clip(log_lengthscale, -3, 7)),
        "process": jnp.maximum(parameters["process"], least),
        "observation": jnp.maximum(parameters["observation"], least),
    }


class Step(eqx.Module):
    """A step for `training.iterate`. Its loss is minus the bound, for each time step."""

    family: str
    trajectories: int
    #: The windows in one batch.
    count: int
    learns_mean: bool
    learns_first: bool

    def __call__(
        self, state: State, data: Data, clock: Clock, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        family, total = FAMILIES[self.family], data.windows.moves.shape[1]
        weight, size = total / self.count, data.windows.moves.sum() + total
        # The windows are in random order, so that a run of them is a random batch.
        rows = (clock.index * self.count + jnp.arange(self.count)) % total
        batch = jax.tree.map(lambda a: a[:, rows], data.windows)
        visited = Visited(state.visited.states[:, :, rows], state.visited.variance[:, rows])
        fresh = jnp.maximum(data.rates.max(), 1 / (clock.index + 1))

        def loss(parameters: dict[str, Any], change: Float[Array, "D F"]) -> tuple[Array, tuple]:
            prior, noises = assemble(state.gp.prior.kernel, parameters)
            model = Model(_changed(state.gp.under(prior), change), noises, state.initial)
            held = stop_gradient(model)
            q, loop = feedback.posterior(family, held, batch, visited)
            now = feedback.curvature(held, batch, visited.states[:, 0], loop)
            curvature = jax.tree.map(
                lambda old, new: old + fresh * (weight * new - old), state.curvature, now
            )
            root = _root(curvature, family.coupled, len(prior.inducing))
            model = model._replace(gp=dataclasses.replace(model.gp, root=root))
            draws = antithetic_draws(model, batch, self.trajectories, key)
            terms, path = bound(family, model, q, batch, draws)
            return -terms.elbo(weight) + jnp.sum(
                ((prior.log_lengthscale - jnp.log(prior.inducing.shape[1]) / 2) / data.knobs["lsd"])
                ** 2
            ) / 2, (model.gp, q, path, curvature)

        (value, (gp, q, path, curvature)), (gradient, slope) = jax.value_and_grad(
            loss, argnums=(0, 1), has_aux=True
        )(state.adam.parameters, jnp.zeros(state.curvature.held.shape[:2]))
        adam = state.adam.descend(gradient, clock)
        change = _natural_step(
            curvature, slope, gp.mean.shape[1], self.learns_mean, data.knobs["damp"]
        )
        # The curvature is local: trust it for no more than a nat for each time step.
        rate = jnp.minimum(
            clock.along(data.rates),
            jnp.sqrt(data.knobs["trust"] * size / jnp.abs(jnp.sum(change * slope))),
        )
        states, variance = (
            a.reshape(len(a), self.trajectories, self.count, -1)[:, : visited.states.shape[1]]
            for a in (path.states, path.variance)
        )
        state = State(
            adam._replace(parameters=_within_limits(adam.parameters)),
            _changed(gp, -rate * change),
            _first_state(state.initial, q, fresh) if self.learns_first else state.initial,
            Visited(
                state.visited.states.at[:, :, rows].set(states),
                state.visited.variance.at[:, rows].set(variance.mean(axis=1)),
            ),
            curvature,
        )
        return state, value / size


def _changed(gp: SparseGP, change: Float[Array, "D F"]) -> SparseGP:
    of_mean, of_weights = jnp.split(change, [gp.mean.shape[1]], axis=1)
    mean_function = Affine(gp.mean_function.weights + of_weights)
    return dataclasses.replace(gp, mean=gp.mean + of_mean, mean_function=mean_function)


def _root(curvature: Curvature, coupled: bool, inducing: int) -> Float[Array, "D M M"]:
    """The factor of q(w)'s best covariance: the inverse of the prior's precision plus the data's.

    This is where the families part. States that cannot respond to u make it look more certain.
    """
    blocks = jnp.einsum("jfjg->jfg", curvature.closed) if coupled else curvature.held
    return inverse_cholesky(jnp.eye(inducing)[None] + blocks[:, :inducing, :inducing]).mT


def _natural_step(
    curvature: Curvature, slope: Float[Array, "D F"], inducing: int, learns_mean: bool, damp
) -> Float[Array, "D F"]:
    """The Gauss-Newton step. States are refitted at once, so all families move by the closed loop."""
    size, width = slope.shape
    free = width if learns_mean else inducing
    # A trace of precision on the mean function's weights keeps unused inputs from making it singular.
    prior = jnp.diag(jnp.where(jnp.arange(width) < inducing, 1, 1e-2))
    own = prior[None] + damp * curvature.held
    hessian = curvature.closed + jnp.eye(size)[:, None, :, None] * own[:, :, None, :]
    hessian = hessian[:, :free, :, :free].reshape(size * free, size * free)
    change = jax.scipy.linalg.solve(hessian, slope[:, :free].ravel(), assume_a="pos")
    return jnp.pad(change.reshape(size, free), ((0, 0), (0, width - free)))


def _first_state(old: Gaussian, q: Posterior, rate: Array) -> Gaussian:
    """A step towards the p(x_1) that maximises the bound."""
    mean = old.mean + rate * (q.b[0].mean(axis=0) - old.mean)
    gaps = q.b[0] - mean[None]
    cov = gaps.T @ gaps / len(gaps) + jnp.mean(q.chol_s[0] @ q.chol_s[0].mT, axis=0)
    return Gaussian(mean, old.cov + rate * (cov + LEAST_NOISE * jnp.eye(len(mean)) - old.cov))
