"""Fit every cell that has no current record, and write the report."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from latentbench import cluster, files, machine, planning, registry, resuming, scheduling
from latentbench.cell import Cell, Outcome, ended
from latentbench.display import Display
from latentbench.errors import tell
from latentbench.options import CellOptions, RunOptions
from latentbench.records import Record
from latentbench.workers import Limits

if TYPE_CHECKING:
    import pandas as pd


def run(tasks: Any = (), models: Any = (), **options: Any) -> pd.DataFrame:
    """Do what `latentbench run` does, and return the frame of `scores.csv`.

    A task is a name or a pair (name, Task). The keywords are the fields of `RunOptions`;
    `reports=None` writes no report. A failed cell is a row with its reason, and raises nothing.
    """
    from latentbench.report import scores_frame

    return scores_frame(run_records(RunOptions(tasks=tasks, models=models, **options)))


def run_records(options: RunOptions) -> list[Record]:
    """Run, write the report on the selected cells, and return their records."""
    with registry.plugins(options.plugins):
        plan = planning.Plan(options, quick=options.quick)
        cells = planning.cells_of_run(plan, options)
        if options.reports is not None:
            files.check_writable(options.reports)
        found = complete(cells, options, plan.unavailable)
        statuses = collections.Counter(record.status for record in found)
        summary = ", ".join(f"{count} {status}" for status, count in statuses.items())
        tell(f"Cells: {summary}. Records: {options.results}")
        if options.reports is not None:
            from latentbench.report import write_report

            with files.locked(options.reports):
                write_report({options.results.as_posix(): found}, options.reports)
            tell(f"Report: {options.reports / 'index.html'}")
    return found


def exit_status(found: Sequence[Record]) -> int:
    return int(any(record.status == "failed" for record in found))


def complete(
    cells: Sequence[Cell], options: CellOptions, unavailable: Mapping[str, str]
) -> list[Record]:
    """Each cell's record: the current one from the folder, or that of a new fit."""
    found = resuming.current_records(cells)
    missing = [cell for cell in cells if cell.path not in found]
    if missing:
        files.check_writable(options.results)
    to_fit = [cell for cell in missing if cell.blank.task not in unavailable]
    tell(f"{len(to_fit)} cells to fit, {len(found)} current.")
    for cell in missing:
        if reason := unavailable.get(cell.blank.task):
            found[cell.path] = ended(cell.blank, "unavailable", reason)
            if not cell.path.exists():
                resuming.keep(cell, Outcome(found[cell.path]))
    if to_fit:
        work = scheduling.batches(to_fit)
        with (
            Display(work, bars=not options.debug) as display,
            contextlib.closing(_fit(work, options, display.advance)) as outcomes,
        ):
            for cell, outcome in outcomes:
                resuming.keep(cell, outcome)
                found[cell.path] = outcome.record
                display.finish(cell, outcome.record)
    return [found[cell.path] for cell in cells]


def _fit(
    work: Sequence[scheduling.Batch], options: CellOptions, on_progress: scheduling.OnProgress
) -> scheduling.Outcomes:
    limits = Limits(options.time_limit, options.memory_limit)
    if options.debug:
        return scheduling.in_this_process(work, on_progress)
    if options.scheduler:
        return cluster.on_cluster(work, options.scheduler, limits)
    return scheduling.in_workers(work, options.jobs or machine.default_jobs(), limits, on_progress)
