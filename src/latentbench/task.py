"""What a task declares, and what scoring a model on it returns."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from latentbench.contract import Emission, LinearSystem, NonlinearSystem, Sequences

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray


@dataclass(frozen=True, eq=False)
class Split:
    """Sequences, with the true states where they are known. Models never see the truth."""

    data: Sequences
    truth: Float[np.ndarray, "N T D"] | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """One seed's data. A model is fitted on `train` and `validation`, and scored on `test`."""

    train: Split
    validation: Split | None
    test: Split
    latent_dim: int
    emission: Emission | None = None
    system: LinearSystem | NonlinearSystem | None = None


@dataclass(frozen=True)
class Scores:
    """Each metric's value or the reason that it has none, and small JSON artefacts for figures."""

    values: dict[str, float]
    not_applicable: dict[str, str] = field(default_factory=dict)
    artefacts: dict[str, Any] = field(default_factory=dict)


class Task(abc.ABC):
    """A task makes its data from a seed and scores fitted models on it."""

    suite: ClassVar[str | None] = None
    #: The rows that `--suite` runs here, floors and ceiling included.
    suite_models: ClassVar[tuple[str, ...]] = ()
    #: Whether `--quick` picks this task when none is named.
    quick: ClassVar[bool] = False
    #: Further rows that the claims need, such as "svae[mask=40]".
    variants: ClassVar[tuple[str, ...]] = ()
    #: Settings by model that the protocol fixes, which `tune` may not change.
    protocol: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: The metric by which `tune` chooses.
    tune_by: ClassVar[str] = "nlpp"

    @abc.abstractmethod
    def make(self, seed: int) -> Dataset:
        """Raises `Unavailable` where outside data is absent."""

    def prepare(self) -> None:  # noqa: B027
        """Fetch any outside data, once, before the fits. Raises `Unavailable`."""

    def make_for_tuning(self, seed: int) -> Dataset:
        """A data set with no test data in it: its `test` is the validation data."""
        raise NotImplementedError

    def score(self, fitted: Any, dataset: Dataset, *, key: PRNGKeyArray) -> Scores:
        raise NotImplementedError
