"""A verdict on each claim, computed from the records."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from latentbench.declarations import Beats, Check, Comparable, Decodes, Grows, NearOne
from latentbench.report.results import Entry, Section
from latentbench.report.statistics import SIGNIFICANCE, paired
from latentbench.task import Task

DECODES, FAILS, NEAR_ONE, COMPARABLE = 0.7, 0.4, 0.95, 0.02
#: A claim gets the first of these that any of its checks has.
VERDICTS = NOT_REPRODUCED, NOT_RUN, INCONCLUSIVE, REPRODUCED = (
    "not reproduced",
    "not run",
    "inconclusive",
    "reproduced",
)


class Finding(NamedTuple):
    verdict: str
    evidence: str


class Judged(NamedTuple):
    paper: str
    claim: str
    verdict: str
    findings: list[Finding]

    @property
    def evidence(self) -> str:
        return "; ".join(finding.evidence for finding in self.findings)


def judge(tasks: Mapping[str, Task], sections: Sequence[Section]) -> list[Judged]:
    """Every claim that any task declares, whether or not it has records."""
    entries = {section.name: section.entries for section in sections}
    findings: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for name, task in tasks.items():
        for claim in task.claims:
            for check in claim.checks:
                verdict, evidence = _check(check, entries.get(name, []))
                findings[claim.paper, claim.text].append(Finding(verdict, f"{name}: {evidence}"))
    return [
        Judged(
            *key, min((f.verdict for f in found), key=VERDICTS.index), list(dict.fromkeys(found))
        )
        for key, found in sorted(findings.items())
    ]


def _check(check: Check, entries: Sequence[Entry]) -> Finding:
    match check:
        case Comparable(model, others):
            models = [model, *others]
        case Beats(model, other):
            models = [model, other]
        case _:
            models = [check.model]
    full = {entry.model: entry for entry in entries if entry.budget == "full"}
    if not full:
        return Finding(NOT_RUN, "quick records decide no claim" if entries else "no records")
    if absent := [model for model in models if model not in full]:
        return Finding(NOT_RUN, f"no full-budget records of {', '.join(absent)}")
    used = [full[model] for model in models]
    for entry in used:
        if not entry.scored:
            status = entry.absence("")[0]
            return Finding(INCONCLUSIVE if entry.failed else NOT_RUN, f"{entry.model} {status}")
    verdict, evidence = _apply(check, used)
    # A failed or unfinished seed could have gone either way, and stale code is not today's.
    doubts = [f"{e.model} has {e.shortfall()}" for e in used if e.shortfall()]
    doubts += [f"{e.model} is stale" for e in used if e.flags["stale"]]
    doubts += [f"{e.model} mixes versions" for e in used if e.flags["mixed"]]
    remarks = [f"{e.model} was still improving" for e in used if e.flags["still_improving"]]
    if verdict == NOT_RUN or not doubts + remarks:
        return Finding(verdict, evidence)
    return Finding(
        INCONCLUSIVE if doubts else verdict, f"{evidence} ({', '.join(doubts + remarks)})"
    )


def _apply(check: Check, entries: Sequence[Entry]) -> Finding:
    first = entries[0]
    match check:
        case Decodes(model, metrics, expected):
            metric = min(metrics, key=first.loss)
            mean = first.estimate(metric).mean
            holds, fails = (mean >= DECODES, mean <= FAILS)[:: 1 if expected else -1]
            return _finding(mean, holds, fails, f"{model} has {metric} {mean:.3f}")
        case NearOne(model):
            mean = first.estimate("r2").mean
            return _finding(mean, mean >= NEAR_ONE, mean < NEAR_ONE, f"{model} has r2 {mean:.3f}")
        case Comparable(model):
            best = min(entries[1:], key=lambda entry: entry.loss("r2"))
            ours, theirs = first.estimate("r2").mean, best.estimate("r2").mean
            gap = round(theirs - ours, 12)
            text = f"{model} has r2 {ours:.4f}, and the best other, {best.model}, {theirs:.4f}"
            return _finding(gap, gap <= COMPARABLE, gap > COMPARABLE, text)
        case Beats(model, other, metric):
            difference, gain, p = paired(first, entries[1], metric)
            test = f"p = {p:.2g}" if difference.n > 1 else "no test"
            text = (
                f"{metric} of {model} less that of {other} is {difference.mean:+.3g} "
                f"({test}, n = {difference.n})"
            )
            return _finding(gain, p < SIGNIFICANCE, gain < 0, text)
        case Grows(model, power):
            slope = _exponent(list(first.artefacts("cost").values()))
            text = f"the cost of {model} grows as T^{slope:.2f}"
            return _finding(slope, abs(slope - power) <= 0.5, abs(slope - power) > 0.5, text)


def _finding(value: float, holds: bool, fails: bool, evidence: str) -> Finding:
    if math.isnan(value):
        return Finding(NOT_RUN, "the records lack a usable measurement, or differ in their data")
    return Finding(REPRODUCED if holds else NOT_REPRODUCED if fails else INCONCLUSIVE, evidence)


def _exponent(costs: Sequence[Mapping[str, Sequence[float]]]) -> float:
    """p in a + b T^p, for lengths that double: the rises between them are free of a."""
    rises = np.diff(np.mean([cost["cpu_s"] for cost in costs], axis=0)) if costs else np.zeros(1)
    if rises.min() <= 0:
        return math.nan
    return np.polyfit(np.log(costs[0]["length"][1:]), np.log(rises), 1)[0]
