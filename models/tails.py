"""Tails for a forecast that is a mixture over sampled trajectories.

A finite mixture of narrow components has none beyond its farthest trajectory, so its NLPP would
measure the number of samples more than the model.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

#: The least share of a forecast's variance that lies within its components.
_LEAST_WITHIN = 0.25
#: The nats that a forecast of one output may lose to still wider components.
_TOLERANCE = 0.005


@jax.jit
def with_tails(
    mean: Float[Array, "S ... P"], variance: Float[Array, "#S ... P"]
) -> tuple[Array, Array]:
    """Wider components nearer the centre, with the mixture's mean and variance kept (West 1993)."""
    centre, between = mean.mean(axis=0, keepdims=True), mean.var(axis=0, keepdims=True)
    within = variance.mean(axis=0, keepdims=True)
    share: Array | float = _LEAST_WITHIN
    # Several outputs would lose their correlation, which only the components' means express.
    if mean.shape[-1] == 1:
        scores = (mean - centre) * jax.lax.rsqrt(between + 1e-12 * within)
        skew, kurtosis = ((scores**power).mean(axis=0, keepdims=True) for power in (3, 4))
        # The means' divergence from a Gaussian, of which a share s loses about (1.5 s)².
        divergence = skew**2 / 12 + (kurtosis - 3) ** 2 / 48
        share = jnp.clip(jnp.sqrt(_TOLERANCE / divergence) / 1.5, _LEAST_WITHIN, 1)
    moved = jnp.clip(share * (between + within) - within, 0, between)
    kept = jnp.where(moved > 0, 1 - moved / between, 1)
    return centre + jnp.sqrt(kept) * (mean - centre), variance + moved
