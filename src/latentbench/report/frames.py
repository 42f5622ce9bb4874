"""The tidy frames behind the CSV files."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from latentbench.report.results import Section, status_of
from latentbench.report.statistics import paired, reference
from latentbench.report.verdicts import Judged


def _frame(rows: Iterator[tuple[Any, ...]], columns: str) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=columns.split())


def scores(sections: Sequence[Section]) -> pd.DataFrame:
    def rows() -> Iterator[tuple[Any, ...]]:
        for section in sections:
            for r, source, _ in (run for entry in section.entries for run in entry.runs):
                about = (r.budget, r.role, source, r.tuned, r.still_improving, r.stale)
                for metric in section.metrics:
                    status, reason = status_of(r, metric)
                    value = r.scores[metric] if status == "ok" else float("nan")
                    yield r.task, r.model, r.seed, metric, value, status, reason, *about

    return _frame(
        rows(),
        "task model seed metric value status reason budget role source tuned still_improving stale",
    )


def summary(sections: Sequence[Section]) -> pd.DataFrame:
    def rows() -> Iterator[tuple[Any, ...]]:
        for section in sections:
            for e in section.entries:
                about = (e.asked, e.failed, e.budget, e.role, e.sources, *e.flags.values())
                for metric in section.metrics:
                    estimate = e.estimate(metric)
                    status = ("ok", "") if estimate.n else e.absence(metric)
                    yield e.task, e.model, metric, *estimate, *status, *about

    return _frame(
        rows(),
        "task model metric mean se n status reason seeds_asked seeds_failed budget role source "
        "still_improving untuned stale own mixed",
    )


def differences(sections: Sequence[Section]) -> pd.DataFrame:
    def rows() -> Iterator[tuple[Any, ...]]:
        for section in sections:
            for metric in section.scored_metrics:
                base = reference(section, metric)
                for e in section.entries:
                    if base and e is not base and e.values(metric):
                        difference, _, p = paired(e, base, metric)
                        budgets = (e.budget, base.budget)
                        yield e.task, e.model, metric, base.model, *difference, p, 1 - p, *budgets

    return _frame(
        rows(),
        "task model metric reference difference se n p_better p_worse budget reference_budget",
    )


def claims(judged: Sequence[Judged]) -> pd.DataFrame:
    rows = ((each.paper, each.claim, each.verdict, each.evidence) for each in judged)
    return _frame(rows, "paper claim verdict evidence")
