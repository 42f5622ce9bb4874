"""One figure in the report's style.

Margins are worked out here, in inches, since a layout engine would draw each figure twice more.
"""

import io
import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import seaborn
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from latentbench.report.results import Entry
from latentbench.report.tables import FEWER_SEEDS, key_to_marks

FONT_SIZE, LINE_HEIGHT, DPI = 8, 0.16, 150
STYLE = seaborn.axes_style("ticks") | {
    "font.family": "DejaVu Sans",
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE,
    "axes.titley": 1.0,
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 5),
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "text.hinting": "none",
    "lines.linewidth": 1.1,
    "image.cmap": "gray",
    # Names come from users, and a dollar sign in one is no formula.
    "text.parse_math": False,
}
#: Paul Tol's muted scheme, which colour-blind readers can tell apart, and greys for references.
COLOURS = {
    "rp-lds": "#332288",
    "svae": "#88CCEE",
    "dkf": "#44AA99",
    "dkf-mf": "#DDCC77",
    "dkf-cnn": "#AA4499",
    "gpssm-factorised-linear": "#999933",
    "gpssm-factorised-nonlinear": "#CC6677",
    "gpssm-cubic": "#117733",
    "vcdt": "#882255",
    "pca": "#999999",
    "persistence": "#777777",
    "linear-ssm": "#555555",
    "oracle": "#000000",
}
DASHES = {"pca": (0, (1, 1.5)), "persistence": (0, (5, 1.5, 1, 1.5)), "linear-ssm": (0, (4, 2))}
#: His vibrant scheme, for everyone else's models.
OTHER_COLOURS = ("#EE7733", "#0077BB", "#CC3311", "#009988", "#EE3377", "#33BBEE")


def palette(entries: Iterable[Entry]) -> dict[str, str]:
    """A colour for each model. Another's follows from its name, unless that one is taken."""
    colours = dict(COLOURS)
    for name in sorted({entry.model.partition("[")[0] for entry in entries} - colours.keys()):
        choices = np.roll(OTHER_COLOURS, zlib.crc32(name.encode())).tolist()
        colours[name] = next((c for c in choices if c not in colours.values()), choices[0])
    return colours


def wrap(text: str, width: int = 34) -> str:
    """At most three lines, broken after a comma where there are no spaces."""
    spaced = text.replace(",", ",\N{ZERO WIDTH SPACE} ")
    lines = textwrap.wrap(spaced, width, max_lines=3, placeholder="…", break_on_hyphens=False)
    return "\n".join(lines).replace("\N{ZERO WIDTH SPACE} ", "").replace("\N{ZERO WIDTH SPACE}", "")


def text_width(texts: Iterable[str]) -> float:
    """Of the widest line, in inches."""
    measure = RendererAgg(1, 1, DPI).get_text_width_height_descent
    lines = (line for text in texts for line in text.splitlines())
    return max((measure(line, FontProperties(), False)[0] for line in lines), default=0) / DPI


class Canvas:
    """Lays out panels, keeps each model's colour, and explains the marks on the names it shows."""

    def __init__(self, colours: Mapping[str, str]) -> None:
        self.figure = Figure(dpi=DPI)
        self._colours = colours
        self._named: list[Entry] = []
        self._legend: dict[str, dict[str, Any]] = {}
        self._panels: list[tuple[Axes, tuple[float, float, float, float]]] = []
        self._size = (0.0, 0.0)
        self._short = False

    def grid(
        self,
        rows: int,
        columns: int,
        *,
        panel: tuple[float, float] = (2.0, 1.4),
        gap: tuple[float, float] = (0.75, 0.6),
        left: float = 0.75,
        right: float = 0.25,
        top: float = 0.25,
        bottom: float = 0.45,
        count: int | None = None,
        **options: Any,
    ) -> list[Any]:
        """The first `count` panels of a grid, row by row. Sizes are in inches."""
        (width, height), (across, down) = panel, gap
        self._size = (
            left + columns * (width + across) - across + right,
            top + rows * (height + down) - down + bottom,
        )
        for number in range(count or rows * columns):
            row, column = divmod(number, columns)
            axes = self.figure.add_axes((0, 0, 1, 1), **options)
            axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
            # A fixed place saves measuring every tick label.
            axes.xaxis.set_label_coords(0.5, -0.24 / height)
            corner = (left + column * (width + across), bottom + (rows - 1 - row) * (height + down))
            self._panels.append((axes, (*corner, width, height)))
        return [axes for axes, _ in self._panels]

    def small_multiples(self, entries: Sequence[Entry], panel: tuple[float, float]) -> list[Axes]:
        """A panel for each entry, under its name."""
        titles = [wrap(self.name(entry), 28) for entry in entries]
        head = LINE_HEIGHT * max(title.count("\n") + 1 for title in titles)
        count = len(entries)
        columns = count if count < 5 else 3
        spacing: dict[str, Any] = {"gap": (0.7, 0.5 + head), "top": 0.1 + head}
        panels = self.grid(-(-count // columns), columns, panel=panel, count=count, **spacing)
        for axes, title in zip(panels, titles, strict=True):
            axes.set_title(title)
        return panels

    def colour(self, entry: Entry) -> str:
        return self._colours[entry.model.partition("[")[0]]

    def style(self, entry: Entry) -> dict[str, Any]:
        """Keywords for an entry's line. A variant is its model's colour, dashed."""
        plain = entry.label in self._colours
        return {
            "color": self.colour(entry),
            "linestyle": DASHES.get(entry.model, "-" if plain else (0, (2.5, 1.5))),
        }

    def marker(self, entry: Entry) -> dict[str, Any]:
        """Keywords for an entry's point. A variant's is hollow."""
        colour = self.colour(entry)
        fill = colour if entry.label in self._colours else "white"
        return {"color": colour, "marker": "o", "markersize": 5, "markerfacecolor": fill}

    def name(self, entry: Entry, metric: str | None = None) -> str:
        self.explain([entry])
        return entry.title(metric)

    def note(self, entry: Entry, metric: str) -> str:
        """The entry's marks and any shortfall of seeds, short enough to stand beside a point."""
        self.explain([entry])
        if not entry.shortfall(metric):
            return entry.marks
        self._short = True
        return f"{entry.marks} {len(entry.values(metric))}/{entry.asked}".strip()

    def explain(self, entries: Iterable[Entry]) -> None:
        """Add the meaning of these entries' marks to the foot of the figure."""
        self._named += entries

    def key(self, label: str, **style: Any) -> dict[str, Any]:
        """Add a line to the legend, and return its style."""
        self._legend[label] = style
        return style

    def line(self, entry: Entry) -> dict[str, Any]:
        """The entry's style, noted in the legend."""
        return self.key(self.name(entry), **self.style(entry))

    @staticmethod
    def log_ticks(axis: Axis) -> None:
        """Few and plain labels, for an axis that was just made logarithmic."""
        low, high = axis.get_view_interval()
        if low > 0 and high / low < 300:
            steps = (1, 2, 5) if high / low < 20 else (1, 3)
            near = np.outer(10.0 ** np.arange(np.log10(low) // 1, np.log10(high)), steps).ravel()
            ticks = near[(low <= near) & (near <= high)].tolist()
            axis.set_major_locator(
                ticker.FixedLocator(ticks) if ticks[1:] else ticker.MaxNLocator(3)
            )
        else:
            axis.get_major_locator().set_params(numticks=4)  # type: ignore[call-arg]
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(ticker.NullLocator())

    def render(self) -> dict[str, bytes]:
        """The PNG and the PDF, the same bytes each time."""
        width, height = self._size
        labels = [wrap(label, 70) for label in self._legend]
        widest = text_width(labels) + 0.46
        width = max(width, widest + 0.1)
        columns = max(1, min(len(labels), int((width - 0.1) / widest)))
        lines = -(-len(labels) // columns) + sum(label.count("\n") for label in labels)
        notes = key_to_marks(self._named)
        if self._short:
            notes += f" {FEWER_SEEDS}"
        if any(entry.budget == "quick" for entry in self._named):
            notes = f"Quick budget: not for quoting. {notes}"
        foot = textwrap.wrap(notes.strip(), int(width * 17))
        below = LINE_HEIGHT * len(foot)
        height += below + (0.153 * lines + 0.06 if labels else 0)
        self.figure.set_size_inches(width, height)
        for axes, (x, y, across, up) in self._panels:
            axes.set_position((x / width, (y + below) / height, across / width, up / height))
            _fold_offset(axes.xaxis)
            _fold_offset(axes.yaxis)
        if labels:
            handles = [Line2D([], [], **style) for style in self._legend.values()]
            spacing = {"labelspacing": 0.3, "columnspacing": 1.0, "handlelength": 2.2}
            self.figure.legend(
                handles, labels, loc="upper center", ncols=columns, frameon=False, **spacing
            )
        if foot:
            where = (0.08 / width, 0.04 / height)
            self.figure.text(
                *where, "\n".join(foot), size=FONT_SIZE - 1.5, color="0.35", va="bottom"
            )
        return {
            "png": self._save("png", {"Software": None}),
            "pdf": self._save("pdf", {"CreationDate": None, "Creator": None, "Producer": None}),
        }

    def _save(self, kind: str, metadata: Mapping[str, None]) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format=kind, dpi=DPI, metadata=metadata)
        return file.getvalue()


def _fold_offset(axis: Axis) -> None:
    """Move a common factor of the ticks from the corner, where it collides, into the label."""
    formatter = axis.get_major_formatter()
    formatter.set_locs(axis.get_majorticklocs().tolist())
    axis.get_offset_text().set_visible(False)
    if offset := formatter.get_offset():
        axis.label.set_text(f"{axis.get_label_text()} {'×' * offset[0].isdigit()}{offset}")


def stretch_wide_range(
    canvas: Canvas, axes: Axes, which: str, values: Sequence[float], metric: str
) -> None:
    """Make an axis logarithmic if one far value would flatten all the others."""
    low, middle, high = np.percentile(values or [0], [0, 50, 100])
    if metric.startswith("rmse") and high > 20 * low > 0:
        axes.set(**{f"{which}scale": "log"})
    elif high - low > 20 * max(1, min(abs(middle), abs(low))):
        axes.set(**{f"{which}scale": "symlog"})
    else:
        return
    canvas.log_ticks(getattr(axes, f"{which}axis"))
