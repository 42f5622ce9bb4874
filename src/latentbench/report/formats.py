"""A table, and how it is written as Markdown, LaTeX and CSV. Users' text stays text in each."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from latentbench.report.results import Estimate

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "²": "$^2$", "Δ": r"$\Delta$"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}"}
)


class Cell(NamedTuple):
    text: str
    #: The number by which it sorts, if it is one.
    value: float = math.nan
    bold: bool = False
    #: Marks and any shortfall of seeds.
    marks: str = ""
    #: Why there is no number, or why it has too few seeds.
    reason: str = ""

    @property
    def full(self) -> str:
        return f"{self.text} {self.marks}".strip()


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    #: The leading columns that hold words.
    labels: int = 1

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))

        rule = [":--"] * self.labels + ["--:"] * (len(self.header) - self.labels)
        lines = [list(map(escape, self.header)), rule, *self._body(escape, "**{}**")]
        return (
            "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escape(self.caption)}\n"
        )

    def latex(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"(?<![\w.])-(?=\d)", "$-$", _one_line(text).translate(_LATEX))

        def line(cells: list[str]) -> str:
            return " & ".join(cells) + r" \\"

        lines = [
            "% Needs the packages booktabs and graphicx.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(self.caption)}}}",
            rf"\label{{tab:{self.name.replace('~', '-')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * self.labels}{'r' * (len(self.header) - self.labels)}}}",
            r"\toprule",
            line(list(map(escape, self.header))),
            r"\midrule",
            *map(line, self._body(escape, r"\textbf{{{}}}")),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        return csv(
            pd.DataFrame([[cell.full for cell in row] for row in self.rows], None, self.header)
        )

    def _body(self, escape: Any, bold: str) -> list[list[str]]:
        def show(cell: Cell) -> str:
            text = bold.format(escape(cell.text)) if cell.bold else escape(cell.text)
            return f"{text} {escape(cell.marks)}".strip()

        return [list(map(show, row)) for row in self.rows]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


#: What a spreadsheet would run: it starts like a formula, and is not just a signed figure.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.e+-]+(?: |$))")


def csv(frame: pd.DataFrame) -> str:
    def defuse(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    safe = frame.apply(lambda c: c.map(defuse) if pd.api.types.is_string_dtype(c) else c)
    return safe.to_csv(index=False, header=list(map(defuse, frame.columns)), lineterminator="\n")


def rounded(estimate: Estimate, sign: str = "") -> str:
    """The error to one digit, or two if it starts with 1 or 2, and the mean to the same place.

    A mean with no error has three digits, and none has more than five.
    """
    mean, se, _ = estimate
    size = _place(mean or 1.0) if not se > abs(mean) else _place(se)
    last = max(_place(se / 3), size - 4) if se > 0 else size - 2
    if not -5 < size < 6:
        error = f" ± {se:.1e}" if se > 0 else ""
        return f"{mean:{sign}z.{max(size - last, 1)}e}{error}"
    mean, se, digits = round(mean, -last), round(se, -last), max(0, -last)
    return f"{mean:{sign}z.{digits}f}" + (f" ± {se:.{digits}f}" if se >= 0 else "")


def _place(value: float) -> int:
    """The power of ten of the leading digit."""
    return math.floor(math.log10(abs(value)))
