"""The floor that knows nothing of time: probabilistic PCA (Tipping and Bishop, 1999).

Every scaled step is y ~ N(W z, noise I) with z ~ N(0, I), independent of every other step.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latentbench.contract import Forecast, Latents, Problem, Sequences
from latentbench.models.scaling import Scaling
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray

#: In scaled units. It is all the noise there is when K is P or more.
LEAST_NOISE = 1e-6


@register_model("pca", role="floor")
@dataclass(frozen=True)
class PCA:
    """Probabilistic PCA of each step alone. It forecasts the training mean and variance."""

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedPCA:
        scaling = Scaling.fit(problem.train)
        rows = scaling.apply(problem.train).flat[problem.train.within]
        values, seen = np.nan_to_num(rows), 1.0 - np.isnan(rows)
        pairwise_cov = values.T @ values / np.maximum(seen.T @ seen, 1)
        eigenvalues, directions = np.linalg.eigh(pairwise_cov)
        eigenvalues, directions = np.maximum(eigenvalues[::-1], 0), directions[:, ::-1]

        kept = min(problem.latent_dim, len(eigenvalues))
        discarded = eigenvalues[kept:]
        noise = max(float(discarded.sum()) / max(len(discarded), 1), LEAST_NOISE)
        loadings = np.zeros((len(eigenvalues), problem.latent_dim))
        explained = np.maximum(eigenvalues[:kept] - noise, 0)
        loadings[:, :kept] = directions[:, :kept] * np.sqrt(explained)
        variance = np.diag(pairwise_cov)
        return FittedPCA(scaling, loadings, noise, np.where(variance > LEAST_NOISE, variance, 1.0))


@dataclass(frozen=True, eq=False)
class FittedPCA:
    scaling: Scaling
    loadings: Float[np.ndarray, "P K"]
    noise: float
    variance: Float[np.ndarray, " P"]

    def smooth(self, data: Sequences, *, key: PRNGKeyArray) -> Latents:
        values = self.scaling.apply(data).flat
        by_channel = np.einsum("pi,pj->pij", self.loadings, self.loadings) / self.noise
        precision = np.eye(self.loadings.shape[1]) + np.tensordot(~np.isnan(values), by_channel, 1)
        cov = np.linalg.inv(precision)
        evidence = np.nan_to_num(values) @ self.loadings / self.noise
        return Latents(np.einsum("ntij,ntj->nti", cov, evidence), cov)

    def forecast(
        self,
        past: Sequences,
        inputs: Float[np.ndarray, "N H U"],
        *,
        samples: int,
        key: PRNGKeyArray,
    ) -> Forecast:
        mean = np.zeros((1, *inputs.shape[:2], len(self.variance)))
        return self.scaling.forecast(mean, self.variance)
