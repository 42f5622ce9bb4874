"""Deep Kalman filters (Krishnan et al. 2015), with the three posteriors of the RP-LDS paper.

| model   | q(z_t | z_{t-1})           | m_t, S_t and A_t come from |
|---------|----------------------------|----------------------------|
| dkf     | N(A_t z_{t-1} + m_t, S_t)  | a bidirectional GRU        |
| dkf-mf  | N(m_t, S_t)                | a bidirectional GRU        |
| dkf-cnn | N(A_t z_{t-1} + m_t, S_t)  | convolutions over time     |
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentbench.contract import Problem
from latentbench.models import chain
from latentbench.models.algebra import dot, matmul, matvec, stepwise
from latentbench.models.chain import Chain, Marginals
from latentbench.models.neural.autoencoder import Autoencoder
from latentbench.models.neural.carrying import through_mlp, through_time
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.images import ConvEncoder
from latentbench.models.neural.layers import (
    MLP,
    BidirectionalGRU,
    Dense,
    TemporalConvolutions,
    Triangle,
)
from latentbench.models.neural.parts import Encoder
from latentbench.registry import register_model

_HEAD = 20
# S_t starts narrow: a posterior much wider than the prior's noise has a KL that swamps the rest.
_FIRST_VARIANCE = 0.02


def _contracted(matrix: Float[Array, "... K K"]) -> Float[Array, "... K K"]:
    """Scaled, if need be, to a norm of at most 1: a product of larger A_t overflows.

    Gershgorin's bound on A'A stands in for the norm, and is exact for a rotation.
    """
    # Only the largest row of A'A has a gradient, so it is found first and then computed again.
    gram = jax.lax.stop_gradient(matmul(matrix.mT, matrix))
    row = jax.nn.one_hot(jnp.abs(gram).sum(-1).argmax(-1), gram.shape[-1], dtype=gram.dtype)
    bound = dot(matvec(matrix, row), matvec(matrix, jnp.sign(matvec(gram, row))))
    return matrix * jax.lax.rsqrt(jnp.maximum(bound, 1))[..., None, None]


class SequenceEncoder(Encoder):
    """A network over the whole sequence gives each step of the posterior chain."""

    embed: MLP | ConvEncoder | None
    over_time: BidirectionalGRU | TemporalConvolutions
    mean: MLP
    spread: MLP
    matrix: MLP | None
    triangle: Triangle

    def guess(self, frames: Frames) -> Float[Array, "T N K"]:
        return self.mean(self._context(frames))

    def guess_layer(self) -> Dense:
        return self.mean.read_out

    def carrying(self, reading: Float[np.ndarray, "P K"]) -> "SequenceEncoder | None":
        size, embed = reading.shape[1], self.embed
        if size > min(_HEAD // 2, self.over_time.width):
            return None
        if isinstance(embed, MLP):
            embed, reading = through_mlp(embed, reading)
        over_time, reading = through_time(self.over_time, reading)
        mean, _ = through_mlp(self.mean, reading)
        return dataclasses.replace(self, embed=embed, over_time=over_time, mean=mean)

    def marginals(self, prior: Chain, frames: Frames) -> Marginals:
        return self._marginals(self._posterior(frames)[0])

    def sample_with_kl(
        self, prior: Chain, frames: Frames, noise: Float[Array, "T N K"]
    ) -> tuple[Float[Array, "T N K"], Float[Array, " N"]]:
        q, root, log_det = self._posterior(frames)
        sample = q.offset + stepwise(matvec, root, noise)
        if self.matrix is not None:
            sample = chain.propagate(q.matrix, sample)
        kl = chain.stepwise_kl(q, log_det, self._marginals(q), prior)
        return sample, jnp.sum(kl * frames.within, axis=0)

    def _marginals(self, q: Chain) -> Marginals:
        return Marginals(q.offset, q.cov) if self.matrix is None else chain.marginals(q)

    def _context(self, frames: Frames) -> Float[Array, "T N width"]:
        features = frames.values if self.embed is None else self.embed(frames.values)
        hidden = jnp.broadcast_to(~frames.shown[..., None], (*features.shape[:2], 1))
        # Step t is told of the input that drove it, so a sequence's last input changes nothing.
        drive = jnp.concatenate([jnp.zeros_like(frames.inputs[:1]), frames.inputs[:-1]])
        joined = jnp.concatenate([features * ~hidden, hidden, drive], -1, dtype=jnp.float32)
        return self.over_time(joined, frames.within)

    def _posterior(
        self, frames: Frames
    ) -> tuple[Chain, Float[Array, "T N K K"], Float[Array, "T N"]]:
        """q, with the factor and the log determinant of each S_t."""
        context = self._context(frames)
        root, log_det = self.triangle(self.spread(context))
        cov = stepwise(lambda root: matmul(root, root.mT), root)
        matrix = jnp.zeros_like(root[:, :1])
        if self.matrix is not None:
            matrix = stepwise(_contracted, self.matrix(context).reshape(root.shape))
        q = Chain(matrix.astype(float), self.mean(context).astype(float), cov)
        return q, root, log_det


@register_model("dkf")
@dataclass(frozen=True, kw_only=True)
class DKF(Autoencoder):
    """A VAE whose posterior is a Markov chain, from a bidirectional GRU."""

    #: The width of each GRU, or of the convolutions' output.
    memory: int = 10
    markov: ClassVar[bool] = True

    def encoder(self, problem: Problem, rng: np.random.Generator) -> SequenceEncoder:
        embed, features = self.embedding(problem, rng)
        over_time, context = self.over_time(features + 1 + problem.train.inputs.shape[-1], rng)
        size, triangle = problem.latent_dim, Triangle(problem.latent_dim)
        spread = MLP([context, _HEAD, _HEAD, triangle.count], rng, gain=0.0)
        narrow = jax.device_put(triangle.free(_FIRST_VARIANCE * np.eye(size)).astype(np.float32))
        return SequenceEncoder(
            embed,
            over_time,
            mean=MLP([context, _HEAD, _HEAD, size], rng),
            spread=eqx.tree_at(lambda head: head.read_out.bias, spread, narrow),
            matrix=MLP([context, _HEAD, size**2], rng, gain=0.0) if self.markov else None,
            triangle=triangle,
        )

    def embedding(
        self, problem: Problem, rng: np.random.Generator
    ) -> tuple[MLP | ConvEncoder | None, int]:
        """The network that reads one frame, and the size of its output."""
        if self.network == "affine":
            return MLP([problem.train.flat.shape[-1], _HEAD, self.memory], rng), self.memory
        return self.frame_network(problem, self.memory, rng, 1.0), self.memory

    def over_time(
        self, features: int, rng: np.random.Generator
    ) -> tuple[BidirectionalGRU | TemporalConvolutions, int]:
        """The network that reads the sequence, and the size of its output."""
        return BidirectionalGRU(features, self.memory, rng), 2 * self.memory


@register_model("dkf-mf")
@dataclass(frozen=True, kw_only=True)
class MeanFieldDKF(DKF):
    """A VAE whose posterior is independent over time, from a bidirectional GRU."""

    markov: ClassVar[bool] = False


@register_model("dkf-cnn")
@dataclass(frozen=True, kw_only=True)
class ConvolutionalDKF(DKF):
    """A VAE whose posterior is a Markov chain, from convolutions over time."""

    kernel: int = 10

    def embedding(
        self, problem: Problem, rng: np.random.Generator
    ) -> tuple[MLP | ConvEncoder | None, int]:
        if self.network == "affine":
            return None, problem.train.flat.shape[-1]
        return super().embedding(problem, rng)

    def over_time(
        self, features: int, rng: np.random.Generator
    ) -> tuple[TemporalConvolutions, int]:
        return TemporalConvolutions(features, self.memory, self.kernel, rng), self.memory
