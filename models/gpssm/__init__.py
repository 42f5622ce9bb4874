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

#: About how many values of the kernels one step evaluates, by default.
_KERNEL_VALUES = 400_000


@dataclass(frozen=True)
class GPSSM:
    """The settings that all four families share."""

    family: ClassVar[str]

    kernel: Kernel = "rbf"
    #: "linear" is learned, and takes in the inputs.
    mean_function: MeanFunction = "linear"
    #: The inducing points; by default from 12 to 100, by the size of the problem.
    inducing: int | None = None
    #: Those drawn for each window at each step; by default from 4 to 16, by what each costs.
    trajectories: int | None = None
    #: Longer sequences are cut into windows of at most this many steps.
    window: int = 256
    #: A step takes as many windows as hold this many time steps, times latent dimensions.
    batch: int = 4096
    steps: int = 800
    #: Adam's rate for the kernels and the noises.
    learning_rate: float = 0.05
    #: Where the states start; "best" tries each start briefly and keeps the highest bound.
    start: Start = "best"
    #: Late in training, Q is lowered to this share of what was learned, and held there.
    anneal: float = 1.0

    def __post_init__(self) -> None:
        for name, kind in {"kernel": Kernel, "mean_function": MeanFunction, "start": Start}.items():
            if getattr(self, name) not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise UsageError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        least = {"inducing": 1, "trajectories": 1, "window": 3, "batch": 1, "steps": 1}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise UsageError(f"{name} must be at least {bound}, not {value}")
        if not self.learning_rate > 0:
            raise UsageError(f"learning_rate must be positive, not {self.learning_rate}")
        if not 0 < self.anneal <= 1:
            raise UsageError(f"anneal must be above 0 and at most 1, not {self.anneal}")

    def grid(self, problem: Problem) -> dict[str, tuple[Any, ...]]:
        starts = {"start": ("linear", "outputs")} if problem.emission is None else {}
        return {"kernel": ("rbf", "matern32"), "anneal": (1.0, 0.1), **starts}

    def sizes(self, latents: int, inputs: int, values: int, batch_steps: int) -> tuple[int, int]:
        """The inducing points and trajectories, for data of so many observed values in all."""
        useful = min(20 * (latents + inputs), max(values // 24, 40), 100)
        inducing = self.inducing or max(min(useful, 1600 // latents**2) // 4 * 4, 12)
        pairs = round(_KERNEL_VALUES / (2 * latents * inducing * batch_steps))
        return inducing, self.trajectories or 2 * min(max(pairs, 2), 8)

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
