"""Standardising the data, by statistics of the training set alone, and filling its gaps."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike, Float

from latentbench.contract import Forecast, Sequences


def filled(data: Sequences) -> Float[np.ndarray, "N T P"]:
    """The observations with gaps interpolated in time; zero for a channel never observed."""
    values, time = data.flat.copy(), np.arange(data.steps)
    for row, channel in np.argwhere(np.isnan(values).any(axis=1)):
        series = values[row, :, channel]
        seen = ~np.isnan(series)
        series[:] = np.interp(time, time[seen], series[seen]) if seen.any() else 0
    return values


def _moments(rows: Float[np.ndarray, "n P"], pooled: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation; a column that never varies gets a scale of 1."""
    seen = ~np.isnan(rows)
    count = np.maximum(seen.sum(0), 1)
    mean = rows.sum(0, where=seen) / count
    variance = np.square(rows - mean).sum(0, where=seen) / count
    scale = np.sqrt(np.full_like(variance, variance.mean()) if pooled else variance)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map from a user's data to flat observations and inputs of mean 0 and variance 1."""

    frame_shape: tuple[int, ...]
    mean: Float[np.ndarray, " P"]
    scale: Float[np.ndarray, " P"]
    input_mean: Float[np.ndarray, " U"]
    input_scale: Float[np.ndarray, " U"]

    @classmethod
    def fit(cls, train: Sequences) -> Scaling:
        """The pixels of an image share one scale, so that an empty corner stays quiet."""
        outputs = _moments(train.flat[train.within], pooled=len(train.frame_shape) > 1)
        return cls(train.frame_shape, *outputs, *_moments(train.inputs[train.within]))

    @classmethod
    def identity(cls, like: Sequences) -> Scaling:
        outputs, inputs = like.flat.shape[-1], like.inputs.shape[-1]
        return cls(
            like.frame_shape, np.zeros(outputs), np.ones(outputs), np.zeros(inputs), np.ones(inputs)
        )

    def apply(self, data: Sequences) -> Sequences:
        if data.frame_shape != self.frame_shape:
            raise ValueError(
                f"the model was fitted on observations of shape {self.frame_shape}, "
                f"but these have shape {data.frame_shape}"
            )
        return Sequences(
            (data.flat - self.mean) / self.scale, data.lengths, self.inputs(data.inputs)
        )

    def inputs(self, inputs: Float[ArrayLike, "N T U"]) -> Float[np.ndarray, "N T U"]:
        inputs = np.asarray(inputs, dtype=float)
        if inputs.shape[-1] != len(self.input_mean):
            raise ValueError(
                f"the model was fitted with {len(self.input_mean)} inputs, not {inputs.shape[-1]}"
            )
        return (inputs - self.input_mean) / self.input_scale

    def forecast(
        self, mean: Float[ArrayLike, "S N H P"], variance: Float[ArrayLike, "#S #N #H P"]
    ) -> Forecast:
        """A forecast of scaled observations, in the data's own units and shape."""
        centre = np.asarray(mean) * self.scale + self.mean
        spread = np.broadcast_to(np.asarray(variance) * self.scale**2, centre.shape)
        shape = centre.shape[:3] + self.frame_shape
        return Forecast(centre.reshape(shape), spread.reshape(shape))
