"""A user's recording as a task."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentbench import artefacts, metrics, scoring
from latentbench.comparing.options import CompareOptions
from latentbench.comparing.splitting import Stretches, divide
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
#: Beyond this many channels, scores by channel are only in `channels.csv`.
MOST_CHANNEL_METRICS = 200


class RecordingTask(Task):
    """Your own recordings."""

    tune_by = "nrmse"
    forecast_metrics = (*Task.forecast_metrics, "nrmse", "nlpp_scaled")

    def __init__(self, recording: Recording, options: CompareOptions) -> None:
        data, self.ids = recording.data, recording.ids
        self.stretches, split_note = divide(data.lengths, self.ids, options)
        self.notes = [split_note]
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
        test = self.stretches["test"]
        self.horizon = options.horizon or int(
            np.clip(np.median(test.stop - test.start) // 2, 1, HORIZON)
        )
        values = self.horizon * len(self.mean)
        self.samples = int(np.clip(scoring.MAX_FORECAST // values, 32, Task.samples))
        self.most_windows = int(np.clip(FORECAST_VALUES // values, FEWEST_WINDOWS, MOST_WINDOWS))
        self.notes += self.describe_forecasts()

    def _varying(
        self, values: Float[np.ndarray, "n C"], names: list[str]
    ) -> tuple[Bool[np.ndarray, " C"], list[str]]:
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        if left_out := [name for name, kept in zip(names, varies, strict=True) if not kept]:
            self.notes.append(
                f"Left out, as constant or missing in training: {some(left_out, 200)}."
            )
        return varies, [name for name, kept in zip(names, varies, strict=True) if kept]

    def make(self, seed: int) -> Dataset:
        assert self.context is not None
        parts = self.stretches
        # Scoring on validation data, the fit may stop early on it: every size gains alike.
        return Dataset(
            parts["train"].cut(self.whole),
            parts["validation"].cut(self.whole) if "validation" in parts else None,
            parts[self.scored].cut(self.whole, self.context),
            self.latent_dim,
            only=None if self.scored == "test" else self.tune_by,
        )

    def windows(self, dataset: Dataset | None = None) -> Windows:
        """Forecasts every half horizon, thinned evenly if they are too many.

        They start where the scored stretch does or, if nothing comes before it, in its middle.
        """
        assert self.context is not None
        scored = self.stretches[self.scored]
        lead = scored.lead(self.context)
        lasts = lead + scored.stop - scored.start - self.horizon
        middles = np.minimum((scored.stop - scored.start) // 2, self.context)
        firsts = np.where(lead > 0, lead, np.maximum(np.minimum(middles, lasts), 1))
        stride = (self.horizon + 1) // 2
        starts = [np.arange(a, b + 1, stride) for a, b in zip(firsts, lasts, strict=True)]
        rows = np.repeat(np.arange(len(scored)), [len(each) for each in starts])
        kept = np.linspace(0, len(rows) - 1, min(len(rows), self.most_windows)).round().astype(int)
        windows = Windows(rows[kept], np.concatenate(starts)[kept], self.horizon, self.context)
        return windows

    def describe_forecasts(self) -> list[str]:
        """Notes on the forecasts to be scored. Raises `UsageError` if there is none."""
        assert self.context is not None
        scored, windows = self.stretches[self.scored], self.windows()
        room = scored.stop - np.maximum(scored.start, 1)
        if not len(windows):
            raise UsageError(
                f"the {self.scored} data is too short for a horizon of {self.horizon}: it leaves at "
                f"most {room.max()} steps to forecast; lower --horizon, or change --split"
            )
        data = scored.cut(self.whole, self.context).data
        if np.isnan(windows.future(data, np.arange(len(windows)))[1]).all():
            raise UsageError(f"every {self.scored} value to forecast is missing; change --split")
        notes = [
            f"{len(windows)} forecasts of {self.horizon} steps, in "
            f"{len(set(windows.sequence))} of {len(scored)} {self.scored} sequences, each given at "
            f"most {self.context} steps."
        ]
        short = [self.ids[n] for n in scored.sequence[room < self.horizon]]
        if (
            self.stretches["train"].stop < self.whole.data.lengths[self.stretches["train"].sequence]
        ).any():
            # Split in time, a very short sequence has no test stretch at all.
            short += [self.ids[n] for n in np.setdiff1d(range(len(self.ids)), scored.sequence)]
        if short:
            notes.append(
                f"Too short for the horizon, and not forecast: {len(short)} ({some(short)})."
            )
        return notes

    def parts(self, dataset: Dataset) -> list[tuple[tuple[str, ...], Part]]:
        """Latents are inferred and written out even where there is no truth to decode."""
        decoded = self.latent_metrics if self.whole.truth is not None else ()
        return [(self.forecast_metrics, self.score_forecasts), (decoded, self.score_latents)]

    def score(self, fitted: Any, dataset: Dataset, *, key: PRNGKeyArray) -> Scores:
        scores = super().score(fitted, dataset, key=key)
        scores.artefacts.update(rank_by=self.tune_by, notes=self.notes)
        return scores

    def forecast_files(self, outcomes: Outcomes, windows: Windows) -> dict[str, bytes]:
        scored = self.stretches[self.scored]
        assert self.context is not None
        origin = windows.start + (scored.start - scored.lead(self.context))[windows.sequence]
        w, h, channel = np.indices(outcomes.mean.shape).reshape(3, -1)
        forecasts = {
            "sequence": np.array(self.ids)[scored.sequence[windows.sequence[w]]],
            "origin": origin[w],
            "step": origin[w] + h,
            "channel": np.array(self.output_names)[channel],
            **{name: getattr(outcomes, name).ravel() for name in ("observed", "mean", "sd")},
        }
        channels = {"channel": self.output_names, **self._by_channel(outcomes)}
        return _file("forecasts", pd.DataFrame(forecasts)) | _file(
            "channels", pd.DataFrame(channels)
        )

    def judge_forecasts(self, outcomes: Outcomes) -> dict[str, float]:
        each = self._by_channel(outcomes)
        values = super().judge_forecasts(outcomes)
        values |= {name: float(np.nanmean(each[name])) for name in ("nrmse", "nlpp_scaled")}
        for metric in Task.forecast_metrics + ("nrmse",):
            values |= _named(metric, self.output_names, each[metric])
        return values

    def _by_channel(self, outcomes: Outcomes) -> dict[str, Float[np.ndarray, " P"]]:
        """A channel's scale is the error of its training mean, and no less than its training sd.

        A channel that is all but silent in training then weighs no more than any other.
        """
        each = outcomes.summary(axis=(0, 1))
        spread = metrics.observed_mean((outcomes.observed - self.mean) ** 2, axis=(0, 1))
        scale = np.fmax(np.sqrt(spread), self.sd)
        return each | {"nrmse": each["rmse"] / scale, "nlpp_scaled": each["nlpp"] - np.log(scale)}

    def score_latents(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        """Each part is smoothed alone, and all are padded alike so that one compilation serves."""
        steps = max((part.stop - part.start).max() for part in self.stretches.values())
        cuts = {name: part.cut(self.whole, steps=steps) for name, part in self.stretches.items()}
        sets = [cut.data for cut in cuts.values()]
        found = scoring.smooth(fitted, sets, latent_dim=self.latent_dim, key=key)
        smoothed = dict(zip(cuts, found, strict=True))
        table = pd.concat(
            self._latent_rows(name, cuts[name].data, smoothed[name].mean, smoothed[name].cov)
            for name in cuts
        )
        scores = Scores({}, files=_file("latents", table))
        train, test = cuts["train"], cuts["test"]
        shown = np.s_[(row := test.data.lengths.argmax()), : test.data.lengths[row]]
        latents = smoothed["test"].mean
        if train.truth is None or test.truth is None:
            names = [f"latent {k + 1}" for k in range(latents.shape[2])]
            return replace(
                scores, artefacts={"latents": artefacts.latents(latents[shown], None, names)}
            )
        within = train.data.within
        decoded = metrics.regress(smoothed["train"].mean[within], train.truth[within], latents)
        scores.artefacts["latents"] = artefacts.latents(
            decoded[shown], test.truth[shown], self.state_names
        )
        known = np.flatnonzero(~np.isnan(test.truth).all(axis=(0, 1)))
        try:
            truth, decoded = test.truth[..., known], decoded[..., known]
            scores.values.update(self.judge_latents(truth, decoded))
            names = [self.state_names[d] for d in known]
            scores.values.update(_named("r2", names, metrics.r2(truth, decoded)))
        except NotApplicable as reason:
            scores.not_applicable["r2"] = str(reason)
        return scores

    def _latent_rows(
        self,
        part: str,
        data: Sequences,
        mean: Float[np.ndarray, "N T K"],
        cov: Float[np.ndarray, "N T K K"],
    ) -> pd.DataFrame:
        stretches, (row, step) = self.stretches[part], np.nonzero(data.within)
        moments = {"mean": mean[row, step], "sd": np.sqrt(np.einsum("nkk->nk", cov[row, step]))}
        return pd.DataFrame(
            {
                "sequence": np.array(self.ids)[stretches.sequence[row]],
                "step": stretches.start[row] + step,
                "part": part,
                **{f"{n}_{k + 1}": m[:, k] for n, m in moments.items() for k in range(m.shape[1])},
            }
        )

    def split_table(self) -> pd.DataFrame:
        def rows(part: str, each: Stretches) -> pd.DataFrame:
            ids = np.array(self.ids)[each.sequence]
            columns = {"sequence": ids, "part": part, "start": each.start, "stop": each.stop}
            return pd.DataFrame(columns, index=each.sequence)

        parts = pd.concat(rows(part, each) for part, each in self.stretches.items())
        return parts.sort_index(kind="stable")


def _named(metric: str, names: Any, values: Float[np.ndarray, " C"]) -> dict[str, float]:
    if len(names) > MOST_CHANNEL_METRICS:
        return {}
    pairs = zip(names, values.tolist(), strict=True)
    return {f"{metric}:{name}": value for name, value in pairs if not np.isnan(value)}


def _file(name: str, table: pd.DataFrame) -> dict[str, bytes]:
    buffer = io.BytesIO()
    table.to_parquet(buffer, index=False)
    return {f"{name}.parquet": buffer.getvalue()}
