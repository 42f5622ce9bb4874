"""The encoders' interface, the encoder of factors, and the decoder."""

import abc
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentbench.models import chain
from latentbench.models.algebra import cholesky, matmul, matvec, stepwise
from latentbench.models.chain import Chain, Marginals, Potentials
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.images import ConvDecoder, ConvEncoder
from latentbench.models.neural.layers import MLP, Dense, Triangle

Covariance = Literal["shared", "diagonal", "full"]


class Encoder(eqx.Module):
    """Gives the variational posterior over the latents."""

    @abc.abstractmethod
    def guess(self, frames: Frames) -> Float[Array, "T N outputs"]:
        """The output of `guess_layer`."""

    @abc.abstractmethod
    def guess_layer(self) -> Dense:
        """The layer whose first K outputs are where the networks alone put each z."""

    def carrying(self, reading: Float[np.ndarray, "P K"]) -> "Encoder | None":
        """The encoder whose guess is that linear map of the frame, if it should start so."""
        return None

    @abc.abstractmethod
    def marginals(self, prior: Chain, frames: Frames) -> Marginals: ...

    @abc.abstractmethod
    def sample_with_kl(
        self, prior: Chain, frames: Frames, noise: Float[Array, "T N K"]
    ) -> tuple[Float[Array, "T N K"], Float[Array, " N"]]:
        """Latents with the posterior's marginals, made from `noise`, and KL(q ‖ prior)."""


class FactorEncoder(Encoder):
    """One Gaussian factor on z for each frame; the posterior is then the exact smoother.

    A factor's covariance is `shared` by all frames, or a `diagonal` or `full` function of its own.
    """

    network: MLP | ConvEncoder
    triangle: Triangle
    shared: Float[Array, " count"] | None

    def factors(self, values: Float[Array, "T N P"]) -> Potentials:
        mean, free = jnp.split(self.network(values), [self.triangle.size], axis=-1)
        root, _ = self.triangle(free if self.shared is None else self.shared[None, None])
        root = jnp.broadcast_to(root, (len(mean), *root.shape[1:]))

        def natural(mean: Array, root: Array) -> Potentials:
            precision = root**2 if self.triangle.diagonal else matmul(root, root.mT)
            return Potentials(precision, matvec(precision, mean))

        return stepwise(natural, mean.astype(float), root)

    def guess(self, frames: Frames) -> Float[Array, "T N outputs"]:
        return self.network(frames.values)

    def guess_layer(self) -> Dense:
        return self.network.read_out

    def marginals(self, prior: Chain, frames: Frames) -> Marginals:
        potentials = self.factors(frames.values).only(frames.shown)
        return chain.marginals(chain.condition(prior, potentials).chain)

    def sample_with_kl(
        self, prior: Chain, frames: Frames, noise: Float[Array, "T N K"]
    ) -> tuple[Float[Array, "T N K"], Float[Array, " N"]]:
        potentials = self.factors(frames.values).only(frames.shown)
        posterior = chain.condition(prior, potentials)
        smoothed = chain.marginals(posterior.chain)
        sample = smoothed.mean + stepwise(lambda c, e: matvec(cholesky(c), e), smoothed.cov, noise)
        return sample, chain.posterior_kl(posterior, smoothed, potentials)


class Decoder(eqx.Module):
    """y ~ N(network(z), diag(variance)). The pixels of an image share one variance."""

    network: MLP | ConvDecoder
    log_scale: Float[Array, " #P"]

    def __call__(self, latents: Float[Array, "... K"]) -> Float[Array, "... P"]:
        return self.network(latents.astype(jnp.float32))

    def log_likelihood(
        self, latents: Float[Array, "T N K"], frames: Frames, fixed_sd: float | Array = 0.0
    ) -> Float[Array, ""]:
        """A `fixed_sd` above 0 takes the place of the learned one."""
        observed = frames.observed.reshape(-1, frames.observed.shape[-1])
        error = (self(latents) - frames.values).reshape(len(observed), -1)
        squares, count = jnp.sum(observed * error**2, 0), observed.sum(0, dtype=jnp.float32)
        # The floor keeps a constant channel's likelihood finite.
        variance = jnp.where(fixed_sd > 0, fixed_sd**2, jnp.exp(2 * self.log_scale) + 1e-6)
        return -jnp.sum(squares / variance + count * jnp.log(2 * np.pi * variance)) / 2
