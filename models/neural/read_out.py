"""A decoder fitted afterwards to a frozen posterior, so that a model without one can forecast."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentbench.contract import Problem, numpy_rng, silent
from latentbench.models import training
from latentbench.models.algebra import matvec
from latentbench.models.neural.amortised import Amortised
from latentbench.models.neural.batches import Batches
from latentbench.models.neural.fitted import smoothed
from latentbench.models.neural.frames import Preprocessing
from latentbench.models.neural.parts import Decoder, Encoder
from latentbench.models.neural.prior import Prior

_SHARE_OF_STEPS = 0.25


def _loss(
    parameters: dict[str, Decoder], data: Any, clock: training.Clock, key: PRNGKeyArray
) -> Float[Array, ""]:
    batches, posterior = data
    frames, (mean, root) = batches.take(clock.index, (batches.frames, posterior))
    latents = mean + matvec(root, jax.random.normal(key, mean.shape, jnp.float32))
    return -parameters["decoder"].log_likelihood(latents, frames) / len(mean)


def fit_decoder(
    settings: Amortised,
    problem: Problem,
    preprocessing: Preprocessing,
    prior: Prior,
    encoder: Encoder,
    *,
    key: PRNGKeyArray,
) -> Decoder:
    """Maximise E_q log p(y | z) on the training sequences."""
    rng = numpy_rng(key)
    frames = preprocessing.apply(problem.train.trimmed())
    mean, cov = smoothed(prior, encoder, frames)
    posterior = mean, np.linalg.cholesky(cov)
    batches = Batches.plan(frames, rng, batch=settings.batch, window=settings.window)
    return training.train(
        _loss,
        {"decoder": settings.decoder(problem, rng)},
        (batches, posterior),
        rules={"decoder": training.Rule(training.cosine(1e-2))},
        steps=training.steps_for(
            settings.setting("steps", problem), problem.budget * _SHARE_OF_STEPS
        ),
        key=key,
        progress=silent,
    )["decoder"]
