"""What a task declares, and what scoring a model on it returns."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from latentbench import artefacts, metrics, scoring
from latentbench.contract import Emission, LinearSystem, NonlinearSystem, NotApplicable, Sequences
from latentbench.errors import UsageError
from latentbench.scoring import Outcomes, Windows

if TYPE_CHECKING:
    from jaxtyping import Float, PRNGKeyArray

    from latentbench.declarations import Claim, OwnFigure, Published, ScoreFigure


@dataclass(frozen=True, eq=False)
class Split:
    """Sequences, with the true states where they are known. Models never see the truth."""

    data: Sequences
    truth: Float[np.ndarray, "N T D"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, Sequences):
            raise UsageError(f"a Split's data must be Sequences, not {type(self.data).__name__}")
        if self.truth is not None:
            truth, (count, steps) = np.array(self.truth, dtype=float), self.data.within.shape
            if truth.ndim != 3 or truth.shape[:2] != (count, steps):
                raise UsageError(f"truth must be [{count}, {steps}, states], not {truth.shape}")
            truth[~self.data.within] = np.nan
            object.__setattr__(self, "truth", truth)

    def rows(self, which: slice) -> Split:
        return Split(self.data[which], None if self.truth is None else self.truth[which])

    def steps(self, begin: int, end: int | None = None) -> Split:
        """A copy of a stretch of time that every sequence reaches."""
        data, span = self.data, np.s_[:, begin:end]
        lengths = np.minimum(data.lengths, data.steps if end is None else end) - begin
        stretch = Sequences(data.observations[span].copy(), lengths, data.inputs[span].copy())
        return Split(stretch, None if self.truth is None else self.truth[span])


@dataclass(frozen=True, eq=False)
class Dataset:
    """One seed's data. A model is fitted on `train` and `validation`, and scored on `test`."""

    train: Split
    validation: Split | None
    test: Split
    latent_dim: int
    emission: Emission | None = None
    system: LinearSystem | NonlinearSystem | None = None
    #: While tuning, the one metric that is needed.
    only: str | None = None


@dataclass(frozen=True)
class Scores:
    """Each metric's value or the reason that it has none, and small JSON artefacts for figures."""

    values: dict[str, float]
    not_applicable: dict[str, str] = field(default_factory=dict)
    artefacts: dict[str, Any] = field(default_factory=dict)
    #: Files by name, for the runner to write beside the record.
    files: dict[str, bytes] = field(default_factory=dict)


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
    #: Candidates by model and setting that `tune` searches here, beside the model's own grid.
    grid: ClassVar[Mapping[str, Mapping[str, Sequence[Any]]]] = {}
    #: The metric by which `tune` chooses, and by which the report ranks.
    tune_by: ClassVar[str] = "nlpp"

    #: For the report: the paper's claims, its numbers, and its figures.
    claims: ClassVar[tuple[Claim, ...]] = ()
    published: ClassVar[tuple[Published, ...]] = ()
    figures: ClassVar[tuple[ScoreFigure | OwnFigure, ...]] = ()

    #: A factor on every model's training budget.
    budget_share: float = 1.0

    #: The steps to forecast, and the components of each forecast's mixture.
    horizon: int = 20
    samples: int = 1000
    #: The most steps that a forecast is given; None for all that came before it.
    context: int | None = None
    #: The steps between rolling forecasts; None for one from the middle of each test sequence.
    stride: int | None = None
    #: Labels for figures, with units.
    output_names: Sequence[str] = ()
    state_names: Sequence[str] = ()
    #: Whether the observations are someone else's, and so stay out of records.
    outside_data: bool = False

    #: The metrics that `judge_forecasts` and `judge_latents` return.
    forecast_metrics: tuple[str, ...] = ("nlpp", "rmse", "coverage90")
    latent_metrics: tuple[str, ...] = ("r2",)

    @abc.abstractmethod
    def make(self, seed: int) -> Dataset:
        """Raises `Unavailable` where outside data is absent."""

    def prepare(self) -> None:  # noqa: B027
        """Fetch any outside data, once, before the fits. Raises `Unavailable`."""

    def has_data(self) -> bool:
        """Whether `make` would work with no download."""
        return True

    def make_for_tuning(self, seed: int) -> Dataset:
        """A data set with no test data in it: its `test` is the validation data.

        With none, it is the last fifth of the training sequences or, if few, of their steps.
        """
        dataset = replace(self.make(seed), only=self.tune_by)
        train, count = dataset.train, len(dataset.train.data)
        if dataset.validation is not None:
            return replace(dataset, test=dataset.validation)
        if count >= 5:
            cut = count - count // 5
            return replace(dataset, train=train.rows(np.s_[:cut]), test=train.rows(np.s_[cut:]))
        cut = round(0.8 * train.data.lengths.min())
        lead = (self.context or self.horizon) if self.stride else 0
        if cut < lead:
            raise UsageError(f"tuning needs {lead} training steps before the validation data")
        return replace(dataset, train=train.steps(0, cut), test=train.steps(cut - lead))

    def score(self, fitted: Any, dataset: Dataset, *, key: PRNGKeyArray) -> Scores:
        """Raises `scoring.BadPrediction` if the model breaks the contract."""
        import jax

        total = Scores({})
        for number, (names, part) in enumerate(self.parts(dataset)):
            if dataset.only is not None and dataset.only not in names:
                continue
            try:
                scores = part(fitted, dataset, jax.random.fold_in(key, number))
            except NotApplicable as reason:
                scores = Scores({}, dict.fromkeys(names, str(reason)))
            total.values.update({name: float(value) for name, value in scores.values.items()})
            total.not_applicable.update(scores.not_applicable)
            total.artefacts.update(scores.artefacts)
            total.files.update(scores.files)
        for name, value in total.values.items():
            if not np.isfinite(value):
                raise scoring.BadPrediction(f"{name} came out as {value}")
        return total

    def measure(self, fitted: Any, *, key: PRNGKeyArray) -> dict[str, Any]:
        """Artefacts that are timings, and so no scores. They are taken at the full budget only."""
        return {}

    def metric_names(self) -> tuple[str, ...]:
        """In the order of the report's columns."""
        return (*self.latent_metrics, *self.forecast_metrics)

    def parts(self, dataset: Dataset) -> list[tuple[tuple[str, ...], Part]]:
        """Each piece of scoring, with the metrics that it gives."""
        # Forecasts come first, while the model has seen no test sequence whole.
        parts: list[tuple[tuple[str, ...], Part]] = [(self.forecast_metrics, self.score_forecasts)]
        if dataset.train.truth is not None and dataset.test.truth is not None:
            parts.append((self.latent_metrics, self.score_latents))
        return parts

    def windows(self, dataset: Dataset) -> Windows:
        """Where in the test data the forecasts start."""
        data = dataset.test.data
        if self.stride is None:
            return Windows.middles(data, self.horizon, self.context)
        return Windows.rolling(data, self.horizon, self.context or self.horizon, self.stride)

    def score_forecasts(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        data, windows = dataset.test.data, self.windows(dataset)
        bands = artefacts.shown(windows, data) & (dataset.only is None)
        found = scoring.forecast(fitted, data, windows, samples=self.samples, key=key, bands=bands)
        outcomes = found[:, : self.horizon]
        if np.isnan(outcomes.observed).all():
            raise NotApplicable("no value is observed in the steps to forecast")
        by_step = outcomes.summary(axis=(0, 2))
        kept = {
            "horizon": {name: artefacts.compact(line) for name, line in by_step.items()},
            "forecasts": artefacts.forecasts(
                outcomes, windows, data, self.output_names, private=self.outside_data
            ),
        }
        return Scores(self.judge_forecasts(found), artefacts=kept)

    def judge_forecasts(self, outcomes: Outcomes) -> dict[str, float]:
        return {name: float(value) for name, value in outcomes.summary().items()}

    def score_latents(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        train, test = dataset.train, dataset.test
        assert train.truth is not None and test.truth is not None
        sets, within = [train.data, test.data], train.data.within
        seen, unseen = scoring.smooth(fitted, sets, latent_dim=dataset.latent_dim, key=key)
        decoded = metrics.regress(seen.mean[within], self.targets(train.truth)[within], unseen.mean)
        end, states = test.data.lengths[0], test.truth.shape[2]
        kept = artefacts.latents(decoded[0, :end, :states], test.truth[0, :end], self.state_names)
        return Scores(
            self.judge_latents(self.targets(test.truth), decoded), artefacts={"latents": kept}
        )

    def targets(self, truth: Float[np.ndarray, "N T D"]) -> Float[np.ndarray, "N T targets"]:
        """What the latents are regressed to: the true states, then any functions of them."""
        return truth

    def judge_latents(
        self, targets: Float[np.ndarray, "N T targets"], decoded: Float[np.ndarray, "N T targets"]
    ) -> dict[str, float]:
        each = metrics.r2(targets, decoded)
        if np.isnan(each).all():
            raise NotApplicable("the true states are constant in the test data")
        return {"r2": float(metrics.observed_mean(each))}


type Part = Callable[[Any, Dataset, PRNGKeyArray], Scores]
