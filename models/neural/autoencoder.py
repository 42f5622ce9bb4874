"""What the SVAE and the deep Kalman filters share: a decoder, and the evidence lower bound."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentbench.contract import Problem, numpy_rng
from latentbench.models.chain import Chain
from latentbench.models.neural.amortised import Amortised, is_video
from latentbench.models.neural.fitted import FittedAmortised
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.parts import Decoder, Encoder


class Elbo(eqx.Module):
    """E_q log p(y | z) − KL(q ‖ prior), by one sample. Masked frames are reconstructed too."""

    fixed_sd: Float[Array, ""]

    def __call__(
        self,
        networks: tuple[Encoder, Decoder],
        prior: Chain,
        clean: Frames,
        seen: Frames,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        encoder, decoder = networks
        noise = jax.random.normal(
            key, (*clean.values.shape[:2], prior.offset.shape[-1]), jnp.float32
        )
        latents, kl = encoder.sample_with_kl(prior, seen, noise)
        return decoder.log_likelihood(latents, clean, self.fixed_sd) - kl.sum()


@dataclass(frozen=True, kw_only=True)
class Autoencoder(Amortised):
    """An encoder and a decoder, trained together on the evidence lower bound."""

    # A wide likelihood makes the KL, and so the dynamics, matter against hundreds of pixels.
    # Whitening would hide the signal from it.
    by_data: ClassVar[dict[str, tuple[Any, Any]]] = Amortised.by_data | {
        "whiten": (False, False),
        "output_sd": (0.0, 0.2),
    }

    #: The number of successive frames of each sequence that training hides from the encoder.
    mask: int = 0
    #: The likelihood's standard deviation, relative to that of a whole frame; 0 learns it.
    output_sd: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.output_sd or 0) >= 0:
            raise ValueError(f"output_sd must be 0 or more, not {self.output_sd}")
        if not 0 <= self.mask < self.window:
            raise ValueError(f"mask must be from 0 to below the window, not {self.mask}")

    def grid(self, problem: Problem) -> dict[str, tuple]:
        return super().grid(problem) | ({"output_sd": (0.0, 0.2)} if is_video(problem) else {})

    @abc.abstractmethod
    def encoder(self, problem: Problem, rng: np.random.Generator) -> Encoder: ...

    @jax.enable_x64(True)
    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedAmortised:
        start_key, train_key = jax.random.split(key)
        rng = numpy_rng(start_key)
        networks = self.encoder(problem, rng), self.decoder(problem, rng)
        fixed_sd = self.setting("output_sd", problem) * problem.train.flat.shape[-1] ** 0.5
        preprocessing, prior, networks = self.maximise(
            Elbo(jax.device_put(np.float32(fixed_sd))),
            *networks,
            problem,
            mask=self.mask,
            key=train_key,
        )
        return FittedAmortised.finish(preprocessing, prior, *networks, problem.train, rng)
