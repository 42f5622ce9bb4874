"""The linear-Gaussian state-space model: the floor that a non-linear model has to beat."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentbench.contract import Problem
from latentbench.errors import UsageError
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

    from latentbench.models.linear_gaussian import FittedLinearGaussian


@register_model("linear-ssm", role="floor")
@dataclass(frozen=True)
class LinearSSM:
    """A linear-Gaussian model, by subspace identification and then maximum likelihood."""

    #: The most evaluations of the likelihood.
    steps: int = 1000

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise UsageError(f"steps must be at least 1, not {self.steps}")

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedLinearGaussian:
        from latentbench.models.identification import identify
        from latentbench.models.linear_gaussian import FittedLinearGaussian
        from latentbench.models.scaling import Scaling
        from latentbench.models.training import steps_for

        scaling = Scaling.fit(problem.train)
        data, steps = scaling.apply(problem.train.trimmed()), steps_for(self.steps, problem.budget)
        model = identify(data, problem.latent_dim, steps, problem.progress).model
        return FittedLinearGaussian(model, scaling)
