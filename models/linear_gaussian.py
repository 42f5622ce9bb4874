"""Linear-Gaussian dynamics, and exact inference where the emission is linear too."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from latentbench.contract import Forecast, Latents, Sequences
from latentbench.models import chain
from latentbench.models.chain import Chain, Marginals
from latentbench.models.emission import Observed, emission_potentials
from latentbench.models.scaling import Scaling


class Dynamics(NamedTuple):
    """z_1 ~ N(initial_mean, initial_cov) and z' ~ N(matrix z + control u + offset, cov)."""

    initial_mean: Float[Array, " K"]
    initial_cov: Float[Array, "K K"]
    matrix: Float[Array, "K K"]
    control: Float[Array, "K U"]
    offset: Float[Array, " K"]
    cov: Float[Array, "K K"]

    def over(self, inputs: Float[Array, "T N U"]) -> Chain:
        """The prior over T steps. The last input drives nothing."""
        return self._chain(self.initial_mean[None], self.initial_cov[None], inputs[:-1])

    def ahead(
        self, smoothed: Marginals, lengths: Int[Array, " N"], inputs: Float[Array, "H N U"]
    ) -> Chain:
        """The chain over each sequence's last step and the H steps after it."""
        rows = jnp.arange(len(lengths))
        cov = smoothed.cov[lengths - 1, rows % smoothed.cov.shape[1]]
        return self._chain(smoothed.mean[lengths - 1, rows], cov, inputs)

    def _chain(self, mean: Array, cov: Array, inputs: Float[Array, "t N U"]) -> Chain:
        def after(first: Array, rest: Array) -> Array:
            shape = (max(len(first), rest.shape[1]), *first.shape[1:])
            first = jnp.broadcast_to(first, (1, *shape))
            return jnp.concatenate([first, jnp.broadcast_to(rest, (len(inputs), *shape))])

        offset = self.offset[None, None]
        if inputs.shape[-1]:
            offset = offset + inputs @ self.control.T
        return Chain(
            after(jnp.zeros_like(self.matrix)[None], self.matrix[None, None]),
            after(mean, offset),
            after(cov, self.cov[None, None]),
        )


class LinearGaussian(NamedTuple):
    """Linear dynamics seen through y ~ N(loading z + bias, diag(noise)). NaN means missing."""

    dynamics: Dynamics
    loading: Float[Array, "P K"]
    bias: Float[Array, " P"]
    noise: Float[Array, " P"]

    def condition(
        self, observed: Observed, inputs: Float[Array, "T N U"]
    ) -> tuple[Chain, Float[Array, " N"]]:
        """The posterior over the states, and each sequence's log likelihood."""
        potentials, constant = emission_potentials(self.loading, self.bias, self.noise, observed)
        posterior = chain.condition(self.dynamics.over(inputs), potentials)
        return posterior.chain, posterior.log_normaliser + constant

    def smooth(
        self, observations: Float[Array, "T N P"], inputs: Float[Array, "T N U"]
    ) -> Marginals:
        return chain.marginals(self.condition(Observed.of(observations), inputs)[0])

    def forecast(
        self,
        observations: Float[Array, "T N P"],
        inputs: Float[Array, "T N U"],
        lengths: Int[Array, " N"],
        future_inputs: Float[Array, "H N U"],
    ) -> tuple[Float[Array, "H N P"], Float[Array, "H N P"]]:
        ahead = self.dynamics.ahead(self.smooth(observations, inputs), lengths, future_inputs)
        mean, cov = (a[1:] for a in chain.marginals(ahead))
        variance = jnp.einsum("pi,hnij,pj->hnp", self.loading, cov, self.loading)
        return mean @ self.loading.T + self.bias[None, None], variance + self.noise[None, None]


def time_first(a: Float[ArrayLike, "N T ..."]) -> Float[np.ndarray, "T N ..."]:
    """Swap the contract's order of axes for the chains', or back."""
    return np.swapaxes(np.asarray(a), 0, 1)


def as_latents(smoothed: Marginals) -> Latents:
    mean, cov = map(time_first, smoothed)
    return Latents(mean, np.broadcast_to(cov, (*mean.shape, mean.shape[-1])))


@dataclass(frozen=True, eq=False)
class FittedLinearGaussian:
    """A linear-Gaussian model of the scaled data, behind the contract."""

    model: LinearGaussian
    scaling: Scaling

    @jax.enable_x64(True)
    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        return as_latents(jax.jit(LinearGaussian.smooth)(self.model, *self._arrays(data)))

    @jax.enable_x64(True)
    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        future = time_first(self.scaling.inputs(inputs))
        moments = jax.jit(LinearGaussian.forecast)(
            self.model, *self._arrays(past), past.lengths, future
        )
        return self.scaling.forecast(*(time_first(a)[None] for a in moments))

    def _arrays(self, data: Sequences) -> tuple[np.ndarray, np.ndarray]:
        scaled = self.scaling.apply(data)
        return time_first(scaled.observations), time_first(scaled.inputs)
