"""Figures of scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import seaborn

from latentbench.report import tables
from latentbench.report.canvas import LINE_HEIGHT, Canvas, stretch_wide_range, text_width, wrap
from latentbench.report.formats import rounded
from latentbench.report.results import Entry, Estimate, Section

#: The most rows, and tasks, that one figure shows. The tables have them all.
MAX_ROWS, MAX_TASKS = 24, 20
LABELS = {
    "r2": "R²",
    "r2_angle": "R², angle",
    "r2_sin": "R², sine of the angle",
    "r2_velocity": "R², angular velocity",
    "r2_velocity_swinging": "R², velocity while swinging",
    "nlpp": "NLPP (nats per value)",
    "rmse": "RMSE (units of the data)",
    "coverage90": "coverage of the 90% band",
    "fit_cpu_s": "CPU time of a fit (s)",
}


class Panel(NamedTuple):
    title: str
    metric: str
    entries: Sequence[Entry]


def _rows_grid(canvas: Canvas, titles: Sequence[str], columns: int, width: float) -> list:
    """Panels side by side with a row for each title, the first on top."""
    titles = [wrap(title) for title in titles]
    lines = max(title.count("\n") + 1 for title in titles)
    height = max(0.6, (LINE_HEIGHT * (lines + 1) / 2 + 0.06) * len(titles))
    left = text_width(titles) + 0.2
    panels = canvas.grid(1, columns, panel=(width, height), gap=(0.35, 0), left=left)
    for axes in panels:
        axes.set_ylim(len(titles) - 0.5, -0.5)
        axes.set_yticks([])
        axes.hlines(range(len(titles)), 0, 1, "0.92", lw=0.6, transform=axes.get_yaxis_transform())
    panels[0].set_yticks(range(len(titles)), titles)
    return panels


def dots(canvas: Canvas, panels: Sequence[Panel], span: Sequence[float] = ()) -> None:
    """Means with standard errors, each seed as a dot, and floors and ceiling as lines."""
    shown = [e for panel in panels for e in panel.entries if e.values(panel.metric) or e.failed]
    models = [entry for entry in shown if entry.role == "model"] or shown
    labels = list(dict.fromkeys(entry.label for entry in models))[:MAX_ROWS]
    if not labels:
        return
    canvas.explain(shown)
    marks = {
        label: dict.fromkeys("".join(e.marks for e in models if e.label == label))
        for label in labels
    }
    titles = [f"{label} {''.join(marks[label])}".strip() for label in labels]
    grid = _rows_grid(canvas, titles, len(panels), 2.6 if len(panels) == 1 else 1.7)
    for axes, (title, metric, entries) in zip(grid, panels, strict=True):
        axes.set(title=wrap(title), xlabel=wrap(LABELS.get(metric, metric)))
        axes.update_datalim([(x, 0) for x in span])
        spread = list(span)
        for entry in entries:
            values, (mean, se, n) = list(entry.values(metric).values()), entry.estimate(metric)
            if entry.label in labels:
                row = labels.index(entry.label)
                seeds = np.full(n, row + 0.28)
                axes.plot(values, seeds, ".", color=canvas.colour(entry), ms=3.5, mew=0, alpha=0.8)
                axes.plot([mean - se, mean + se], [row, row], color=canvas.colour(entry), lw=1.5)
                axes.plot(mean, row, **canvas.marker(entry))
                if short := entry.shortfall(metric):
                    across = axes.get_yaxis_transform()
                    axes.text(0.02, row - 0.14, short, size=6, va="bottom", transform=across)
                spread += values
            elif n and entry.role != "model":
                style = canvas.key(f"{entry.title(metric)} ({entry.role})", **canvas.style(entry))
                axes.plot([mean, mean], [-0.5, len(labels)], lw=0.9, zorder=1.5, **style)
                spread.append(mean)
        if spread and not span:
            stretch_wide_range(canvas, axes, "x", spread)


def matrix(canvas: Canvas, sections: Sequence[Section]) -> None:
    """The headline scores, shaded by their rank within each task."""
    sections = sections[:MAX_TASKS]
    rows = dict(list(tables.rows_of(sections).items())[:MAX_ROWS])
    losses = np.full((len(rows), len(sections)), np.nan)
    texts = np.full(losses.shape, "", dtype=object)
    for i, by_task in enumerate(rows.values()):
        for j, section in enumerate(sections):
            if entry := by_task.get(section.name):
                mean, _, n = entry.estimate(section.headline)
                if n:
                    losses[i, j] = entry.loss(section.headline)
                    short = f"\n{n}/{entry.asked} seeds" if n < entry.asked else ""
                    texts[i, j] = rounded(Estimate(mean, np.nan, n)) + entry.marks + short
                elif entry.failed:
                    texts[i, j] = "failed"
                canvas.explain([entry])
    titles = [wrap(label) for label in rows]
    columns = [
        f"{wrap(s.name, 12).replace('-', '-' + chr(10), len(s.name) > 10)}" for s in sections
    ]
    columns = [f"{name}\n{wrap(s.headline, 12)}" for name, s in zip(columns, sections, strict=True)]
    cell = max(0.62, 0.85 * text_width([*columns, *texts.ravel()]) + 0.08)
    head = LINE_HEIGHT * max(column.count("\n") + 1 for column in columns)
    size = (cell * len(sections), 0.3 * len(rows))
    (axes,) = canvas.grid(1, 1, panel=size, left=text_width(titles) + 0.2, top=head, bottom=0.1)
    ranks = pd.DataFrame(losses).rank(ascending=False)
    shade = ((ranks - 0.5) / ranks.count()).to_numpy()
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
    (axes,) = _rows_grid(canvas, tables.ranked_titles(ranking, sections), 1, 3.2)
    for place, row in enumerate(ranking.itertuples()):
        entries = list(rows[row.Index].values())
        canvas.explain(entries)
        axes.plot([row.low, row.high], [place, place], color=canvas.colour(entries[0]), lw=1.5)
        axes.plot(row.win_rate, place, **canvas.marker(entries[0]))
    axes.set(xlim=(-0.03, 1.03), xticks=[0, 0.5, 1], xlabel="win rate, with its 95% interval")


def against_time(canvas: Canvas, sections: Sequence[Section]) -> None:
    """Each task's headline score against the CPU time of a fit."""
    sections = [s for s in sections if s.scored_metrics and s.headline != "fit_cpu_s"][:MAX_TASKS]
    timed = {
        section: [
            entry
            for entry in section.ranked(section.headline)
            if entry.values(section.headline) and entry.values("fit_cpu_s")
        ][:MAX_ROWS]
        for section in sections
    }
    timed = {section: entries for section, entries in timed.items() if entries}
    if not timed:
        return
    rows = tables.rows_of(list(timed))
    used = {entry.label for entries in timed.values() for entry in entries}
    for label in [label for label in rows if label in used][:MAX_ROWS]:
        entry = next(iter(rows[label].values()))
        canvas.key(
            label,
            **(
                {"linestyle": "", **canvas.marker(entry)}
                if entry.role == "model"
                else canvas.style(entry)
            ),
        )
    columns = min(4, len(timed))
    grid = canvas.grid(
        -(-len(timed) // columns), columns, panel=(1.6, 1.2), gap=(0.75, 0.7), count=len(timed)
    )
    for axes, (section, entries) in zip(grid, timed.items(), strict=True):
        canvas.explain(entries)
        scores = []
        for entry in entries:
            (score, se, n), time = (
                entry.estimate(section.headline),
                entry.estimate("fit_cpu_s").mean,
            )
            scores.append(score)
            if entry.role != "model":
                axes.axhline(score, lw=0.9, zorder=1, **canvas.style(entry))
                continue
            time = max(time, 1e-3)
            axes.plot([time, time], [score - se, score + se], color=canvas.colour(entry))
            axes.plot(time, score, **canvas.marker(entry))
            if note := entry.marks + (f" {n}/{entry.asked}" if n < entry.asked else ""):
                axes.annotate(note, (time, score), (3, 1), textcoords="offset points", size=6)
        ylabel = wrap(LABELS.get(section.headline, section.headline), 22)
        axes.set(
            title=wrap(section.name, 28), xscale="log", xlabel=LABELS["fit_cpu_s"], ylabel=ylabel
        )
        axes.margins(0.12)
        canvas.log_ticks(axes.xaxis)
        stretch_wide_range(canvas, axes, "y", scores)
