"""Each channel's mean and variance over the observed training values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float

    from latentbench.contract import Sequences


@dataclass(frozen=True, eq=False)
class Channels:
    """A channel that is constant, or never observed, gets unit variance."""

    mean: Float[np.ndarray, " P"]
    variance: Float[np.ndarray, " P"]

    @classmethod
    def of(cls, data: Sequences) -> Channels:
        values = np.ma.masked_invalid(data.flat[data.within])
        varies = np.ma.filled(values.max(0) > values.min(0), False)
        return cls(values.mean(0).filled(0.0), np.where(varies, values.var(0).filled(1.0), 1.0))

    def centred(
        self, values: Float[np.ndarray, "*steps P"]
    ) -> tuple[Float[np.ndarray, "*steps P"], Float[np.ndarray, "*steps P"]]:
        """The values less their means, zero where missing; and 1 where observed, else 0."""
        seen = ~np.isnan(values)
        return np.where(seen, values - self.mean, 0.0), seen.astype(float)
