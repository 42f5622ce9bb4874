"""Comparisons between entries: paired tests, and a ranking over tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr

from latentbench import metrics
from latentbench.report.results import TIMINGS, Entry, Estimate, Section

SIGNIFICANCE = 0.05
RESAMPLES = 1000


class Paired(NamedTuple):
    #: The first entry's score less the second's.
    difference: Estimate
    #: How much better the first is, on average; negative if it is worse.
    gain: float
    #: One-sided, against the first being no better. NaN with fewer than two pairs.
    p: float


def paired(first: Entry, second: Entry, metric: str) -> Paired:
    """Over the seeds on which both have a score, and had the same data."""
    a, b = first.values(metric), second.values(metric)
    seeds = [
        seed
        for seed in a
        if seed in b and first.scored[seed].data_fingerprint == second.scored[seed].data_fingerprint
    ]
    gain = Estimate.of(metrics.loss(metric, b[s]) - metrics.loss(metric, a[s]) for s in seeds)
    # Equal differences on every seed leave no doubt, unless they are zero.
    certain = math.copysign(math.inf, gain.mean) if gain.mean else 0.0
    t = gain.mean / gain.se if gain.se != 0 else certain
    return Paired(Estimate.of(a[s] - b[s] for s in seeds), gain.mean, float(stdtr(gain.n - 1, -t)))


def contenders(section: Section, metric: str) -> list[Entry]:
    """Those that may be called best, best first: no ceiling, and no mean that skips a failure."""
    return [
        entry
        for entry in section.ranked(metric)
        if entry.role != "ceiling" and entry.values(metric) and not entry.failed
    ]


def unbeaten(section: Section, metric: str) -> set[Entry]:
    """The best entry and those that it does not beat. Empty where no test can be made."""
    entries = contenders(section, metric)
    if metric in TIMINGS or not entries:
        return set()
    tests = {entry: paired(entries[0], entry, metric).p for entry in entries}
    return {entry for entry, p in tests.items() if p >= SIGNIFICANCE}


def reference(section: Section, metric: str) -> Entry | None:
    """What differences are taken from: the best entry, and a published one if there is any."""
    return min(contenders(section, metric), key=lambda entry: entry.own, default=None)


def ranking(sections: Sequence[Section]) -> pd.DataFrame:
    """Each row's win rate: the share of the others that it betters, averaged over tasks.

    The 95% interval resamples tasks, and seeds within them. A row with a failed seed loses. Rows
    on no more than half of the tasks are left out, since they would meet other opponents.
    """
    rng = np.random.default_rng(0)
    fields = {
        section: [
            entry
            for entry in section.entries
            if entry.role != "ceiling" and (entry.values(section.headline) or entry.failed)
        ]
        for section in sections
        if section.scored_metrics
    }
    if not fields:
        return pd.DataFrame()
    counts = pd.Series([entry.label for field in fields.values() for entry in field]).value_counts()
    labels = pd.Index(sorted(counts.index[counts > len(fields) / 2]))
    # Row 0 is the estimate itself, and the rest are resamples.
    wins, weights = np.zeros((2, RESAMPLES + 1, len(labels)))
    for (section, field), weight in zip(fields.items(), _resample(len(fields), rng).T, strict=True):
        entries = [entry for entry in field if entry.label in labels]
        if len(entries) > 1:
            rates = _win_rates(entries, section.headline, rng)
            columns = labels.get_indexer([entry.label for entry in entries])
            wins[:, columns] += weight[:, None] * np.nan_to_num(rates)
            weights[:, columns] += weight[:, None] * ~np.isnan(rates)
    rates = pd.DataFrame(wins, columns=labels) / weights
    frame = pd.DataFrame(
        {
            "win_rate": rates.iloc[0],
            "low": rates.quantile(0.025),
            "high": rates.quantile(0.975),
            "tasks": counts[labels],
        }
    )
    if len(fields) == 1 and all(len(e.scored) < 2 for field in fields.values() for e in field):
        frame[["low", "high"]] = np.nan  # One task and one seed leave nothing to resample.
    return frame.dropna(subset="win_rate").sort_values("win_rate", ascending=False, kind="stable")


def _resample(count: int, rng: np.random.Generator) -> np.ndarray:
    """How often each item is drawn in each resample, after a row of ones."""
    draws = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return np.vstack([np.ones(count), draws])


def _win_rates(entries: Sequence[Entry], metric: str, rng: np.random.Generator) -> np.ndarray:
    scores = pd.DataFrame([entry.values(metric) for entry in entries]).to_numpy(float).T
    draws = _resample(len(scores), rng)
    totals = pd.DataFrame(draws @ np.nan_to_num(scores))
    losses = metrics.loss(metric, (totals / (draws @ ~np.isnan(scores))).to_numpy(copy=True))
    losses[:, [entry.failed > 0 for entry in entries]] = np.inf
    ranks = pd.DataFrame(losses).rank(axis=1, ascending=False)
    return (ranks - 1).div(ranks.count(axis=1) - 1, axis=0).to_numpy()
