"""Figures of what records keep beside their scores: forecasts, latents and training curves."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from latentbench import artefacts
from latentbench.report.canvas import LINE_HEIGHT, Canvas, stretch_wide_range, wrap
from latentbench.report.results import Entry, Section
from latentbench.report.score_plots import LABELS, MAX_ROWS

CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    "train": ("training (in colour)", {"color": "0.5", "linewidth": 1.2}),
    "validation": ("validation", {"color": "black", "linewidth": 0.7, "linestyle": "--"}),
}


def _array(line: Sequence[float | None]) -> np.ndarray:
    return np.array(line, dtype=float)


def featured(
    section: Section, metric: str, limit: int, kept: Callable[[Entry], Mapping[int, Any]]
) -> tuple[int, dict[Entry, Any]]:
    """One seed, and what a few entries kept of it: the user's, then the suite's, then the best."""
    found = {entry: kept(entry) for entry in section.ranked(metric)}
    seeds = Counter(seed for by_seed in found.values() for seed in by_seed)
    seed = max(sorted(seeds), key=seeds.__getitem__, default=0)

    def priority(entry: Entry) -> tuple[bool, ...]:
        outsider = not section.in_suite(entry)
        return entry.role == "ceiling", not entry.own, outsider or entry.role != "model", outsider

    entries = sorted((entry for entry in found if seed in found[entry]), key=priority)
    # They are drawn against one truth, so they must have had the same data.
    data = {entry: entry.scored[seed].data_fingerprint for entry in entries}
    chosen = [entry for entry in entries if data[entry] == data[entries[0]]][:limit]
    return seed, {entry: found[entry][seed] for entry in section.entries if entry in chosen}


def _titled_grid(canvas: Canvas, entries: Sequence[Entry], rows: int, **layout: Any) -> np.ndarray:
    """A column for each entry."""
    titles = [wrap(canvas.name(entry), 27) for entry in entries]
    top = 0.1 + LINE_HEIGHT * max(title.count("\n") + 1 for title in titles)
    grid = canvas.grid(rows, len(entries), top=top, **layout)
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(title)
    return np.array(grid).reshape(rows, len(entries))


def forecasts(canvas: Canvas, section: Section, *, outside_data: bool) -> None:
    """`outside_data` says whether observations that the records lack may be read from the task."""
    seed, kept = featured(section, "nlpp", 5, lambda entry: entry.artefacts("forecasts"))
    if not kept:
        return
    panels = next(iter(kept.values()))
    # Two panels give the idea, unless each is a channel that has a name of its own.
    if len({panel["name"] for panel in panels if not panel["name"].startswith("output ")}) < 2:
        panels = panels[:2]
    if "observed" not in panels[0]:
        if not (outside_data and section.task):
            return
        data = section.task.make(seed).test.data
        panels = [panel | artefacts.observed_around(data, panel) for panel in panels]

    def place(panel: Mapping[str, Any]) -> tuple[int, int, int]:
        return panel["sequence"], panel["start"], panel["channel"]

    grid = _titled_grid(
        canvas, list(kept), len(panels), panel=(1.65, 0.95), gap=(0.2, 0.27), left=0.9
    )
    truth = canvas.key("observed", marker=".", markersize=2.5, color="black", linewidth=0.6)
    canvas.key("forecast, with its 90% band", color="0.5", linewidth=1.5)
    for row, panel in zip(grid, panels, strict=True):
        observed = _array(panel["observed"])
        for axes, (entry, own) in zip(row, kept.items(), strict=True):
            axes.plot(panel["first"] + np.arange(len(observed)), observed, zorder=3, **truth)
            for line in (each for each in own if place(each) == place(panel)):
                steps, colour = line["start"] + np.arange(len(line["mean"])), canvas.colour(entry)
                axes.fill_between(
                    steps, line["lower"], line["upper"], color=colour, alpha=0.3, lw=0
                )
                axes.plot(steps, line["mean"], color=colour, lw=1.3, zorder=4)
        # The same range for all, and one that no wild forecast can stretch without bound.
        limits = np.array([axes.get_ylim() for axes in row])
        low, high = limits[:, 0].min(), limits[:, 1].max()
        if reach := np.ptp(known) if (known := observed[~np.isnan(observed)]).size else 0:
            low, high = max(low, known.min() - 3 * reach), min(high, known.max() + 3 * reach)
        for axes in row:
            axes.set_ylim(low, high)
        for axes in row[1:]:
            axes.set_yticks([])
        row[0].set_ylabel(wrap(panel["name"], 17))
    for row, panel in zip(grid[:-1], panels, strict=False):
        for axes in row if place(panel)[:2] == place(panels[-1])[:2] else ():
            axes.set_xticks([])
    for axes in grid[-1]:
        axes.set_xlabel("step")


def horizon(canvas: Canvas, section: Section) -> None:
    entries = [entry for entry in section.ranked("rmse") if entry.artefacts("horizon")][:MAX_ROWS]
    if not entries:
        return
    error, coverage = canvas.grid(1, 2, panel=(2.7, 1.7))
    for axes, metric in ((error, "rmse"), (coverage, "coverage90")):
        drawn: list[float] = []
        for entry in sorted(entries, key=section.entries.index):
            lines = [kept[metric] for kept in entry.artefacts("horizon").values()]
            line = np.mean([_array(each) for each in lines if len(each) == len(lines[0])], axis=0)
            dot = "." if len(line) == 1 else ""
            axes.plot(1 + np.arange(len(line)), line, marker=dot, **canvas.line(entry))
            drawn += line[~np.isnan(line)].tolist()
        axes.set(xlabel="steps ahead", ylabel=LABELS[metric])
        axes.locator_params("x", integer=True, nbins=5)
        stretch_wide_range(canvas, axes, "y", drawn, metric)
    error.set_title(wrap(section.name))
    coverage.axhline(0.9, color="0.88", lw=4, zorder=0)
    coverage.set(ylim=(0, 1.03), yticks=[0, 0.5, 0.9])


def latents(canvas: Canvas, section: Section) -> None:
    _, kept = featured(section, section.headline, 6, lambda entry: entry.artefacts("latents"))
    if not kept:
        return
    panels = max(kept.values(), key=len)
    if "truth" not in panels[0]:
        _own_coordinates(canvas, kept, len(panels))
        return
    columns = min(2, len(panels))
    size = (2.8 if columns == 2 else 5.5, 1.4)
    grid = canvas.grid(
        -(-len(panels) // columns), columns, panel=size, gap=(0.75, 0.5), count=len(panels)
    )
    for number, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        axes.plot(_array(panel["truth"]), **canvas.key("truth", color="0.75", linewidth=3.5))
        for entry, own in kept.items():
            axes.plot(_array(own[number]["decoded"]), lw=0.9, **canvas.line(entry))
        axes.set(xlabel="step", ylabel=wrap(panel["name"], 25))


def _own_coordinates(canvas: Canvas, kept: Mapping[Entry, Any], rows: int) -> None:
    """With no truth to decode, each model's latents stand in a column of their own."""
    entries = list(kept)[:4]
    grid = _titled_grid(canvas, entries, rows, panel=(1.6, 0.7), gap=(0.55, 0.15), left=0.9)
    for column, entry in zip(grid.T, entries, strict=True):
        for axes, panel in zip(column, kept[entry], strict=False):
            axes.plot(_array(panel["decoded"]), color=canvas.colour(entry), lw=0.9)
        for axes in column[:-1]:
            axes.set_xticks([])
        column[-1].set_xlabel("step")
    for axes, panel in zip(grid[:, 0], max(kept.values(), key=len), strict=True):
        axes.set_ylabel(wrap(panel["name"], 12))


def curves(canvas: Canvas, section: Section) -> None:
    """Each model has a loss of its own, so each has a panel of its own."""

    def kept(entry: Entry) -> dict[int, Any]:
        return {
            seed: record.curves
            for seed, record in entry.scored.items()
            if sum(loss is not None for loss in record.curves.get("train", ())) > 1
        }

    _, chosen = featured(section, section.headline, 6, kept)
    entries = [e for e in chosen if e.own or (section.in_suite(e) and e.role == "model")]
    if not (entries := entries or list(chosen)):
        return
    for axes, entry in zip(canvas.small_multiples(entries, (1.55, 1.0)), entries, strict=True):
        late = []
        for curve in list(kept(entry).values())[:5]:
            for name, (label, style) in CURVES.items():
                steps, loss = _array(curve["step"]), _array(curve.get(name, ()))
                if (known := np.isfinite(loss)).any():
                    (line,) = axes.plot(steps[known], loss[known], **canvas.key(label, **style))
                    if name == "train":
                        line.set_color(canvas.colour(entry))
                    late += loss[known][known.sum() // 10 :].tolist()
        # The first steps' losses would dwarf the part that shows whether a fit has converged.
        if spread := np.ptp(late):
            axes.set_ylim(min(late) - 0.08 * spread, max(late) + 0.3 * spread)
        axes.set(xlabel="training step", ylabel="loss")
