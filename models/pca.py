"""The floor that knows nothing of time: probabilistic PCA (Tipping and Bishop, 1999).

Every step is y ~ N(W z + mean, noise I) with z ~ N(0, I), independent of every other step.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from latentbench.models.channels import Channels

from latentbench.contract import Forecast, Latents, Problem, Sequences
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray

#: In units of a channel's variance. It is all the noise there is when K is P or more.
LEAST_NOISE = 1e-6


@register_model("pca", role="floor")
@dataclass(frozen=True)
class PCA:
    """Probabilistic PCA of each step alone. It forecasts the training mean and variance."""

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedPCA:
        train = problem.train
        channels = Channels.of(train)
        # Pixels share a unit; scaling each would make the empty ones as loud as the rest.
        is_image = len(train.frame_shape) > 1
        variance = channels.variance
        scale = np.sqrt(np.full_like(variance, variance.mean()) if is_image else variance)
        values, seen = channels.centred(train.flat[train.within])
        values /= scale[None]
        pairwise_cov = values.T @ values / np.maximum(seen.T @ seen, 1)
        eigenvalues, directions = np.linalg.eigh(pairwise_cov)
        eigenvalues, directions = np.maximum(eigenvalues[::-1], 0), directions[:, ::-1]

        kept = min(problem.latent_dim, len(eigenvalues))
        discarded = eigenvalues[kept:]
        noise = max(discarded.sum() / max(len(discarded), 1), LEAST_NOISE)
        loadings = np.zeros((len(eigenvalues), problem.latent_dim))
        explained = np.maximum(eigenvalues[None, :kept] - noise, 0)
        loadings[:, :kept] = directions[:, :kept] * np.sqrt(explained)
        return FittedPCA(channels, scale[:, None] * loadings, noise * scale**2)


@dataclass(frozen=True, eq=False)
class FittedPCA:
    channels: Channels
    loadings: Float[np.ndarray, "P K"]
    noise: Float[np.ndarray, " P"]

    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        values, seen = self.channels.centred(data.flat)
        weighted = self.loadings / self.noise[:, None]
        by_channel = np.einsum("pi,pj->pij", weighted, self.loadings)
        prior = np.eye(self.loadings.shape[1])[None, None]
        cov = np.linalg.inv(prior + np.tensordot(seen, by_channel, 1))
        return Latents(np.einsum("ntij,ntj->nti", cov, values @ weighted), cov)

    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        def at_every_step(frame: Float[np.ndarray, " P"]) -> Float[np.ndarray, "1 N H *obs"]:
            steps = (1, *inputs.shape[:2])
            return np.tile(frame, (*steps, 1)).reshape(*steps, *past.frame_shape)

        return Forecast(at_every_step(self.channels.mean), at_every_step(self.channels.variance))
