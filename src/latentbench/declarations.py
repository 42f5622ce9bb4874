"""What a task tells the report: its paper's claims, published numbers and figures.

Tasks that declare a claim, table or figure of one name each add their part to it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latentbench.report.canvas import Canvas
    from latentbench.report.results import Entry


@dataclass(frozen=True)
class Decodes:
    """The model's best mean R² is 0.7 or more; if that is not `expected`, 0.4 or less."""

    model: str
    metrics: tuple[str, ...]
    expected: bool = True


@dataclass(frozen=True)
class NearOne:
    """The model's mean R² is 0.95 or more."""

    model: str


@dataclass(frozen=True)
class Comparable:
    """The model's mean R² is within 0.02 of the best of the others'."""

    model: str
    others: tuple[str, ...]


@dataclass(frozen=True)
class Beats:
    """The model is better than the other by a one-sided t-test, paired by seed, at p < 0.05."""

    model: str
    other: str
    metric: str


@dataclass(frozen=True)
class Grows:
    """Beyond a fixed part, the model's cost grows as T to this power, give or take a half."""

    model: str
    power: int


Check = Decodes | NearOne | Comparable | Beats | Grows


@dataclass(frozen=True)
class Claim:
    """It is reproduced if every check holds."""

    paper: str
    text: str
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class Published:
    """One column of a table that sets others' `numbers` beside our `metrics`."""

    table: str
    caption: str
    column: str
    numbers: Mapping[str, float]
    metrics: tuple[str, ...]


@dataclass(frozen=True)
class ScoreFigure:
    """A panel for each metric, with the scores of the task's suite."""

    name: str
    caption: str
    metrics: tuple[str, ...]
    #: A range that the axis shows at least.
    span: tuple[float, ...] = ()


@dataclass(frozen=True)
class OwnFigure:
    """A figure that `draw` makes from the task's entries. One with no axes is left out."""

    name: str
    caption: str
    draw: Callable[[Canvas, Sequence[Entry]], None]
    #: Such a figure is drawn only where the data is present, and is never published.
    shows_outside_data: bool = False
