"""Choosing a latent size, running the models on a recording, and writing out their predictions."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

import pandas as pd

from latentbench import files, records, resuming, runner
from latentbench.comparing import exports
from latentbench.comparing.options import CompareOptions
from latentbench.comparing.task import RecordingTask
from latentbench.data.recordings.options import ReadOptions
from latentbench.data.recordings.recording import Recording, read_with
from latentbench.errors import UsageError, tell, unknown
from latentbench.options import RunOptions
from latentbench.records import Record
from latentbench.report import formats, scores_frame


def compare(source: Any, **options: Any) -> pd.DataFrame:
    """Do what `latentbench compare` does, and return the frame of `scores.csv`.

    `source` is a `Recording`, or anything that `read` takes. The keywords are the fields of
    `ReadOptions`, `CompareOptions` and `RunOptions`.
    """
    kinds: tuple[Any, ...] = (ReadOptions, CompareOptions, RunOptions)
    owner = {field.name: kind for kind in kinds for field in dataclasses.fields(kind)}
    for name in options.keys() - owner.keys():
        raise unknown("option", name, owner)
    groups = [kind(**{k: v for k, v in options.items() if owner[k] is kind}) for kind in kinds]
    return scores_frame(compare_records(source, *groups))


def compare_records(
    source: Any, reading: ReadOptions, comparing: CompareOptions, running: RunOptions
) -> list[Record]:
    if running.tasks or running.suite:
        raise UsageError("compare makes its own task, so it takes neither --task nor --suite")
    sizes = comparing.latent_dims
    if isinstance(source, Recording) and reading != ReadOptions():
        raise UsageError("a Recording has been read already: give the options for reading to read")
    recording = source if isinstance(source, Recording) else read_with(source, reading)
    task, name = RecordingTask(recording, comparing), comparing.name or _default_name(source)
    tell("\n".join([*(f"Note: {note}." for note in recording.notes), *task.notes]))
    running = dataclasses.replace(running, seeds=running.seeds or 1)
    tables = {"split": exports.split(task.ids, task.stretches)}
    if len(sizes) > 1:
        tables["latent_dims"] = _validate(task, name, sizes, running)
        task.latent_dim = _best_size(tables["latent_dims"], task.tune_by)
        task.notes.append(f"Latent size {task.latent_dim}, the best of {sizes} on validation data.")
    else:
        task.latent_dim = sizes[0] if sizes else task.latent_dim
        task.notes.append(f"Latent size {task.latent_dim}.")
    tell(task.notes[-1])
    found = _run({name: task}, running)
    if running.reports is not None:
        _write_tables(tables, found, running.results, running.reports)
    return found


def _run(tasks: dict[str, RecordingTask], running: RunOptions, **changes: Any) -> list[Record]:
    changes["tasks"] = list(tasks.items())
    return runner.run_records(dataclasses.replace(running, **changes))


def _default_name(source: Any) -> str:
    """With a prefix, so that a file called drive.mat is never taken for the task of that name."""
    first = source[0] if isinstance(source, list | tuple) else source
    if not isinstance(first, str | os.PathLike):
        return "recording"
    more = len(source) - 1 if first is not source else 0
    return f"recording-{Path(first).stem}" + (f"+{more}" if more else "")


def _validate(
    task: RecordingTask, name: str, sizes: list[int], running: RunOptions
) -> pd.DataFrame:
    """Each model's validation score at each size. The records stay out of the results folder."""
    if "validation" not in task.stretches:
        raise UsageError("choosing among latent sizes needs validation data; change --split")
    trials = {}
    for size in sizes:
        trials[f"{name}-{size}"] = trial = copy.copy(task)
        trial.scored, trial.latent_dim = "validation", size
        trial.describe_forecasts()
    tell(f"Trying the latent sizes {sizes} on validation data.")
    folder = running.settings / "latent-dims"
    found = _run(trials, running, seeds=1, keep_models=False, results=folder, reports=None)
    return pd.DataFrame(
        {"model": r.model, "latent_dim": trials[r.task].latent_dim}
        | {task.tune_by: r.scores.get(task.tune_by, float("nan"))}
        for r in found
    )


def _best_size(scores: pd.DataFrame, metric: str) -> int:
    """The size with the best mean rank over the models, so that no one model decides.

    A failed fit ranks last, and a tie goes to the smaller size.
    """
    ranks = scores.groupby("model")[metric].rank(na_option="bottom")
    return int(ranks.groupby(scores["latent_dim"]).mean().idxmin())


def _write_tables(
    tables: dict[str, pd.DataFrame], found: list[Record], results: Path, reports: Path
) -> None:
    for name in ("forecasts", "latents"):
        parts = {
            (record.model, record.seed): pd.read_parquet(path)
            for record in found
            if record.status == "ok"
            and (
                path := resuming.files_folder(records.path_of(results, record)) / f"{name}.parquet"
            ).exists()
        }
        if parts:
            tables[name] = pd.concat(parts, names=["model", "seed"]).reset_index(["model", "seed"])
    with files.locked(reports):
        for name in ("split", "latent_dims", "forecasts", "latents"):
            if name in tables:
                files.write_atomically(reports / f"{name}.csv", formats.csv(tables[name]).encode())
            else:
                (reports / f"{name}.csv").unlink(missing_ok=True)
    tell(f"Beside it: {', '.join(f'{name}.csv' for name in tables)}")
