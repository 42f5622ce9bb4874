"""What a model is given and what it returns.

Axes: N sequences, T steps, P outputs, U inputs, K latents, H forecast steps, S mixture components.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray


@dataclass(frozen=True, init=False, eq=False)
class Sequences:
    """A padded batch of sequences.

    NaN marks a missing observation. Whatever lies past a sequence's length is padding, and is
    replaced here by missing observations and zero inputs. Input t drives the step from t to t+1.
    """

    observations: Float[np.ndarray, "N T *obs"]
    lengths: Int[np.ndarray, " N"]
    inputs: Float[np.ndarray, "N T U"]

    def __init__(
        self,
        observations: Float[ArrayLike, "N T *obs"],
        lengths: Int[ArrayLike, " N"] | None = None,
        inputs: Float[ArrayLike, "N T U"] | None = None,
    ) -> None:
        values = np.asarray(observations, dtype=float)
        if values.ndim < 3:
            raise ValueError(
                f"observations must be [sequences, steps, outputs], not {values.shape}"
            )
        count, steps = values.shape[:2]
        ends = np.full(count, steps) if lengths is None else np.asarray(lengths, dtype=int)
        if ends.shape != (count,) or (ends < 1).any() or (ends > steps).any():
            raise ValueError(f"lengths must be {count} numbers from 1 to {steps}, not {ends}")
        drive = np.zeros((count, steps, 0)) if inputs is None else np.asarray(inputs, dtype=float)
        if drive.ndim != 3 or drive.shape[:2] != (count, steps):
            raise ValueError(f"inputs must be [{count}, {steps}, inputs], not {drive.shape}")
        padding = np.arange(steps) >= ends[:, None]
        if padding.any():
            values, drive = values.copy(), drive.copy()
            values[padding], drive[padding] = np.nan, 0.0
        if np.isinf(values).any():
            raise ValueError("observations hold an infinite value; mark missing values with NaN")
        if not np.isfinite(drive).all():
            raise ValueError("inputs hold a missing or infinite value; every step needs its input")
        object.__setattr__(self, "observations", values)
        object.__setattr__(self, "lengths", ends)
        object.__setattr__(self, "inputs", drive)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | Int[np.ndarray, " n"]) -> Sequences:
        return Sequences(self.observations[rows], self.lengths[rows], self.inputs[rows])

    @property
    def steps(self) -> int:
        """T, padding included."""
        return self.observations.shape[1]

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return self.observations.shape[2:]

    @property
    def flat(self) -> Float[np.ndarray, "N T P"]:
        """The observations, each as a vector."""
        return self.observations.reshape(len(self), self.steps, -1)

    @property
    def within(self) -> Bool[np.ndarray, "N T"]:
        """True at the steps that are not padding."""
        return np.arange(self.steps) < self.lengths[:, None]

    def trimmed(self) -> Sequences:
        """The same sequences, padded only as far as the longest."""
        end = self.lengths.max()
        return Sequences(self.observations[:, :end], self.lengths, self.inputs[:, :end])


@dataclass(frozen=True, eq=False)
class Latents:
    """Smoothed marginals of the latent states."""

    mean: Float[np.ndarray, "N T K"]
    cov: Float[np.ndarray, "N T K K"]


@dataclass(frozen=True, eq=False)
class Forecast:
    """An equal mixture of S Gaussians over future observations, noise included."""

    mean: Float[np.ndarray, "S N H *obs"]
    variance: Float[np.ndarray, "S N H *obs"]


@dataclass(frozen=True, eq=False)
class Emission:
    """y ~ N(matrix x + offset, diag(variance)), in the data's units."""

    matrix: Float[np.ndarray, "P K"]
    offset: Float[np.ndarray, " P"]
    variance: Float[np.ndarray, " P"]


@dataclass(frozen=True, eq=False)
class LinearSystem:
    """A true system with x' ~ N(matrix x, process_cov)."""

    initial_mean: Float[np.ndarray, " K"]
    initial_cov: Float[np.ndarray, "K K"]
    matrix: Float[np.ndarray, "K K"]
    process_cov: Float[np.ndarray, "K K"]
    emission: Emission


@dataclass(frozen=True, eq=False)
class NonlinearSystem:
    """A true system with x' ~ N(transition(x, u), process_cov) and y ~ N(emit(x), diag(noise)).

    Both functions are NumPy and take any leading axes. Either covariance may be zero.
    """

    initial_mean: Float[np.ndarray, " K"]
    initial_cov: Float[np.ndarray, "K K"]
    transition: Callable[[np.ndarray, np.ndarray], np.ndarray]
    process_cov: Float[np.ndarray, "K K"]
    emit: Callable[[np.ndarray], np.ndarray]
    noise: Float[np.ndarray, " P"]


class Progress(Protocol):
    """Told now and then how far a fit is, with its losses (lower is better) for training curves."""

    def __call__(
        self, step: int, steps: int, *, train: float | None = None, validation: float | None = None
    ) -> None: ...


def silent(
    step: int, steps: int, *, train: float | None = None, validation: float | None = None
) -> None:
    """The progress callback that does nothing."""


@dataclass(frozen=True, eq=False)
class Problem:
    """All that a model may learn from.

    `budget` is the share of its full training that the model should spend. A known `emission`
    fixes the coordinates of `transition`. Only the ceiling is given the true `system`.
    """

    train: Sequences
    validation: Sequences | None
    latent_dim: int
    budget: float = 1.0
    progress: Progress = silent
    emission: Emission | None = None
    system: LinearSystem | NonlinearSystem | None = None


class NotApplicable(Exception):
    """Raised by a model that has no meaning on a problem. The message is the reason."""


class Model(Protocol):
    """A frozen dataclass whose fields are its settings, each with a default.

    A class attribute `grid`, from setting to candidate values, declares what `tune` searches.
    """

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> Any:
        """Return an object with any of the methods of the three protocols below."""


@runtime_checkable
class Smooths(Protocol):
    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents: ...


@runtime_checkable
class Forecasts(Protocol):
    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        """Forecast from each sequence's own end. The first input equals the past's last."""


@runtime_checkable
class HasTransition(Protocol):
    def transition(
        self, states: Float[np.ndarray, "n K"], inputs: Float[np.ndarray, "n U"]
    ) -> tuple[Float[np.ndarray, "n K"], Float[np.ndarray, "n K"]]:
        """The mean and variance of f, without process noise."""


def numpy_rng(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator fixed by a JAX key, for models that are not written in JAX."""
    import jax

    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
