"""The filter, smoother and forecaster of a learned model. They are the same for every family."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float, PRNGKeyArray

from latentbench.contract import Forecast, Latents, Sequences
from latentbench.models.gpssm import feedback
from latentbench.models.gpssm.expansion import Tables, expand
from latentbench.models.gpssm.families import (
    FAMILIES,
    Batch,
    Gaussian,
    Model,
    antithetic_draws,
    bound,
    evidence,
)
from latentbench.models.gpssm.process import SparseGP
from latentbench.models.linear_gaussian import time_first
from latentbench.models.scaling import Scaling
from latentbench.models.tails import with_tails

#: The filter is compiled for this many steps of one sequence, and so serves data of any shape.
_BLOCK = 50


def as_batch(data: Sequences) -> Batch:
    return Batch._make(map(time_first, (data.flat, data.inputs[:, :-1], data.within[:, 1:])))


class Filtered(NamedTuple):
    """The state given the past and present, the next state given the same, and their link."""

    mean: Float[np.ndarray, "T D"]
    cov: Float[np.ndarray, "T D D"]
    next_mean: Float[np.ndarray, "T D"]
    next_cov: Float[np.ndarray, "T D D"]
    cross: Float[np.ndarray, "T D D"]


@dataclass(frozen=True, eq=False)
class FittedGPSSM:
    family: str
    #: Of the scaled data.
    model: Model
    scaling: Scaling
    #: The units of the states: 1, unless a known emission fixes them.
    state_scale: Float[np.ndarray, " D"]

    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        size = len(self.model.initial.mean)
        mean, cov = np.zeros((*data.within.shape, size)), np.zeros((*data.within.shape, size, size))
        for row, filtered in enumerate(self._filter(data)):
            mean[row, : data.lengths[row]], cov[row, : data.lengths[row]] = _smoothed(filtered)
        scale = self.state_scale
        return Latents(mean * scale, cov * np.outer(scale, scale))

    @jax.enable_x64(True)
    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        model = jax.device_put(self.model)
        f, noise = _futures(model.gp, inputs.shape[1], samples, key)
        moments = [
            _forecast(model, f, noise, Gaussian(filtered.mean[-1], filtered.cov[-1]), future)
            for filtered, future in zip(
                self._filter(past), self.scaling.inputs(inputs), strict=True
            )
        ]
        return self.scaling.forecast(*(np.stack(a, axis=1) for a in zip(*moments, strict=True)))

    @jax.enable_x64(True)
    def transition(
        self, states: Float[np.ndarray, "n D"], inputs: Float[np.ndarray, "n U"]
    ) -> tuple[Float[np.ndarray, "n D"], Float[np.ndarray, "n D"]]:
        """The mean and variance of f, in the coordinates that `smooth` returns."""
        scale = self.state_scale
        points = np.column_stack([np.asarray(states) / scale, self.scaling.inputs(inputs[None])[0]])
        mean, variance = jax.device_get(_transition(self.model, points))
        return mean * scale, variance * scale**2

    @jax.enable_x64(True)
    def bound(self, data: Sequences, *, key: PRNGKeyArray) -> float:
        """One trajectory's estimate of the family's bound on whole sequences, as scaled."""
        return float(_bound(self.family, self.model, as_batch(self.scaling.apply(data)), key))

    @jax.enable_x64(True)
    def _filter(self, data: Sequences) -> list[Filtered]:
        scaled, model = self.scaling.apply(data), jax.device_put(self.model)
        spare = ((0, -data.steps % _BLOCK), (0, 0))
        found = []
        for outputs, inputs, length in zip(scaled.flat, scaled.inputs, data.lengths, strict=True):
            outputs, inputs = np.pad(outputs, spare, constant_values=np.nan), np.pad(inputs, spare)
            state, blocks = model.initial, []
            for span in (np.s_[t : t + _BLOCK] for t in range(0, length, _BLOCK)):
                state, block = _filter_block(model, state, outputs[span], inputs[span])
                blocks.append(block)
            found.append(Filtered(*(np.concatenate(a)[:length] for a in zip(*blocks, strict=True))))
        return found


def _unit_points(size: int) -> Float[np.ndarray, "n D"]:
    """Points with exactly the mean and covariance of N(0, I), spread like its quantiles."""
    half, rng = max(8, size), np.random.default_rng(0)
    quantiles = scipy.special.ndtri(0.5 + (np.arange(half) + 0.5) / (2 * half))
    points = rng.permuted(np.tile(quantiles, (size, 1)), axis=1).T * rng.choice(
        [-1, 1], (half, size)
    )
    points = np.linalg.qr(points)[0] * np.sqrt(half)
    return np.concatenate([points, -points])


@jax.jit
def _filter_block(
    model: Model, state: Gaussian, outputs: Float[Array, "T P"], inputs: Float[Array, "T U"]
) -> tuple[Gaussian, Filtered]:
    """A Gaussian filter that matches moments through f on a fixed set of points."""
    f, size = Tables.of(model.gp.marginal()), len(state.mean)
    unit, process = _unit_points(size), jnp.exp(model.noises.log_process)
    seen, _ = evidence(model.noises, outputs[:, None])

    def step(prior: Gaussian, terms: tuple) -> tuple[Gaussian, Filtered]:
        (precision,), (shift,), drive = terms
        # The update in square-root form, which stays positive definite under any rounding.
        chol = jnp.linalg.cholesky(prior.cov)
        inner = jnp.linalg.cholesky(jnp.eye(size) + chol.T @ precision @ chol)
        root = jax.scipy.linalg.solve_triangular(inner, chol.T, lower=True)
        cov, gaps = root.T @ root, unit @ root
        mean = prior.mean + cov @ (shift - precision @ prior.mean)
        at, _ = expand(model.gp.prior.kernel, f, mean[None] + gaps, jnp.tile(drive, (len(unit), 1)))
        next_mean = at.mean.mean(axis=0)
        next_gaps = at.mean - next_mean[None]
        next_cov = next_gaps.T @ next_gaps / len(unit) + jnp.diag(at.variance.mean(0) + process)
        cross = gaps.T @ next_gaps / len(unit)
        return Gaussian(next_mean, next_cov), Filtered._make(
            (mean, cov, next_mean, next_cov, cross)
        )

    return jax.lax.scan(step, state, (*seen, inputs))


def _smoothed(filtered: Filtered) -> tuple[np.ndarray, np.ndarray]:
    """The backward pass of Rauch, Tung and Striebel."""
    mean, cov, next_mean, next_cov, cross = filtered
    gains = np.linalg.solve(next_cov, cross.mT).mT
    for t in reversed(range(len(mean) - 1)):
        mean[t] += gains[t] @ (mean[t + 1] - next_mean[t])
        cov[t] += gains[t] @ (cov[t + 1] - next_cov[t]) @ gains[t].T
    return mean, (cov + cov.mT) / 2


@functools.partial(jax.jit, static_argnums=(1, 2))
def _futures(
    gp: SparseGP, horizon: int, samples: int, key: PRNGKeyArray
) -> tuple[Tables, Float[Array, "H+1 S D"]]:
    """One draw of u and of the noise for each trajectory, shared by all sequences."""
    size, inducing = gp.mean.shape
    noise = jax.random.normal(key, (inducing + 1 + horizon, samples, size))
    return Tables.of(gp.given_draws(noise[:inducing].transpose(2, 0, 1))), noise[inducing:]


@jax.jit
def _forecast(
    model: Model,
    f: Tables,
    noise: Float[Array, "H+1 S D"],
    last: Gaussian,
    inputs: Float[Array, "H U"],
) -> tuple[Float[Array, "S H P"], Float[Array, "S H P"]]:
    """The noise of a step's own transition is integrated out."""
    noises, first = model.noises, last.mean[None] + noise[0] @ jnp.linalg.cholesky(last.cov).T

    def step(x: Array, terms: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        at, _ = expand(model.gp.prior.kernel, f, x, jnp.tile(terms[0], (len(x), 1)))
        variance = at.variance + jnp.exp(noises.log_process)[None]
        return at.mean + jnp.sqrt(variance) * terms[1], (at.mean, variance)

    mean, variance = (a.swapaxes(0, 1) for a in jax.lax.scan(step, first, (inputs, noise[1:]))[1])
    return with_tails(
        mean @ noises.matrix.T + noises.offset[None, None],
        variance @ noises.matrix.T**2 + jnp.exp(noises.log_observation)[None, None],
    )


@jax.jit
def _transition(model: Model, points: Float[Array, "n E"]) -> tuple[Array, Array]:
    return model.gp.marginal()(points)


@functools.partial(jax.jit, static_argnums=0)
def _bound(family: str, model: Model, batch: Batch, key: PRNGKeyArray) -> Float[Array, ""]:
    """q(X) is that of f linearised at the mean of p(x_1), which costs little beside the bound."""
    steps, count = batch.moves.shape
    states = jnp.tile(model.initial.mean, (steps + 1, 1, count, 1))
    visited = feedback.Visited(states, jnp.zeros_like(states[1:, 0]))
    q, _ = feedback.posterior(FAMILIES[family], model, batch, visited)
    return bound(FAMILIES[family], model, q, batch, antithetic_draws(model, batch, 1, key))[
        0
    ].elbo()
