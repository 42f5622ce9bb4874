"""The structured VAE (Johnson et al. 2016; Zhao & Linderman 2023)."""

from dataclasses import dataclass

import numpy as np

from latentbench.contract import Problem
from latentbench.models.neural.autoencoder import Autoencoder
from latentbench.models.neural.parts import Covariance, FactorEncoder
from latentbench.registry import register_model


@register_model("svae")
@dataclass(frozen=True, kw_only=True)
class SVAE(Autoencoder):
    """A VAE whose posterior is the Kalman smoother of one Gaussian potential for each frame."""

    covariance: Covariance = "full"

    def encoder(self, problem: Problem, rng: np.random.Generator) -> FactorEncoder:
        return self.factor_encoder(problem, self.covariance, rng)
