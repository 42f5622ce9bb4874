"""Figures of scores."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import seaborn
from matplotlib.axes import Axes

from latentbench.report import tables
from latentbench.report.canvas import LINE_HEIGHT, Canvas, stretch_wide_range, text_width, wrap
from latentbench.report.formats import rounded
from latentbench.report.results import Entry, Section, by_hardware

#: The most rows, and tasks, that figures show. The tables have them all.
MAX_ROWS, MAX_TASKS = 24, 20
LABELS = {
    "r2": "R²",
    "r2_angle": "R², angle",
    "r2_sin": "R², sine of the angle",
    "r2_velocity": "R², angular velocity",
    "r2_velocity_swinging": "R², velocity while swinging",
    "nlpp": "NLPP (nats per value)",
    "rmse": "RMSE (units of the data)",
    "nrmse": "scale-free RMSE",
    "nlpp_scaled": "scale-free NLPP (nats)",
    "coverage90": "coverage of the 90% band",
    "fit_cpu_s": "CPU time of a fit (s)",
}
_RING: dict[str, Any] = {"ls": "", "marker": "o", "ms": 8.5, "mfc": "none", "mec": "k", "mew": 0.4}


class Panel(NamedTuple):
    title: str
    metric: str
    entries: Sequence[Entry]


def _rows_grid(
    canvas: Canvas, titles: Sequence[str], columns: int, width: float, right: float = 0.45
) -> list[Axes]:
    """Panels side by side with a row for each title, the first on top."""
    titles = [wrap(title) for title in titles]
    lines = max(title.count("\n") + 1 for title in titles)
    height = max(0.6, (LINE_HEIGHT * (lines + 1) / 2 + 0.06) * len(titles))
    left = max(0.4, text_width(titles) + 0.2)
    panels = canvas.grid(1, columns, panel=(width, height), gap=(0.45, 0), left=left, right=right)
    for axes in panels:
        axes.set_ylim(len(titles) - 0.5, -0.5)
        axes.set_yticks([])
        axes.hlines(range(len(titles)), 0, 1, "0.92", lw=0.6, transform=axes.get_yaxis_transform())
    panels[0].set_yticks(range(len(titles)), titles)
    return panels


def _beside(axes: Axes, row: int, note: str) -> None:
    axes.text(1.01, row, note, size=7, va="center", transform=axes.get_yaxis_transform())


def dots(canvas: Canvas, panels: Sequence[Panel], span: Sequence[float] = ()) -> None:
    """Means with standard errors, each seed as a dot, and floors and ceiling as lines."""
    shown = [e for panel in panels for e in panel.entries if e.values(panel.metric) or e.failed]
    models = [entry for entry in shown if entry.role == "model"] or shown
    labels = list(dict.fromkeys(entry.label for entry in models))[:MAX_ROWS]
    if not labels:
        return
    grid = _rows_grid(canvas, labels, len(panels), 2.6 if len(panels) == 1 else 1.7)
    for axes, (title, metric, entries) in zip(grid, panels, strict=True):
        axes.set(title=wrap(title), xlabel=wrap(LABELS.get(metric, metric)))
        axes.update_datalim([(x, 0) for x in span])
        spread = []
        for entry in entries:
            values, (mean, se, n) = list(entry.values(metric).values()), entry.estimate(metric)
            if entry.label in labels:
                row, colour = labels.index(entry.label), canvas.colour(entry)
                axes.plot(values, np.full(n, row + 0.28), ".", color=colour, ms=4, mew=0)
                axes.plot([mean - se, mean + se], [row, row], color=colour, lw=1.5)
                axes.plot(mean, row, **canvas.marker(entry))
                if note := canvas.note(entry, metric):
                    _beside(axes, row, note)
                spread += values
            elif n and entry.role != "model":
                name = f"{canvas.name(entry, metric)} ({entry.role})"
                style = canvas.key(name, **canvas.style(entry))
                axes.plot([mean, mean], [-0.5, len(labels)], lw=0.9, zorder=1.5, **style)
                spread.append(mean)
        stretch_wide_range(canvas, axes, "x", spread, metric)


def shades(section: Section) -> dict[Entry, float]:
    """From 0, for an R² of 0 or else for the worst floor's score, to 1 for the best score.

    Ranks would shade a tie, or a task that nobody solves, as if it were a contest.
    """
    metric = section.headline
    losses = {entry: entry.loss(metric) for entry in section.entries if entry.values(metric)}
    floors = [loss for entry, loss in losses.items() if entry.role == "floor"]
    worst, best = max(floors or losses.values(), default=0), min(losses.values(), default=0)
    if metric.startswith("r2"):
        worst, best = 0, -1
    return {
        entry: float(np.clip((worst - loss) / ((worst - best) or 1), 0, 1))
        for entry, loss in losses.items()
    }


def _brief(canvas: Canvas, entry: Entry, metric: str) -> str:
    """The mean, to the digits that its error supports but no more than three, and its marks."""
    estimate, note = entry.estimate(metric), canvas.note(entry, metric)
    if not estimate.n:
        return "n/a" if entry.absence(metric)[0] == "not-applicable" else note
    mean = min((rounded(e).split()[0] for e in (estimate, estimate._replace(se=np.nan))), key=len)
    return f"{mean}\n{note}" if len(note) > 1 else f"{mean}{note}"


def matrix(canvas: Canvas, sections: Sequence[Section]) -> None:
    """The headline scores, shaded."""
    sections = sections[:MAX_TASKS]
    rows = dict(list(tables.rows_of(sections).items())[:MAX_ROWS])
    shade = np.full((len(rows), len(sections)), np.nan)
    texts = np.full(shade.shape, "", dtype=object)
    for j, section in enumerate(sections):
        by_entry = shades(section)
        for i, by_task in enumerate(rows.values()):
            if entry := by_task.get(section.name):
                shade[i, j] = by_entry.get(entry, np.nan)
                texts[i, j] = _brief(canvas, entry, section.headline)
    titles = [wrap(label) for label in rows]
    columns = [
        "\n".join([*textwrap.wrap(section.name, 11, max_lines=3), wrap(section.headline, 12)])
        for section in sections
    ]
    cell = max(0.62, 0.85 * text_width([*columns, *texts.ravel()]) + 0.08)
    head = LINE_HEIGHT * max(column.count("\n") + 1 for column in columns)
    size = (cell * len(sections), 0.3 * len(rows))
    (axes,) = canvas.grid(1, 1, panel=size, left=text_width(titles) + 0.2, top=head, bottom=0.1)
    colours = seaborn.light_palette("#1B5E9B", as_cmap=True)
    axes.pcolormesh(shade, cmap=colours, vmin=0, vmax=1, edgecolors="white", lw=1)
    for (i, j), text in np.ndenumerate(texts):
        ink = "white" if shade[i, j] > 0.65 else "black"
        axes.text(j + 0.5, i + 0.5, text, ha="center", va="center", size=6.5, color=ink)
    axes.set_xticks(np.arange(len(sections)) + 0.5, columns, size=6.5)
    axes.set_yticks(np.arange(len(rows)) + 0.5, titles)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()


def ranks(canvas: Canvas, ranking: pd.DataFrame, sections: Sequence[Section]) -> None:
    ranking, rows = ranking[:MAX_ROWS], tables.rows_of(sections)
    (axes,) = _rows_grid(canvas, tables.ranked_titles(ranking, sections), 1, 3.2, right=1.1)
    for place, row in enumerate(ranking.itertuples()):
        entries = list(rows[row.Index].values())
        canvas.explain(entries)
        axes.plot([row.low, row.high], [place, place], color=canvas.colour(entries[0]), lw=1.5)
        axes.plot(row.win_rate, place, **canvas.marker(entries[0]))
        if row.tasks < (most := ranking.tasks.max()):
            _beside(axes, place, f"on {row.tasks} of {most} tasks")
    label = "win rate, with its 95% interval" if ranking.low.notna().any() else "win rate"
    axes.set(xlim=(-0.03, 1.03), xticks=[0, 0.5, 1], xlabel=label)


def against_time(canvas: Canvas, sections: Sequence[Section]) -> None:
    """Each task's headline score against the CPU time of a fit."""

    def timed(section: Section) -> list[Entry]:
        metric = section.headline
        found = [e for e in section.ranked(metric) if e.values(metric) and e.values("fit_cpu_s")]
        return sorted(found[:MAX_ROWS], key=section.entries.index)

    panels = [(section, timed(section)) for section in sections]
    panels = [(s, entries) for s, entries in panels if any(e.role == "model" for e in entries)]
    if not (panels := panels[:MAX_TASKS]):
        return
    points = [entry for _, entries in panels for entry in entries if entry.role == "model"]
    usual = next(iter(by_hardware(points)))
    count, columns = len(panels), min(4, len(panels))
    size = (1.6, 1.2) if count > 2 else (2.8, 2.0)
    grid = canvas.grid(-(-count // columns), columns, panel=size, gap=(0.75, 0.7), count=count)
    for axes, (section, entries) in zip(grid, panels, strict=True):
        metric, scores = section.headline, []
        for entry in entries:
            score, se, _ = entry.estimate(metric)
            scores.append(score)
            if entry.role != "model":
                axes.axhline(score, lw=0.9, zorder=1, **canvas.line(entry))
                continue
            time = max(entry.estimate("fit_cpu_s").mean, 1e-3)
            axes.plot([time, time], [score - se, score + se], color=canvas.colour(entry))
            style = canvas.key(entry.label, linestyle="", **canvas.marker(entry))
            # Most fits have the mark †, which as text would bury the points.
            improving = entry.flags["still_improving"]
            axes.plot(time, score, **style | ({"marker": ">"} if improving else {}))
            if entry.hardware != usual:
                axes.plot(time, score, **_RING)
            if note := canvas.note(entry, metric).removeprefix("†"):
                axes.annotate(note, (time, score), (3, 1), textcoords="offset points", size=6)
        axes.set(title=wrap(section.name, 28), xscale="log", xlabel=LABELS["fit_cpu_s"])
        axes.set_ylabel(wrap(LABELS.get(metric, metric), 22))
        axes.margins(0.12)
        canvas.log_ticks(axes.xaxis)
        stretch_wide_range(canvas, axes, "y", scores, metric)
    if any(entry.flags["still_improving"] for entry in points):
        canvas.key("any model marked †", linestyle="", marker=">", ms=5, color="0.5")
    if any(entry.hardware != usual for entry in points):
        canvas.key("timed on other hardware", **_RING)
