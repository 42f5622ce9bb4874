"""Gaussian-process state-space models: one model, and a name for each row of `families`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from latentbench.contract import Problem
from latentbench.errors import UsageError
from latentbench.registry import register_model

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

    from latentbench.models.gpssm.prediction import FittedGPSSM

Kernel = Literal["rbf", "matern32", "matern52"]
MeanFunction = Literal["linear", "zero", "identity"]
Start = Literal["best", "linear", "outputs"]


@dataclass(frozen=True)
class GPSSM:
    """The settings that all four families share."""

    family: ClassVar[str]
    grid: ClassVar[dict[str, tuple[Any, ...]]] = {"kernel": ("rbf", "matern52")}

    kernel: Kernel = "rbf"
    #: "linear" is learned, and takes in the inputs.
    mean_function: MeanFunction = "linear"
    inducing: int = 48
    #: The trajectories drawn for each window at each step.
    trajectories: int = 4
    #: Longer sequences are cut into windows of at most this many steps.
    window: int = 128
    #: A step takes as many windows as hold this many time steps, times latent dimensions.
    batch: int = 4096
    steps: int = 600
    #: Adam's rate for the kernels and the noises.
    learning_rate: float = 0.05
    #: Where the states start; "best" tries each briefly and keeps the highest bound.
    start: Start = "best"

    def __post_init__(self) -> None:
        for name, kind in {"kernel": Kernel, "mean_function": MeanFunction, "start": Start}.items():
            if getattr(self, name) not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise UsageError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        least = {"inducing": 1, "trajectories": 1, "window": 3, "batch": 1, "steps": 1}
        for name, bound in least.items():
            if getattr(self, name) < bound:
                raise UsageError(f"{name} must be at least {bound}, not {getattr(self, name)}")
        if not self.learning_rate > 0:
            raise UsageError(f"learning_rate must be positive, not {self.learning_rate}")

    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedGPSSM:
        from latentbench.models.gpssm.fitting import fit

        return fit(self, problem, key)


@register_model("gpssm-factorised-linear")
@dataclass(frozen=True)
class FactorisedLinear(GPSSM):
    """A GP state-space model whose q(X) is a linear-Gaussian chain, independent of f."""

    family = "factorised-linear"


@register_model("gpssm-factorised-nonlinear")
@dataclass(frozen=True)
class FactorisedNonlinear(GPSSM):
    """A GP state-space model whose q(X) follows the mean of q(f), independent of f."""

    family = "factorised-nonlinear"


@register_model("gpssm-cubic")
@dataclass(frozen=True)
class Cubic(GPSSM):
    """A GP state-space model with q(X | f), at a cost cubic in the window's length."""

    family = "cubic"
    window: int = 32


@register_model("vcdt")
@dataclass(frozen=True)
class VCDT(GPSSM):
    """A GP state-space model with q(X | u): variationally coupled dynamics and trajectories."""

    family = "vcdt"
