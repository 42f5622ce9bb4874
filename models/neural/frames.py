"""From a user's sequences to the arrays that the networks see, and back."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from latentbench.contract import Sequences
from latentbench.models.linear_gaussian import time_first
from latentbench.models.scaling import Scaling, filled

# Added to the eigenvalues of unit-variance data, so that whitening does not blow up its noise.
_RIDGE = 0.1


class Frames(NamedTuple):
    """Sequences, time first. An axis of a mask has length 1 where the mask is the same along it."""

    values: Float[Array, "T N P"]
    observed: Bool[Array, "T #N #P"]
    #: The frames that the encoder may use.
    shown: Bool[Array, "T #N"]
    #: The steps that are not padding.
    within: Bool[Array, "T #N"]
    inputs: Float[Array, "T N U"]


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """Standardising and, if asked for, ZCA whitening."""

    scaling: Scaling
    whiten: Float[np.ndarray, "P P"] | None = None
    colour: Float[np.ndarray, "P P"] | None = None

    @classmethod
    def fit(cls, train: Sequences, whiten: bool) -> Preprocessing:
        plain = cls(Scaling.fit(train))
        if not whiten:
            return plain
        frames = plain.apply(train)
        rows = frames.values[frames.shown]
        variances, axes = np.linalg.eigh((rows.T @ rows).astype(float) / len(rows))
        maps = (axes * (variances + _RIDGE) ** power @ axes.T for power in (-0.5, 0.5))
        return cls(plain.scaling, *(matrix.astype(np.float32) for matrix in maps))

    def apply(self, data: Sequences) -> Frames:
        scaled = self.scaling.apply(data)
        observed = ~np.isnan(scaled.observations)
        shown = observed.any(-1)
        whole_frames = (observed == shown[..., None]).all()
        values = np.where(shown[..., None], scaled.flat if whole_frames else filled(scaled), 0)
        values = values.astype(np.float32)
        if self.whiten is not None:
            values = values @ self.whiten
        if self.whiten is not None or whole_frames:
            observed = shown[..., None]
        return jax.tree.map(
            time_first, Frames._make((values, observed, shown, data.within, scaled.inputs))
        )

    def unwhiten(self, values: Float[np.ndarray, "... P"]) -> Float[np.ndarray, "... P"]:
        return values if self.colour is None else np.tensordot(values, self.colour, 1)
