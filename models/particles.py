"""Particle inference in a known non-linear system, in NumPy.

The filter is the bootstrap filter with systematic resampling. The smoother draws trajectories
backwards, and at each step moves them off their filtering ancestors by Metropolis-Hastings (Bunch
and Godsill, 2013). That undoes the collapse of the ancestry at a cost linear in M, the number of
particles.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentbench.contract import Forecast, Latents, NonlinearSystem, Sequences, numpy_rng

if TYPE_CHECKING:
    from jaxtyping import Float, Int, PRNGKeyArray

    Cloud = Float[np.ndarray, "N M K"]

#: Sequences are filtered together until they hold about this many particles, which fit the cache.
PARTICLES_AT_ONCE = 10_000
BACKWARD_MOVES = 2


class Step(NamedTuple):
    """Equally weighted particles. Indices count through all N x M of them."""

    states: Cloud
    #: Each state's index in the step before.
    parents: Int[np.ndarray, " NM"]
    #: The transition's mean at each state.
    predicted: Cloud


@dataclass(frozen=True, eq=False)
class ParticleInference:
    system: NonlinearSystem
    particles: int

    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        rng, size = numpy_rng(key), len(self.system.initial_mean)
        mean = np.zeros((len(data), data.steps, size))
        cov = np.zeros((*mean.shape, size))
        for rows in self._batches(data):
            for t, states in self._backward(list(self._filter(data[rows].trimmed(), rng)), rng):
                mean[rows, t] = np.ones(self.particles) @ states / self.particles
                spread = states - mean[rows, t, None]
                cov[rows, t] = spread.mT @ spread / self.particles
        return Latents(mean, cov)

    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        rng = numpy_rng(key)
        samples = 1 if is_deterministic(self.system) else samples
        chosen = ((np.arange(samples) + rng.random()) * self.particles / samples).astype(int)
        states = np.empty((len(past), samples, len(self.system.initial_mean)))
        for rows in self._batches(past):
            for t, step in enumerate(self._filter(past[rows].trimmed(), rng)):
                ends_here = past.lengths[rows] == t + 1
                states[rows][ends_here] = step.states[ends_here][:, chosen]
        means, process_root = [], _root(self.system.process_cov)
        for drive in inputs.swapaxes(0, 1):
            states = _perturb(self._predict(states, drive), process_root, rng)
            means.append(self.system.emit(states))
        mean = np.stack(means, axis=2).swapaxes(0, 1)
        return Forecast(mean, np.broadcast_to(self.system.noise, mean.shape))

    def transition(
        self, states: Float[np.ndarray, "n K"], inputs: Float[np.ndarray, "n U"]
    ) -> tuple[Float[np.ndarray, "n K"], Float[np.ndarray, "n K"]]:
        mean = self.system.transition(states, inputs)
        return mean, np.zeros_like(mean)

    def _batches(self, data: Sequences) -> Iterator[slice]:
        size = max(PARTICLES_AT_ONCE // self.particles, 1)
        return (slice(start, start + size) for start in range(0, len(data), size))

    def _predict(self, states: Cloud, drive: Float[np.ndarray, "N U"]) -> Cloud:
        drives = np.broadcast_to(drive[:, None], (*states.shape[:2], drive.shape[1]))
        return self.system.transition(states, drives)

    def _filter(self, data: Sequences, rng: np.random.Generator) -> Iterator[Step]:
        system = self.system
        seen = ~np.isnan(data.flat)
        values, precision = np.where(seen, data.flat, 0.0), seen / system.noise
        predicted = np.tile(system.initial_mean, (len(data), self.particles, 1))
        process_root = _root(system.process_cov)
        for t in range(data.steps):
            states = _perturb(predicted, process_root if t else _root(system.initial_cov), rng)
            errors = system.emit(states) - values[:, t, None]
            parents = _resample(-0.5 * (errors**2 @ precision[:, t, :, None])[..., 0], rng)
            states = _pick(states, parents)
            predicted = self._predict(states, data.inputs[:, t])
            yield Step(states, parents, predicted)

    def _backward(self, steps: list[Step], rng: np.random.Generator) -> Iterator[tuple[int, Cloud]]:
        """Draws from each step's smoothed marginal, last step first."""
        count, size, dimensions = steps[0].states.shape
        # Singular process noise has no density, so each state then keeps its own ancestor.
        has_density = np.linalg.matrix_rank(self.system.process_cov) == dimensions
        whiten = np.linalg.pinv(_root(self.system.process_cov)).T

        def energy(states: Cloud, predicted: Cloud) -> Float[np.ndarray, " NM"]:
            white = (states - predicted).reshape(-1, dimensions) @ whiten
            return white**2 @ np.full(dimensions, 0.5)

        index, states = np.arange(count * size), steps[-1].states
        first_of_sequence = index // size * size
        for t in range(len(steps) - 1, 0, -1):
            yield t, states
            index, before = steps[t].parents[index], steps[t - 1]
            current = energy(states, _pick(before.predicted, index))
            for _ in range(BACKWARD_MOVES if has_density else 0):
                proposal = first_of_sequence + rng.integers(size, size=len(index))
                proposed = energy(states, _pick(before.predicted, proposal))
                accept = proposed - current < rng.standard_exponential(len(index))
                index = np.where(accept, proposal, index)
                current = np.where(accept, proposed, current)
            states = _pick(before.states, index)
        yield 0, states


def is_deterministic(system: NonlinearSystem) -> bool:
    """Whether the states follow from the inputs alone, so that one particle is exact."""
    return not (system.initial_cov.any() or system.process_cov.any())


def _root(cov: Float[np.ndarray, "K K"]) -> Float[np.ndarray, "K K"]:
    """R with R R' = cov, which may be singular."""
    variances, directions = np.linalg.eigh(cov)
    return directions * np.sqrt(np.maximum(variances, 0))


def _perturb(mean: Cloud, root: Float[np.ndarray, "K K"], rng: np.random.Generator) -> Cloud:
    return mean + rng.standard_normal(mean.shape) @ root.T


def _pick(cloud: Cloud, index: Int[np.ndarray, " NM"]) -> Cloud:
    return cloud.reshape(len(index), -1).take(index, axis=0).reshape(cloud.shape)


def _resample(
    log_weights: Float[np.ndarray, "N M"], rng: np.random.Generator
) -> Int[np.ndarray, " NM"]:
    """Systematic resampling, within each sequence."""
    count, size = log_weights.shape
    total = np.exp(log_weights - log_weights.max(axis=1, keepdims=True)).cumsum(axis=1)
    drawn = (total / total[:, -1:] * size + rng.random((count, 1))).astype(int)
    copies = np.diff(np.minimum(drawn, size), axis=1, prepend=0)
    return np.arange(count * size).repeat(copies.ravel())
