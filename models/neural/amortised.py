"""The settings, the search grid and the training that the five amortised models share."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentbench.contract import Problem, numpy_rng
from latentbench.models import training
from latentbench.models.chain import Chain
from latentbench.models.neural.batches import Batches
from latentbench.models.neural.fitted import FittedAmortised
from latentbench.models.neural.frames import Frames, Preprocessing
from latentbench.models.neural.images import ConvDecoder, ConvEncoder
from latentbench.models.neural.layers import MLP, Triangle
from latentbench.models.neural.parts import (
    Covariance,
    Decoder,
    Encoder,
    FactorEncoder,
)
from latentbench.models.neural.prior import Prior
from latentbench.models.neural.start import align, carried, regressed
from latentbench.models.training import Clock
from latentbench.models.windows import hold_out

#: ((encoder, decoder), prior, the batch, the batch as the encoder sees it, key) -> the bound.
type Bound = Callable[[Any, Chain, Frames, Frames, PRNGKeyArray], Float[Array, ""]]

_UNMASKED_SHARE = 0.05
_VALIDATION_BATCHES = 4


class Loss(eqx.Module):
    """Minus a bound, for each step of each sequence of a minibatch."""

    bound: Bound

    def __call__(
        self, parameters: dict[str, Any], data: Batches, clock: Clock, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        clean, seen = data.draw(clock.index, masking=clock.index >= _UNMASKED_SHARE * clock.steps)
        prior = parameters["prior"].dynamics().over(clean.inputs)
        bound = self.bound(parameters["networks"], prior, clean, seen, key)
        return -bound / np.prod(clean.values.shape[:2])


@eqx.filter_jit
def _mean_loss(loss: Loss, parameters: Any, data: Batches, key: PRNGKeyArray) -> Float[Array, ""]:
    """Over the first few batches, with masking on from the first."""

    def one(index: Array) -> Array:
        return loss(parameters, data, Clock(index, 0 * index), jax.random.fold_in(key, index))

    return jax.lax.map(one, jnp.arange(_VALIDATION_BATCHES)).mean()


def is_video(problem: Problem) -> bool:
    return len(problem.train.frame_shape) > 1


def _stabilise(parameters: dict[str, Any]) -> dict[str, Any]:
    return {**parameters, "prior": parameters["prior"].stabilised()}


@dataclass(frozen=True, kw_only=True)
class Amortised(abc.ABC):
    #: The value that a setting left at None takes: on vectors, and on video.
    by_data: ClassVar[dict[str, tuple[Any, Any]]] = {
        "steps": (3000, 5000),
        "base_rate": (1e-2, 3e-3),
        "whiten": (False, True),
        "input_noise": (0.0, 1.0),
        "weight_decay": (0.0, 0.5),
    }

    steps: int | None = None
    batch: int = 10
    #: Longer sequences are trained on windows of this many steps.
    window: int = 200
    base_rate: float | None = None
    prior_rate: float = 1e-2
    prior: Literal["general", "stationary"] = "general"
    #: The networks that read and draw single frames; `width` and `depth` size the "mlp".
    network: Literal["affine", "mlp", "conv"] = "mlp"
    width: int = 64
    depth: int = 2
    whiten: bool | None = None
    #: The standard deviation of the noise that is added to the encoder's input in training.
    input_noise: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "window", "base_rate", "prior_rate", "width", "depth"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")
        for name in ("input_noise", "weight_decay"):
            if not (getattr(self, name) or 0) >= 0:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)}")

    @abc.abstractmethod
    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedAmortised: ...

    def grid(self, problem: Problem) -> dict[str, tuple]:
        """The paper's two rates, and further choices that are open to all five models."""
        rates = {"base_rate": (1e-3, 1e-2), "prior_rate": (1e-3, 1e-2)}
        aids = {"whiten": (False, True), "input_noise": (0.0, 1.0), "weight_decay": (0.0, 0.5)}
        if is_video(problem):
            return rates | aids | {"prior": ("general", "stationary")}
        return rates | {"network": ("affine", "mlp")}

    def frame_network(
        self, problem: Problem, outputs: int, rng: np.random.Generator, gain: float
    ) -> MLP | ConvEncoder:
        shape = problem.train.frame_shape
        if self.network == "conv":
            return ConvEncoder(shape, outputs, rng, gain)
        return MLP([int(np.prod(shape)), *self._hidden, outputs], rng, gain)

    def factor_encoder(
        self, problem: Problem, covariance: Covariance, rng: np.random.Generator
    ) -> FactorEncoder:
        triangle = Triangle(problem.latent_dim, diagonal=covariance == "diagonal")
        shared = covariance == "shared"
        outputs = problem.latent_dim + (0 if shared else triangle.count)
        free = jax.device_put(np.zeros(triangle.count, np.float32)) if shared else None
        return FactorEncoder(self.frame_network(problem, outputs, rng, 0.3), triangle, free)

    def decoder(self, problem: Problem, rng: np.random.Generator) -> Decoder:
        shape = problem.train.frame_shape
        log_scale = jax.device_put(np.zeros(1 if is_video(problem) else shape[0], np.float32))
        if self.network == "conv":
            return Decoder(ConvDecoder(problem.latent_dim, shape, rng, 0.3), log_scale)
        sizes = [problem.latent_dim, *self._hidden, int(np.prod(shape))]
        return Decoder(MLP(sizes, rng, 0.3), log_scale)

    def setting(self, name: str, problem: Problem) -> Any:
        """A setting, with None replaced by the value that suits the data."""
        chosen = getattr(self, name)
        return self.by_data[name][is_video(problem)] if chosen is None else chosen

    @property
    def _hidden(self) -> list[int]:
        return [] if self.network == "affine" else [self.width] * self.depth

    def _started(
        self, encoder: Encoder, decoder: Decoder | None, data: Batches, problem: Problem
    ) -> tuple[Encoder, Decoder | None, Float[np.ndarray, "K K"]]:
        """The networks and the A from which training starts."""
        # Deeper networks that start at the linear solution stay there, even on a curved manifold.
        if self.network != "affine" or is_video(problem):
            encoder, matrix, _ = align(encoder, data, problem.latent_dim)
            return encoder, decoder, matrix
        batch = data.first()
        linear = carried(encoder, batch, problem.latent_dim)
        encoder, matrix, guesses = align(
            linear or encoder, data, problem.latent_dim, keep_span=linear is not None
        )
        return encoder, decoder and regressed(decoder, guesses, batch), matrix

    def maximise(
        self,
        bound: Bound,
        encoder: Encoder,
        decoder: Decoder | None,
        problem: Problem,
        *,
        mask: int = 0,
        key: PRNGKeyArray,
    ) -> tuple[Preprocessing, Prior, tuple[Encoder, Any]]:
        """Train the networks and a prior, keeping those with the best validation bound."""
        rng = numpy_rng(key)
        preprocessing = Preprocessing.fit(problem.train, self.setting("whiten", problem))
        sizes = {"batch": self.batch, "window": self.window, "mask": mask}
        train, validation = problem.train.trimmed(), problem.validation
        if validation is None:
            train, validation = hold_out(train)
        frames = preprocessing.apply(train)
        data = Batches.plan(frames, rng, input_noise=self.setting("input_noise", problem), **sizes)
        if problem.validation is None:
            sizes["mask"] = 0  # The fifth that is held out may be shorter than a mask.

        validate = None
        if validation is not None:
            held_out = Batches.plan(preprocessing.apply(validation.trimmed()), rng, **sizes)

            def validate(parameters: Any) -> float:
                return float(_mean_loss(Loss(bound), parameters, held_out, key))

        encoder, decoder, matrix = self._started(encoder, decoder, data, problem)
        prior = Prior.start(matrix, frames.inputs.shape[-1], self.prior == "stationary")
        best = training.train(
            Loss(bound),
            {"prior": prior, "networks": (encoder, decoder)},
            data,
            rules={
                "prior": training.Rule(training.cosine(self.prior_rate, periods=2)),
                "networks": training.Rule(
                    training.plateau(self.setting("base_rate", problem)),
                    self.setting("weight_decay", problem),
                ),
            },
            steps=training.steps_for(self.setting("steps", problem), problem.budget),
            key=key,
            progress=problem.progress,
            validate=validate,
            project=_stabilise,
        )
        return preprocessing, best["prior"], best["networks"]
