"""The likelihood y ~ N(loading z + bias, diag(noise)), as a function of the state z."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentbench.models.chain import Potentials


class Observed(NamedTuple):
    """Observations in the form that the likelihood needs: two matrix products then read them."""

    #: Zero where a value is missing.
    values: Float[Array, "T N P"]
    #: Zero where a value is missing, and otherwise one.
    seen: Float[Array, "T #N #P"]
    #: Each channel's count of values, their sum, and the sum of their squares.
    sums: Float[Array, "3 N P"]

    @classmethod
    def of(cls, observations: Float[Array, "T N P"]) -> Observed:
        """NaN means missing."""
        missing = jnp.isnan(observations)
        values, seen = jnp.where(missing, 0, observations), jnp.where(missing, 0.0, 1.0)
        return cls(values, seen, jnp.stack([a.sum(axis=0) for a in (seen, values, values**2)]))

    def complete(self) -> Observed:
        """For data with nothing missing, where all sequences can share their covariances."""
        return self._replace(seen=jnp.ones((len(self.seen), 1, 1)))

    def sum_seen(self, by_channel: Float[Array, "P ..."]) -> Float[Array, "T #N ..."]:
        """The sum over the channels that each step shows."""
        if self.seen.shape[-1] == 1:
            by_channel = by_channel.sum(axis=0, keepdims=True)
        return jnp.tensordot(self.seen, by_channel, 1)


def emission_potentials(
    loading: Float[Array, "P K"],
    bias: Float[Array, " P"],
    noise: Float[Array, " P"],
    observed: Observed,
) -> tuple[Potentials, Float[Array, " N"]]:
    """The likelihood as potentials on z, and the log of the factor that they leave out."""
    scaled = loading / noise[:, None]
    precision = observed.sum_seen(scaled[:, :, None] * loading[:, None, :])
    shift = observed.values @ scaled - observed.sum_seen(scaled * bias[:, None])
    count, total, squares = observed.sums
    errors = squares @ (1 / noise) - 2 * total @ (bias / noise) + count @ (bias**2 / noise)
    return Potentials(precision, shift), -(errors + count @ jnp.log(2 * jnp.pi * noise)) / 2
