"""A user's recording as a task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench import artefacts, metrics, scoring
from latentbench.comparing import exports
from latentbench.comparing.options import CompareOptions
from latentbench.comparing.splitting import divide
from latentbench.contract import NotApplicable, Sequences
from latentbench.data.recordings.options import some
from latentbench.errors import UsageError
from latentbench.scoring import Outcomes, Windows
from latentbench.task import Dataset, Part, Scores, Split, Task

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, PRNGKeyArray

    from latentbench.data.recordings.recording import Recording

HORIZON = 20
FEWEST_TRAINING_STEPS = 10
#: Forecast values to score, which sets the cost, and the bounds on the windows that hold them.
FORECAST_VALUES, FEWEST_WINDOWS, MOST_WINDOWS = 50_000, 10, 200


class RecordingTask(Task):
    """Your own recordings. Every seed has the same data and split."""

    tune_by = "nrmse"
    forecast_metrics = (*Task.forecast_metrics, "nrmse", "nlpp_scaled")
    context: int

    def __init__(self, recording: Recording, options: CompareOptions) -> None:
        data, self.ids = recording.data, recording.ids
        self.stretches, self.split_by = divide(data.lengths, self.ids, options)
        self.notes = [self._describe_split()]
        train = self.stretches["train"].cut(Split(data, recording.truth))
        if (steps := train.data.lengths.sum()) < FEWEST_TRAINING_STEPS or train.data.steps < 2:
            raise UsageError(
                f"the training data has {steps} steps, in sequences of at most {train.data.steps}, "
                f"which is too short: it needs {FEWEST_TRAINING_STEPS}, in sequences of 2 or more"
            )
        within = train.data.within
        assert train.truth is not None
        outputs, self.output_names = self._varying(train.data.flat[within], recording.output_names)
        inputs, _ = self._varying(train.data.inputs[within], recording.input_names)
        truth, self.state_names = self._varying(train.truth[within], recording.truth_names)
        if not outputs.any():
            raise UsageError("every output is constant or missing in the training data")
        self.whole = Split(
            Sequences(data.flat[..., outputs], data.lengths, data.inputs[..., inputs]),
            recording.truth[..., truth] if truth.any() else None,
        )
        seen = train.data.flat[within][:, outputs]
        self.mean, self.sd = np.nanmean(seen, axis=0), np.nanstd(seen, axis=0)

        #: The part that is scored: the validation data while a latent size is being chosen.
        self.scored = "test"
        self.latent_dim = int(np.clip(len(self.mean) // 2, 4, 8))
        self.budget_share, self.context = options.budget, options.context
        room = np.median(self.stretches["test"].lengths) // 2
        self.horizon = options.horizon or int(np.clip(room, 1, HORIZON))
        values = self.horizon * len(self.mean)
        self.samples = int(np.clip(scoring.MAX_FORECAST // values, 32, Task.samples))
        self.most_windows = int(np.clip(FORECAST_VALUES // values, FEWEST_WINDOWS, MOST_WINDOWS))
        self.notes += self.describe_forecasts()
        self.notes.append(f"Each model's training budget is scaled by {options.budget:g}.")

    def _describe_split(self) -> str:
        unit = "steps" if self.split_by == "time" else "sequences"
        counts = (
            f"{part} {each.lengths.sum() if unit == 'steps' else len(each)}"
            for part, each in self.stretches.items()
        )
        return f"Split by {self.split_by}, in {unit}: {', '.join(counts)}."

    def _varying(
        self, values: Float[np.ndarray, "n C"], names: list[str]
    ) -> tuple[Bool[np.ndarray, " C"], list[str]]:
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        if left_out := [name for name, kept in zip(names, varies, strict=True) if not kept]:
            listing = some(left_out, len(left_out))
            self.notes.append(f"Left out, as constant or missing in training: {listing}.")
        return varies, [name for name, kept in zip(names, varies, strict=True) if kept]

    def make(self, seed: int) -> Dataset:
        parts = self.stretches
        return Dataset(
            parts["train"].cut(self.whole),
            parts["validation"].cut(self.whole) if "validation" in parts else None,
            parts[self.scored].cut(self.whole),
            self.latent_dim,
            only=None if self.scored == "test" else self.tune_by,
        )

    def windows(self, dataset: Dataset | None = None) -> Windows:
        """Forecasts every half horizon, thinned evenly if many, in the recording's own numbering.

        They start where the scored stretch does or, if nothing comes before it, in its middle.
        """
        scored = self.stretches[self.scored]
        lasts = scored.stop - self.horizon
        middles = np.minimum(scored.lengths // 2, np.minimum(lasts, self.context)).clip(min=1)
        firsts = np.where(scored.start > 0, scored.start, middles)
        stride = (self.horizon + 1) // 2
        starts = [np.arange(a, b + 1, stride) for a, b in zip(firsts, lasts, strict=True)]
        rows = np.repeat(scored.sequence, [len(each) for each in starts])
        kept = np.linspace(0, len(rows) - 1, min(len(rows), self.most_windows)).round().astype(int)
        return Windows(rows[kept], np.concatenate(starts)[kept], self.horizon, self.context)

    def describe_forecasts(self) -> list[str]:
        """Notes on the forecasts to be scored. Raises `UsageError` if there is none."""
        scored, windows = self.stretches[self.scored], self.windows()
        room = scored.stop - scored.start.clip(min=1)
        if not len(windows):
            raise UsageError(
                f"the {self.scored} data is too short for a horizon of {self.horizon}: it leaves "
                f"at most {room.max()} steps to forecast; lower --horizon, or change --split"
            )
        if np.isnan(windows.future(self.whole.data, np.arange(len(windows)))[1]).all():
            raise UsageError(f"every {self.scored} value to forecast is missing; change --split")
        due = np.arange(len(self.ids)) if self.split_by == "time" else scored.sequence
        short = [self.ids[n] for n in np.setdiff1d(due, scored.sequence[room >= self.horizon])]
        notes = [
            f"{len(windows)} forecasts of {self.horizon} steps, each given at most {self.context}, "
            f"in {len(set(windows.sequence))} of {len(due)} {self.scored} sequences."
        ]
        if short:
            notes += [f"Too short for the horizon, and not forecast: {len(short)} ({some(short)})."]
        return notes

    def parts(self, dataset: Dataset) -> list[tuple[tuple[str, ...], Part]]:
        """Latents are inferred and written out even where there is no truth to decode."""
        decoded = self.latent_metrics if self.whole.truth is not None else ()
        return [(self.forecast_metrics, self.score_forecasts), (decoded, self.score_latents)]

    def score(self, fitted: Any, dataset: Dataset, *, key: PRNGKeyArray) -> Scores:
        scores = super().score(fitted, dataset, key=key)
        scores.artefacts.update(rank_by=self.tune_by, notes=self.notes)
        return scores

    def score_forecasts(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        """In the whole recording, since a forecast's past may lie before the scored stretch."""
        data, windows = self.whole.data, self.windows()
        bands = artefacts.shown(windows, data) & (dataset.only is None)
        found = scoring.forecast(fitted, data, windows, samples=self.samples, key=key, bands=bands)
        by_step = found.summary(axis=(0, 2))
        panels = artefacts.forecasts(found, windows, data, self.output_names, private=False)
        horizon = {name: artefacts.compact(line) for name, line in by_step.items()}
        table = exports.forecasts(self.ids, self.output_names, windows, found)
        return Scores(
            self.judge_forecasts(found),
            artefacts={"horizon": horizon, "forecasts": panels},
            files=exports.as_file("forecasts", table),
        )

    def judge_forecasts(self, outcomes: Outcomes) -> dict[str, float]:
        """A channel's scale is the error of its training mean, and no less than its training sd.

        A channel that is all but silent in training then weighs no more than any other.
        """
        each = outcomes.summary(axis=(0, 1))
        spread = metrics.observed_mean((outcomes.observed - self.mean) ** 2, axis=(0, 1))
        scale = np.fmax(np.sqrt(spread), self.sd)
        each["nrmse"] = each["rmse"] / scale
        values = super().judge_forecasts(outcomes)
        values["nrmse"] = float(np.nanmean(each["nrmse"]))
        values["nlpp_scaled"] = float(np.nanmean(each["nlpp"] - np.log(scale)))
        for metric, by_channel in each.items():
            values |= _by_name(metric, self.output_names, by_channel)
        return values

    def score_latents(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        """Each part is smoothed alone, and all are padded alike so that one compilation serves."""
        steps = max(part.lengths.max() for part in self.stretches.values())
        cuts = {name: part.cut(self.whole, steps=steps) for name, part in self.stretches.items()}
        sets = [cut.data for cut in cuts.values()]
        found = scoring.smooth(fitted, sets, latent_dim=self.latent_dim, key=key)
        smoothed = dict(zip(cuts, found, strict=True))
        table = exports.latents(self.ids, self.stretches, smoothed)
        scores = Scores({}, files=exports.as_file("latents", table))
        train, test, latents = cuts["train"], cuts["test"], smoothed["test"].mean
        longest = np.s_[test.data.lengths.argmax(), : test.data.lengths.max()]
        if train.truth is None or test.truth is None:
            names = [f"latent {k + 1}" for k in range(latents.shape[2])]
            scores.artefacts["latents"] = artefacts.latents(latents[longest], None, names)
            return scores
        within = train.data.within
        decoded = metrics.regress(smoothed["train"].mean[within], train.truth[within], latents)
        scores.artefacts["latents"] = artefacts.latents(
            decoded[longest], test.truth[longest], self.state_names
        )
        known = np.flatnonzero(~np.isnan(test.truth).all(axis=(0, 1)))
        if not len(known):
            return replace(scores, not_applicable={"r2": "the test data holds no true state"})
        truth, decoded = test.truth[..., known], decoded[..., known]
        try:
            scores.values.update(self.judge_latents(truth, decoded))
        except NotApplicable as reason:
            scores.not_applicable["r2"] = str(reason)
        names = [self.state_names[d] for d in known.tolist()]
        scores.values.update(_by_name("r2", names, metrics.r2(truth, decoded)))
        return scores


def _by_name(
    metric: str, names: Sequence[str], values: Float[np.ndarray, " C"]
) -> dict[str, float]:
    pairs = zip(names, values.tolist(), strict=True)
    return {f"{metric}:{name}": value for name, value in pairs if not np.isnan(value)}
