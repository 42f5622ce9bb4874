"""The ceiling: inference in the system that made the data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from latentbench.contract import LinearSystem, NotApplicable, Problem
from latentbench.models.linear_gaussian import Dynamics, FittedLinearGaussian, LinearGaussian
from latentbench.models.particles import ParticleInference, is_deterministic
from latentbench.models.scaling import Scaling
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray

#: Particles times training steps, which sets the cost of scoring, and the bounds on particles.
PARTICLE_STEPS, FEWEST_PARTICLES, MOST_PARTICLES = 10_000_000, 1_000, 5_000


@register_model("oracle", role="ceiling")
@dataclass(frozen=True)
class Oracle:
    """Inference in the true system: exact where that is linear, and else by particles."""

    #: None takes as many as the size of the data allows.
    particles: int | None = None

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> KalmanInference | ParticleInference:
        system, train = problem.system, problem.train
        if system is None:
            raise NotApplicable("the task declares no true system")
        if isinstance(system, LinearSystem):
            return KalmanInference(
                _as_model(system, train.inputs.shape[2]), Scaling.identity(train)
            )
        affordable = np.clip(
            PARTICLE_STEPS // train.lengths.sum(), FEWEST_PARTICLES, MOST_PARTICLES
        )
        particles = 1 if is_deterministic(system) else self.particles or int(affordable)
        return ParticleInference(system, particles)


@jax.enable_x64(True)
def _as_model(system: LinearSystem, inputs: int) -> LinearGaussian:
    size, seen = len(system.matrix), system.emission
    dynamics = Dynamics(
        initial_mean=jnp.array(system.initial_mean),
        initial_cov=jnp.array(system.initial_cov),
        matrix=jnp.array(system.matrix),
        control=jnp.zeros((size, inputs)),
        offset=jnp.zeros(size),
        cov=jnp.array(system.process_cov),
    )
    return LinearGaussian(dynamics, *map(jnp.array, (seen.matrix, seen.offset, seen.variance)))


class KalmanInference(FittedLinearGaussian):
    """Exact inference in the true coordinates, in which the transition is known too."""

    def transition(
        self, states: Float[np.ndarray, "n K"], inputs: Float[np.ndarray, "n U"]
    ) -> tuple[Float[np.ndarray, "n K"], Float[np.ndarray, "n K"]]:
        return states @ np.asarray(self.model.dynamics.matrix).T, np.zeros(states.shape)
