"""From options to cells: which rows on which tasks, with which settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from latentbench import fingerprints, records, registry, settings, sources
from latentbench.cell import Cell
from latentbench.errors import Unavailable, UsageError, tell, unknown
from latentbench.options import QUICK_BUDGET, CellOptions, RunOptions
from latentbench.parcels import Packer, Parcel
from latentbench.records import Record
from latentbench.settings import Row

if TYPE_CHECKING:
    from latentbench.task import Task


#: The module that poses problems and draws keys, on which every score depends.
_HARNESS = "latentbench.cell"


class Plan:
    """The tasks and rows that the options select. Every name is checked before any work."""

    def __init__(self, options: CellOptions, *, quick: bool = False) -> None:
        self.tasks = _select_tasks(options, quick)
        self.rows = {name: _select_rows(options, task) for name, task in self.tasks.items()}
        #: The reason, for each task whose outside data is absent.
        self.unavailable: dict[str, str] = {}
        self._packer = Packer()
        self._harness = str(sources.digest_now(_HARNESS))
        self._parcels: dict[str, Parcel] = {}

    def __iter__(self) -> Iterator[tuple[str, Task, Row]]:
        for name, task in self.tasks.items():
            for row in self.rows[name]:
                yield name, task, row

    def prepare(self) -> None:
        """Fetch outside data, and pack the tasks."""
        for name, task in self.tasks.items():
            try:
                task.prepare()
            except Unavailable as reason:
                self.unavailable[name] = str(reason)
                tell(f"{name} is unavailable: {reason}")
            self._parcels[name] = self._packer.pack(f"the task {name}", task)

    def blank(
        self, task: str, row: Row, model: Any, share: float, **fields: Any
    ) -> tuple[Record, Parcel, Parcel]:
        """What all seeds of a row have in common: the record before the fit, and the parcels."""
        parcels = self._parcels[task], self._packer.pack(f"the model {row.name}", model)
        share *= self.tasks[task].budget_share
        role = row.entry.role
        code = [parcel.fingerprint for parcel in parcels]
        record = Record(
            task=task,
            model=row.name,
            seed=0,
            role=role,
            status="failed",
            settings=records.plain(settings.of(model)),
            budget_share=share,
            fingerprint=fingerprints.combine(self._harness, code, share, role),
            code=sources.manifest(parcels[0].sources | parcels[1].sources)
            | {_HARNESS: self._harness},
            **fields,
        )
        return record, *parcels


def cells_of_run(plan: Plan, options: RunOptions) -> list[Cell]:
    built = []
    for name, task, row in plan:
        choice = settings.tuned_choice(row, name, options.settings)
        built.append((name, row, row.build(task, choice or {}), choice))
    plan.prepare()
    cells = []
    for name, row, model, choice in built:
        tunable = hasattr(model, "grid") or (row.entry.role == "model" and settings.of(model))
        blank, task_parcel, model_parcel = plan.blank(
            name,
            row,
            model,
            QUICK_BUDGET if options.quick else 1.0,
            seeds=options.seed_count,
            budget="quick" if options.quick else "full",
            tuned=True if choice is not None else False if tunable else None,
        )
        for seed in range(options.seed_count):
            record = dataclasses.replace(blank, seed=seed)
            path = records.path_of(options.results, record)
            cells.append(
                Cell(record, task_parcel, model_parcel, path, keep_model=options.keep_models)
            )
    return cells


def _select_tasks(options: CellOptions, quick: bool) -> dict[str, Task]:
    known = registry.tasks()
    suites = {getattr(build, "suite", None) or "" for build in known.values()} - {""}
    if options.suite is not None and options.suite not in suites:
        raise unknown("suite", options.suite, suites)
    if options.tasks:
        return dict(_named_task(task) for task in options.tasks)
    tasks = {name: build() for name, build in known.items()}
    tasks = {name: task for name, task in tasks.items() if options.suite in (None, task.suite)}
    return (quick and {name: task for name, task in tasks.items() if task.quick}) or tasks


def _named_task(task: str | tuple[str, Task]) -> tuple[str, Task]:
    known = registry.tasks()
    if isinstance(task, tuple):
        return task
    if task not in known:
        raise unknown("task", task, known)
    return task, known[task]()


def _select_rows(options: CellOptions, task: Task) -> list[Row]:
    if options.suite is not None and not options.models and task.suite != options.suite:
        raise UsageError(f"a task that --task names is not in the suite {options.suite}")
    everyone = task.suite_models if options.suite else registry.models()
    rows = [settings.parse_row(name) for name in options.models or everyone]
    present = {row.entry.name for row in rows}
    for text in options.set:
        model = text.partition("=")[0].rpartition(".")[0]
        if model and model not in present:
            rows.append(settings.parse_row(model))
    if options.models:
        return settings.apply_sets(rows, options.set)
    # The variants that claims need stay as they are, under the names that the claims use.
    fixed = [row for row in rows if row.variant] + list(map(settings.parse_row, task.variants))
    varied = settings.apply_sets([row for row in rows if not row.variant], options.set)
    return list({row.name: row for row in varied + fixed}.values())
