"""Which figures a report holds, with their captions."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib.style
import pandas as pd

from latentbench.declarations import ScoreFigure
from latentbench.files import safe_name
from latentbench.report import score_plots, tables, trace_plots
from latentbench.report.canvas import DPI, STYLE, Canvas, palette
from latentbench.report.results import TIMINGS, Section
from latentbench.report.score_plots import Panel

DOTS = (
    "Large dots are means with one standard error, small dots are seeds, and lines are the floors "
    "and the ceiling."
)


class Plan(NamedTuple):
    #: The task under which it stands; None for the overview.
    task: str | None
    name: str
    caption: str
    draw: Callable[[Canvas], None]


class Picture(NamedTuple):
    task: str | None
    name: str
    caption: str
    #: In inches.
    size: tuple[float, float]
    files: dict[str, bytes]


def draw_all(sections: Sequence[Section], ranking: pd.DataFrame, *, public: bool) -> list[Picture]:
    """A `public` report shows no outside data."""
    colours = palette(entry for section in sections for entry in section.entries)
    plans = [*_overview(sections, ranking), *_papers_scores(sections)]
    for section in sections[: score_plots.MAX_TASKS]:
        plans += _of_task(section, public)
    # Publishers refuse Type 3 fonts, but embedding TrueType doubles a figure's cost. It is for the
    # overview and the papers' figures.
    declared = {safe_name(f.name) for s in sections if s.task for f in s.task.figures}
    pictures = []
    with (
        matplotlib.style.context(["default", STYLE, {"figure.dpi": DPI}]),
        warnings.catch_warnings(),
    ):
        # A name in a script that the font lacks is still right in the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for task, name, caption, draw in plans:
            canvas = Canvas(colours)
            draw(canvas)
            if canvas.figure.axes:
                matplotlib.rcParams["pdf.fonttype"] = 42 if task is None or name in declared else 3
                files = canvas.render()
                width, height = canvas.figure.get_size_inches()
                pictures.append(Picture(task, name, caption, (width, height), files))
    return pictures


def _overview(sections: Sequence[Section], ranking: pd.DataFrame) -> Iterator[Plan]:
    if len(sections) > 1:
        caption = (
            "The mean of each task's headline metric. Darker is better: R² is shaded from 0 to 1, "
            "and any other score from the worst floor's to the best."
        )
        yield Plan(None, "matrix", caption, partial(score_plots.matrix, sections=sections))
    if len(ranking) > 1:
        draw = partial(score_plots.ranks, ranking=ranking, sections=sections)
        yield Plan(None, "ranking", "The ranking over tasks, by win rate.", draw)
    hardware = tables.hardware(entry for section in sections for entry in section.entries)
    caption = f"Each task's headline metric against the CPU time of a fit. {hardware}"
    yield Plan(
        None, "score-against-time", caption, partial(score_plots.against_time, sections=sections)
    )


def _papers_scores(sections: Sequence[Section]) -> Iterator[Plan]:
    parts: dict[str, list[tuple[Section, ScoreFigure]]] = defaultdict(list)
    for section in sections:
        for figure in section.task.figures if section.task else ():
            if isinstance(figure, ScoreFigure):
                parts[figure.name].append((section, figure))
    for name, group in parts.items():
        panels = [
            Panel(section.name, metric, [e for e in section.entries if section.in_suite(e)])
            for section, figure in group
            for metric in figure.metrics
            if metric in section.scored_metrics
        ]
        section, figure = group[0]
        draw = partial(score_plots.dots, panels=panels, span=figure.span)
        yield Plan(section.name, safe_name(name), f"{figure.caption} {DOTS}", draw)


def _of_task(section: Section, public: bool) -> Iterator[Plan]:
    task, stem = section.task, safe_name(section.name)
    outside_data = not public and task is not None and task.outside_data and task.has_data()
    for own in task.figures if task else ():
        if not isinstance(own, ScoreFigure) and (outside_data or not own.shows_outside_data):
            draw = partial(lambda own, canvas: own.draw(canvas, section.entries), own)
            yield Plan(section.name, safe_name(own.name), own.caption, draw)
    # Where there are scale-free scores, the loudest channel would decide the plain ones.
    pair = ("nlpp_scaled", "nrmse") if "nrmse" in section.scored_metrics else ("nlpp", "rmse")
    usual = [section.headline, *pair, "r2", *section.scored_metrics]
    metrics = [m for m in dict.fromkeys(usual) if m in section.scored_metrics and m not in TIMINGS]
    ranked = section.ranked(section.headline)
    panels = [Panel(section.name if i == 0 else "", m, ranked) for i, m in enumerate(metrics[:3])]
    plans = {
        "scores": (f"Scores, best row first. {DOTS}", partial(score_plots.dots, panels=panels)),
        "forecasts": (
            "Forecasts of test data against what happened, for one seed.",
            partial(trace_plots.forecasts, section=section, outside_data=outside_data),
        ),
        "horizon": (
            "Error and coverage against the horizon, as means over seeds. Coverage should be 0.9.",
            partial(trace_plots.horizon, section=section),
        ),
        "latents": (
            "The smoothed latents of one test sequence; where the truth is known, mapped to it by "
            "the regression behind R².",
            partial(trace_plots.latents, section=section),
        ),
        "training": (
            "Each model's own loss (minus its bound) during training, with a line for each seed.",
            partial(trace_plots.curves, section=section),
        ),
    }
    for kind, (caption, plot) in plans.items():
        yield Plan(section.name, f"{stem}-{kind}", caption, plot)
