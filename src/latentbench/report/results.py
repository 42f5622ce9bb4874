"""Records from several sources, merged and grouped into entries: a task x model over its seeds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from latentbench import metrics
from latentbench.errors import UsageError
from latentbench.records import Record
from latentbench.task import Task

PUBLISHED = "published"
TIMINGS = ("fit_cpu_s", "compile_s")
#: What a mark beside a row's name means.
MARKS = {
    "†": "still improving when training stopped",
    "‡": "not tuned",
    "§": "stale: its code, settings or data have changed since",
    "¶": "from your own run, not the published one",
    "#": "its seeds come from different code or settings",
}


class Run(NamedTuple):
    """A record, and the source that it came from."""

    record: Record
    source: str
    #: Whether it is the user's own, in a report of the published results.
    own: bool


class Estimate(NamedTuple):
    """A mean over seeds. The standard error of one seed is NaN."""

    mean: float
    se: float
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Estimate:
        numbers = list(values)
        n = len(numbers)
        if n < 2:
            return cls(numbers[0] if n else math.nan, math.nan, n)
        # Measured from the first, equal values have exactly their own mean, and no error.
        mean = numbers[0] + math.fsum(x - numbers[0] for x in numbers) / n
        return cls(mean, math.hypot(*(x - mean for x in numbers)) / math.sqrt(n * (n - 1)), n)


@dataclass(frozen=True, eq=False)
class Entry:
    """One model's runs on one task at one budget, by seed."""

    runs: tuple[Run, ...]
    #: The model's name, with its budget where the report holds both budgets.
    label: str

    @cached_property
    def own(self) -> bool:
        return any(run.own for run in self.runs)

    @property
    def task(self) -> str:
        return self.runs[0].record.task

    @property
    def model(self) -> str:
        return self.runs[0].record.model

    @property
    def budget(self) -> str:
        return self.runs[0].record.budget

    @property
    def role(self) -> str:
        return self.runs[0].record.role

    @cached_property
    def sources(self) -> str:
        return ", ".join(sorted({run.source for run in self.runs}))

    @cached_property
    def records(self) -> list[Record]:
        """Stale seeds count only where no seed is current, so that no mean mixes the two."""
        every = [run.record for run in self.runs]
        return [record for record in every if not record.stale] or every

    @cached_property
    def scored(self) -> dict[int, Record]:
        return {record.seed: record for record in self.records if record.status == "ok"}

    @cached_property
    def hardware(self) -> str:
        """What its times were taken on."""
        named = {_machine(record) for record in self.scored.values()}
        return " and ".join(sorted(named))

    @cached_property
    def asked(self) -> int:
        return max(len(self.records), *(record.seeds for record in self.records))

    @cached_property
    def failed(self) -> int:
        return sum(record.status == "failed" for record in self.records)

    @cached_property
    def flags(self) -> dict[str, bool]:
        """In the order of `MARKS`."""
        scored = list(self.scored.values())
        return {
            "still_improving": any(record.still_improving for record in scored),
            "untuned": any(record.tuned is False for record in scored),
            "stale": self.records[0].stale,
            "own": self.own,
            "mixed": len({record.fingerprint for record in scored}) > 1,
        }

    @cached_property
    def marks(self) -> str:
        return "".join(mark for mark, on in zip(MARKS, self.flags.values(), strict=True) if on)

    def values(self, metric: str) -> dict[int, float]:
        return {seed: r.scores[metric] for seed, r in self.scored.items() if metric in r.scores}

    def estimate(self, metric: str) -> Estimate:
        return Estimate.of(self.values(metric).values())

    def loss(self, metric: str) -> float:
        """The mean score, turned so that lower is better; infinite where there is none."""
        estimate = self.estimate(metric)
        return metrics.loss(metric, estimate.mean) if estimate.n else math.inf

    def shortfall(self, metric: str | None = None) -> str:
        """Such as "2/3 seeds, 1 failed", where a mean has fewer seeds than were asked for."""
        n = len(self.values(metric) if metric else self.scored)
        if n >= self.asked or not (n or self.failed):
            return ""
        return f"{n}/{self.asked} seeds" + (f", {self.failed} failed" if self.failed else "")

    def absence(self, metric: str) -> tuple[str, str]:
        """The status and reason of a metric that has no value here."""
        record = min(self.records, key=lambda each: each.status != "failed")
        return status_of(record, metric)

    def title(self, metric: str | None = None) -> str:
        """The label with all that a reader must know about it."""
        short = self.shortfall(metric)
        return " ".join(filter(None, [self.label, self.marks, short and f"({short})"]))

    def artefacts(self, name: str) -> dict[int, Any]:
        return {seed: r.artefacts[name] for seed, r in self.scored.items() if r.artefacts.get(name)}


def status_of(record: Record, metric: str) -> tuple[str, str]:
    if record.status != "ok":
        return record.status, record.reason
    if metric in record.scores:
        return "ok", ""
    return "not-applicable", record.not_applicable.get(metric, "the record has no such score")


@dataclass(frozen=True, eq=False)
class Section:
    """One task's entries, with the task itself where it is registered."""

    name: str
    entries: list[Entry]
    task: Task | None
    #: The metrics that were asked for; empty for all.
    selected: Sequence[str] = ()

    @cached_property
    def metrics(self) -> list[str]:
        """Those of any record, in the order that the task declares them, and timings last."""
        declared = self.task.metric_names() if self.task else Task.forecast_metrics
        found = {
            name
            for entry in self.entries
            for run in entry.runs
            for name in (*run.record.scores, *run.record.not_applicable)
        }
        order = [*declared, *sorted(found - {*declared, *TIMINGS}), *TIMINGS]
        known = found if found - set(TIMINGS) else {*found, *declared}
        return [name for name in order if name in known and name in (self.selected or known)]

    @cached_property
    def scored_metrics(self) -> list[str]:
        """Those with any value, headline first. A name with a colon is of one channel alone."""
        names = [n for n in self.metrics if any(entry.values(n) for entry in self.entries)]
        preferred = self.artefact("rank_by") or (self.task or Task).tune_by
        return sorted(names, key=lambda name: (name != preferred, ":" in name))

    @property
    def headline(self) -> str:
        return (self.scored_metrics or self.metrics)[0]

    def artefact(self, name: str) -> Any:
        """Any one record's, for those that are the same in all."""
        return next((a for entry in self.entries for a in entry.artefacts(name).values()), None)

    def ranked(self, metric: str) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.loss(metric))

    def in_suite(self, entry: Entry) -> bool:
        task = self.task
        return task is not None and entry.model in (*task.suite_models, *task.variants)


def _machine(record: Record) -> str:
    parts = [part for _, part in sorted(record.hardware.items()) if part != "cpu"]
    return ", ".join(parts) or "unrecorded hardware"


def by_hardware(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The entries that have times, by what those were taken on, the commonest first."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.scored:
            groups[entry.hardware].append(entry)
    return dict(sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])))


def merge(sources: Mapping[str, Sequence[Record]]) -> list[Run]:
    """One run for each cell and budget. The user's sources merge, and overlay the published one."""
    own: dict[tuple[str, str, str], dict[int, Run]] = defaultdict(dict)
    shipped: dict[tuple[str, str, str], dict[int, Run]] = defaultdict(dict)
    for source in sorted(sources):
        for record in sources[source]:
            seeds = (shipped if source == PUBLISHED else own)[_key(record)]
            run = Run(record, source, source != PUBLISHED and PUBLISHED in sources)
            other = seeds.get(record.seed)
            seeds[record.seed] = _reconcile(other, run) if other else run
    runs = []
    for key in sorted(own.keys() | shipped.keys()):
        mine, theirs = own[key], shipped[key]
        current = [run for run in mine.values() if _standing(run) == 0]
        fitted = [run for run in current if run.record.status == "ok"]
        for run in fitted:
            first = fitted[0]
            if run.source != first.source and run.record.fingerprint != first.record.fingerprint:
                raise _conflict(first, run, "code or settings")
        if current:
            # Published seeds fill in for missing ones only if they are of the very same model.
            version = current[0].record.fingerprint
            theirs = {
                seed: run for seed, run in theirs.items() if run.record.fingerprint == version
            }
        for seed in sorted(mine.keys() | theirs.keys()):
            runs.append(min(filter(None, [mine.get(seed), theirs.get(seed)]), key=_standing))
    return runs


def _key(record: Record) -> tuple[str, str, str]:
    return record.task, record.model, record.budget


def _standing(run: Run) -> int:
    """A record that says nothing of the model, or is stale, gives way to any better one."""
    return 2 if run.record.status == "unavailable" else int(run.record.stale)


def _reconcile(first: Run, second: Run) -> Run:
    if _standing(first) != _standing(second) or _standing(first) == 2:
        return min(first, second, key=_standing)
    a, b = first.record, second.record
    # A cell whose worker died has no fingerprint of its data.
    if a.fingerprint != b.fingerprint or len({a.data_fingerprint, b.data_fingerprint} - {""}) > 1:
        raise _conflict(first, second, "code, settings or data")
    if a.status != b.status:
        # The same cell, tried again after a failure.
        return second if a.status == "failed" else first
    for name in sorted((a.scores.keys() | b.scores.keys()) - set(TIMINGS)):
        one, other = a.scores.get(name, math.nan), b.scores.get(name, math.nan)
        if not math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-12):
            raise _conflict(first, second, f"{name} ({one:.7g} and {other:.7g})")
    return second if b.seeds > a.seeds else first


def _conflict(first: Run, second: Run, what: str) -> UsageError:
    a, b = first.record, second.record
    return UsageError(
        f"records of {a.model} on {a.task} conflict: seed {a.seed} in {first.source} and seed "
        f"{b.seed} in {second.source} differ in {what}. Remove one, or report the folders apart"
    )


def sections(
    runs: Sequence[Run], tasks: Mapping[str, Task], selected: Sequence[str] = ()
) -> list[Section]:
    """Registered tasks come first, in the order given; within each, the papers' models do."""
    both_budgets = len({run.record.budget for run in runs}) > 1
    grouped: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
    for run in runs:
        grouped[_key(run.record)].append(run)
    by_task: dict[str, list[Entry]] = defaultdict(list)
    for (task, model, budget), group in grouped.items():
        label = f"{model} (quick)" if both_budgets and budget == "quick" else model
        by_task[task].append(Entry(tuple(sorted(group, key=lambda r: r.record.seed)), label))
    order = row_order(tasks.values())
    found = [
        Section(name, sorted(by_task[name], key=order), tasks.get(name), selected)
        for name in dict.fromkeys([*tasks, *sorted(by_task)])
        if name in by_task
    ]
    return [section for section in found if section.metrics]


def row_order(tasks: Iterable[Task | None]) -> Callable[[Entry], tuple[int, int, str]]:
    """A sort key for entries: models as the suites list them, then floors, then the ceiling."""
    # The longest list first, since the others leave models out.
    suites = sorted(
        ((task.suite or "~", task.suite_models) for task in tasks if task),
        key=lambda suite: (suite[0], -len(suite[1])),
    )
    listed = dict.fromkeys(model for _, models in suites for model in models)
    places = {model: place for place, model in enumerate(listed)}

    def key(entry: Entry) -> tuple[int, int, str]:
        role = ("model", "floor", "ceiling").index(entry.role)
        return role, places.get(entry.model.partition("[")[0], len(places)), entry.label

    return key
