"""One cell: make the task's data, fit the model, score it."""

from __future__ import annotations

import dataclasses
import json
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentbench import fingerprints, machine, records
from latentbench.contract import NotApplicable, Problem
from latentbench.curves import Curve
from latentbench.errors import Unavailable, tell
from latentbench.records import Record
from latentbench.timing import timed

if TYPE_CHECKING:
    from latentbench.parcels import Parcel
    from latentbench.task import Dataset, Task

MAX_ARTEFACT_BYTES = 1_000_000
MAX_TRACEBACK_CHARACTERS = 20_000
KEPT_MODEL = "model.npz"


@dataclass(frozen=True)
class Cell:
    #: The record as far as it is known before the fit.
    blank: Record
    task: Parcel
    model: Parcel
    #: Where the client puts the record.
    path: Path
    tuning: bool = False
    keep_model: bool = False

    def __str__(self) -> str:
        return f"{self.blank.model} on {self.blank.task}, seed {self.blank.seed}"

    def make_data(self, task: Task) -> Dataset:
        return (task.make_for_tuning if self.tuning else task.make)(self.blank.seed)


@dataclass(frozen=True)
class Outcome:
    record: Record
    #: Files to put beside the record, by name.
    files: dict[str, bytes] = field(default_factory=dict)


def fit_and_score(
    cell: Cell, on_progress: Callable[[float], None], *, reraise: bool = False
) -> Outcome:
    import jax

    curve = Curve(on_progress)
    record = dataclasses.replace(
        cell.blank, versions=machine.versions(), hardware=machine.hardware()
    )
    try:
        task, model = cell.task.open(), cell.model.open()
        dataset = cell.make_data(task)
        record = dataclasses.replace(record, data_fingerprint=fingerprints.of_data(dataset))
        fit_key, score_key = jax.random.split(jax.random.key(record.seed))
        problem = pose(dataset, record.role, budget=record.budget_share, progress=curve)
        with timed() as fitting:
            fitted = model.fit(problem, key=fit_key)
            # A GPU may still be at work when `fit` returns.
            jax.block_until_ready(jax.live_arrays())
        with timed() as scoring:
            scores = task.score(fitted, dataset, key=score_key)
            if cell.tuning and dataset.only not in (None, *scores.values):
                everything = dataclasses.replace(dataset, only=None)
                scores = task.score(fitted, everything, key=score_key)
        values = {metric: float(value) for metric, value in scores.values.items()}
        if broken := [metric for metric, value in values.items() if not math.isfinite(value)]:
            raise FloatingPointError(f"the fit diverged: {', '.join(broken)} is not finite")
        artefacts = {} if cell.tuning else dict(scores.artefacts)
        if record.budget == "full" and not cell.tuning:
            artefacts |= task.measure(fitted, key=score_key)
        record = dataclasses.replace(
            record,
            status="ok",
            scores=values | {"fit_cpu_s": fitting.cpu_s, "compile_s": fitting.compile_s},
            not_applicable=dict(scores.not_applicable),
            still_improving=curve.still_improving(),
            curves=curve.thinned(),
            artefacts=_capped(artefacts),
            times={
                "fit_wall_s": fitting.wall_s,
                "score_cpu_s": scoring.cpu_s,
                "score_compile_s": scoring.compile_s,
            },
        )
    except NotApplicable as reason:
        return Outcome(ended(record, "not-applicable", str(reason)))
    except Unavailable as reason:
        return Outcome(ended(record, "unavailable", str(reason)))
    except (Exception, SystemExit) as error:
        if reraise:
            raise
        headline = next(iter(str(error).strip().splitlines()), "")[:300]
        record = dataclasses.replace(
            record,
            curves=curve.thinned(),
            traceback=traceback.format_exc()[-MAX_TRACEBACK_CHARACTERS:],
        )
        return Outcome(ended(record, "failed", f"{type(error).__name__}: {headline}"))
    files = {} if cell.tuning else dict(scores.files)
    return Outcome(record, files | (_saved(cell, fitted) if cell.keep_model else {}))


def pose(dataset: Dataset, role: str, **how: Any) -> Problem:
    """What a model may see of a data set: no truth, no test data, and no system but the ceiling."""
    return Problem(
        train=dataset.train.data,
        validation=None if dataset.validation is None else dataset.validation.data,
        latent_dim=dataset.latent_dim,
        emission=dataset.emission,
        system=dataset.system if role == "ceiling" else None,
        **how,
    )


def ended(record: Record, status: records.Status, reason: str) -> Record:
    """The record of a cell that has no scores."""
    return dataclasses.replace(record, status=status, reason=reason or status)


def _capped(artefacts: dict[str, Any]) -> dict[str, Any]:
    """The smallest artefacts that fit under the cap together."""
    kept = records.plain(artefacts)
    sizes = {name: len(json.dumps(value)) for name, value in kept.items()}
    while sum(sizes[name] for name in kept) > MAX_ARTEFACT_BYTES:
        del kept[max(kept, key=sizes.__getitem__)]
    return kept


def _saved(cell: Cell, fitted: Any) -> dict[str, bytes]:
    from latentbench import saving

    try:
        return {KEPT_MODEL: saving.dumps(fitted)}
    except Exception as error:  # The scores are good, and are not lost over this.
        tell(f"Scored but not kept: {cell}: {error}")
        return {}
