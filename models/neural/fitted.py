"""A trained amortised model, behind the contract."""

from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from latentbench.contract import Forecast, Latents, Sequences
from latentbench.models import chain
from latentbench.models.algebra import cholesky, matvec
from latentbench.models.chain import Marginals
from latentbench.models.linear_gaussian import as_latents, time_first
from latentbench.models.neural.frames import Frames, Preprocessing
from latentbench.models.neural.parts import Decoder, Encoder
from latentbench.models.neural.prior import Prior
from latentbench.models.tails import with_tails

#: The most frames from which the forecasts' noise is estimated.
_NOISE_FRAMES = 4000


def smoothed(prior: Prior, encoder: Encoder, frames: Frames) -> Marginals:
    # Encoders do not read `observed`, so its shape need not cost a compilation.
    return _smoothed(prior, encoder, frames._replace(observed=frames.shown[..., None]))


@eqx.filter_jit
def _smoothed(prior: Prior, encoder: Encoder, frames: Frames) -> Marginals:
    return encoder.marginals(prior.dynamics().over(frames.inputs), frames)


@eqx.filter_jit
def _simulate(
    prior: Prior,
    decoder: Decoder,
    past: Marginals,
    lengths: Int[Array, " N"],
    inputs: Float[Array, "H N U"],
    samples: int,
    key: PRNGKeyArray,
) -> Float[Array, "S N H P"]:
    ahead = prior.dynamics().ahead(past, lengths, inputs)
    root = cholesky(ahead.cov)

    def trajectory(noise: Float[Array, "H+1 N K"]) -> Float[Array, "N H K"]:
        return chain.propagate(ahead.matrix, ahead.offset + matvec(root, noise))[1:].swapaxes(0, 1)

    return decoder(jax.vmap(trajectory)(jax.random.normal(key, (samples, *ahead.offset.shape))))


@dataclass(frozen=True, eq=False)
class FittedAmortised:
    preprocessing: Preprocessing
    prior: Prior
    encoder: Encoder
    decoder: Decoder
    #: The variance of each standardised output about the decoder's.
    noise: Float[np.ndarray, " P"]

    @classmethod
    def finish(
        cls,
        preprocessing: Preprocessing,
        prior: Prior,
        encoder: Encoder,
        decoder: Decoder,
        train: Sequences,
        rng: np.random.Generator,
    ) -> FittedAmortised:
        """Measure the noise on posterior samples: training's is whitened, fixed or shared."""
        frames = preprocessing.apply(train.trimmed())
        posterior = as_latents(smoothed(prior, encoder, frames))
        mean, cov = posterior.mean, posterior.cov
        rows, steps = rng.permutation(np.argwhere(frames.shown.T))[:_NOISE_FRAMES].T
        draws = rng.normal(size=(len(rows), mean.shape[-1], 1))
        latents = mean[rows, steps] + (np.linalg.cholesky(cov[rows, steps]) @ draws)[..., 0]
        drawn = preprocessing.unwhiten(np.asarray(eqx.filter_jit(decoder)(latents)))
        errors = drawn - preprocessing.scaling.apply(train).observations[rows, steps]
        # A channel that these frames never show keeps the data's own variance.
        seen = (~np.isnan(errors)).sum(0)
        noise = np.where(seen > 0, np.nansum(errors**2, 0) / np.maximum(seen, 1), 1) + 1e-6
        return cls(preprocessing, prior, encoder, decoder, noise)

    @jax.enable_x64(True)
    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        return as_latents(self._smoothed(data))

    @jax.enable_x64(True)
    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        drive = time_first(self.preprocessing.scaling.inputs(inputs))
        lengths, future = jax.device_put((past.lengths, drive))
        mean = _simulate(
            self.prior, self.decoder, self._smoothed(past), lengths, future, samples, key
        )
        scaled = self.preprocessing.unwhiten(np.asarray(mean))
        return self.preprocessing.scaling.forecast(
            *with_tails(scaled, self.noise[None, None, None])
        )

    def _smoothed(self, data: Sequences) -> Marginals:
        return smoothed(self.prior, self.encoder, self.preprocessing.apply(data))
