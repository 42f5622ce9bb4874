"""Choosing settings on validation data, by successive halving with one budget for every model."""

import dataclasses
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from latentbench import files, isolation, metrics, records, registry, runner, settings
from latentbench.cell import Cell, pose
from latentbench.errors import UsageError, tell
from latentbench.options import MAX_SEEDS, TuneOptions
from latentbench.planning import Plan
from latentbench.records import Record
from latentbench.settings import Row

#: Each round keeps a third of the candidates, and trains them three times as long.
FACTOR = 3
FIRST_SEED = MAX_SEEDS

type Candidate = dict[str, Any]


@dataclass
class Search:
    """One row's search on one task."""

    row: Row
    #: Those still in the running. The defaults come first, and stay to the last round.
    candidates: list[Candidate]
    tried: int
    metric: str | None = None
    #: Each candidate's mean score in its last round; None if a fit failed or had no such score.
    scores: list[float | None] = dataclasses.field(default_factory=list)
    failure: str = ""

    def ranking(self) -> list[int]:
        """Best first. A tie goes to the defaults."""
        metric = self.metric or ""
        losses = [math.inf if x is None else metrics.loss(metric, x) for x in self.scores]
        return sorted(range(len(losses)), key=losses.__getitem__)

    def keep(self, places: int) -> None:
        best = [index for index in self.ranking() if index != 0][: places - 1]
        self.candidates = [self.candidates[index] for index in (0, *sorted(best))]

    def judge(self, trials: Sequence[Sequence[Record]], tune_by: str) -> None:
        """A model that lacks the task's metric is judged by the first general one that it has."""
        done = [trial for seeds in trials for trial in seeds]
        offered = (m for m in (tune_by, "nlpp", "r2") if any(m in trial.scores for trial in done))
        self.metric = metric = next(offered, None)
        self.failure = next((trial.reason for trial in done if trial.status == "failed"), "")
        self.scores = [
            statistics.fmean(trial.scores[metric] for trial in seeds)
            if metric and all(metric in trial.scores for trial in seeds)
            else None
            for seeds in trials
        ]


def tune(tasks: Any = (), models: Any = (), **options: Any) -> dict[str, dict[str, Any]]:
    """Do what `latentbench tune` does. Returns the chosen settings by task and row."""
    return search_all(TuneOptions(tasks=tasks, models=models, **options))[0]


def search_all(options: TuneOptions) -> tuple[dict[str, dict[str, Any]], bool]:
    """The choices, and whether failed fits left any search without one."""
    folder = settings.shipped_folder() if options.ship else options.settings
    chosen: dict[str, dict[str, Any]] = {}
    failed = searched = False
    with registry.plugins(options.plugins):
        plan = Plan(options, quick=options.quick)
        plan.prepare()
        for task in (name for name in plan.tasks if name not in plan.unavailable):
            searches = _searches(plan, task, options.candidates)
            if searches:
                searched = True
                files.check_writable(folder)
                _halve(plan, task, searches, options)
            for search in searches:
                if (choice := _conclude(search, task, folder, options)) is not None:
                    chosen.setdefault(task, {})[search.row.name] = choice
                failed |= choice is None and bool(search.failure)
    if not searched and not plan.unavailable:
        raise UsageError(
            "there is nothing to tune: give the model a class attribute such as "
            'grid = {"rate": (0.001, 0.01)}'
        )
    return chosen, failed


def schedule(candidates: int, budget: float) -> list[tuple[int, float]]:
    """Each round's places, and the share of the full training that its fits get."""
    places = [candidates]
    while places[-1] > FACTOR:
        places.append(math.ceil(places[-1] / FACTOR))
    return [(n, budget / FACTOR ** (len(places) - 1 - at)) for at, n in enumerate(places)]


def sample(grid: Mapping[str, Sequence[Any]], defaults: Candidate, count: int) -> list[Candidate]:
    """The defaults, then the whole grid or a seeded sample that uses each value about as often."""
    axes = {key: _distinct(grid[key]) for key in sorted(grid)}
    chosen = [{key: defaults[key] for key in axes}]
    size = math.prod(map(len, axes.values())) + any(defaults[k] not in axes[k] for k in axes)
    rng = random.Random(0)
    while (wanted := min(count, size) - len(chosen)) > 0:
        columns = []
        for values in axes.values():
            column = (rng.sample(values, len(values)) * wanted)[:wanted]
            columns.append(rng.sample(column, wanted))
        drawn = [dict(zip(axes, point, strict=True)) for point in zip(*columns, strict=True)]
        chosen = _distinct(chosen + drawn)
    return chosen


def _distinct(values: Sequence[Any]) -> list[Any]:
    return [value for at, value in enumerate(values) if value not in values[:at]]


def _searches(plan: Plan, name: str, count: int) -> list[Search]:
    task, dataset, searches = plan.tasks[name], None, []
    for row in plan.rows[name]:
        model = row.build(task, {})
        grid = getattr(model, "grid", {})
        if callable(grid):
            with isolation.undone():
                dataset = dataset or task.make_for_tuning(FIRST_SEED)
                grid = grid(pose(dataset, row.entry.role))
        axes = {}
        for key, values in {**grid, **task.grid.get(row.entry.name, {})}.items():
            if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
                raise UsageError(f"the grid of {row.name} needs a list of values for {key!r}")
            if key not in row.fixed(task):
                axes[key] = [settings.typed(row.entry, {key: value})[key] for value in values]
        if axes:
            candidates = sample(axes, settings.of(model), count)
            for candidate in candidates:
                row.build(task, candidate)
            searches.append(Search(row, candidates, tried=len(candidates)))
    return searches


def _halve(plan: Plan, task: str, searches: Sequence[Search], options: TuneOptions) -> None:
    rounds = schedule(options.candidates, options.share)
    for (_, share), (places, _) in zip(rounds, [*rounds[1:], (0, 0.0)], strict=True):
        # A round that would drop no candidate is not worth its fits.
        playing = [search for search in searches if len(search.candidates) > places]
        trials = [
            [_trial(plan, task, search.row, each, share, options) for each in search.candidates]
            for search in playing
        ]
        if playing:
            tell(f"Tuning on {task}, at {share:.3g} of the full training:")
            cells = [cell for search in trials for seeds in search for cell in seeds]
            found = iter(runner.complete(cells, options, {}))
            for search, entered in zip(playing, trials, strict=True):
                done = [[next(found) for _ in seeds] for seeds in entered]
                search.judge(done, plan.tasks[task].tune_by)
                if places:
                    search.keep(places)


def _trial(
    plan: Plan, task: str, row: Row, candidate: Candidate, share: float, options: TuneOptions
) -> list[Cell]:
    model = row.build(plan.tasks[task], candidate)
    blank, *parcels = plan.blank(task, row, model, share, seeds=options.seeds, budget="full")
    names = files.safe_name(task), files.safe_name(row.name), blank.fingerprint[:16]
    # Reports read `.json` files alone, so no trial can reach one.
    return [
        Cell(
            dataclasses.replace(blank, seed=seed),
            parcels[0],
            parcels[1],
            options.results.joinpath("tuning", *names, f"seed-{seed}.trial"),
            tuning=True,
        )
        for seed in range(FIRST_SEED, FIRST_SEED + options.seeds)
    ]


def _conclude(search: Search, task: str, folder: Path, options: TuneOptions) -> Candidate | None:
    best = search.ranking()[0]
    if (score := search.scores[best]) is None:
        reason = search.failure or "it has no score to tune by"
        tell(f"No choice for {search.row.name} on {task}: {reason}")
        return None
    choice = search.candidates[best]
    facts = {
        "metric": search.metric,
        "score": score,
        "score_of_defaults": search.scores[0],
        "candidates": options.candidates,
        "tried": search.tried,
        "budget": options.share,
        "seeds": options.seeds,
    }
    table = {
        # TOML has no null.
        "settings": {
            key: "none"
            if value is None
            else value
            if isinstance(value, float)
            else records.plain(value)
            for key, value in choice.items()
        },
        "search": {name: fact for name, fact in facts.items() if fact is not None},
    }
    path = settings.choices_file(folder, task)
    with files.locked(folder):
        tables = settings.read_choices(path) | {search.row.name: table}
        files.write_atomically(path, tomli_w.dumps(dict(sorted(tables.items()))).encode())
    spelt = " ".join(f"{key}={settings.spell(value)}" for key, value in choice.items())
    tell(f"Chose for {search.row.name} on {task}: {spelt} ({search.metric} {score:.4g}) in {path}")
    return choice
