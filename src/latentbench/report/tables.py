"""The report's tables."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pandas as pd

from latentbench.declarations import Published
from latentbench.files import safe_name
from latentbench.records import Record
from latentbench.report.formats import Cell, Table, rounded
from latentbench.report.results import MARKS, TIMINGS, Entry, Section, by_hardware, row_order
from latentbench.report.statistics import paired, reference, unbeaten

BOLD = (
    "Bold: the best, and those that it does not beat (one-sided t-test paired by seed, p < 0.05)."
)
FEWER_SEEDS = "k/n: from only k of the n seeds, since the rest failed or are missing."


def provenance(entries: Collection[Entry]) -> str:
    """The seeds, budget and version behind some entries."""
    seeds = sorted({entry.asked for entry in entries})
    count = str(seeds[0]) if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
    budgets = " and ".join(sorted({_budget(entry.records[0]) for entry in entries}))
    versions = {r.versions.get("latentbench", "") for entry in entries for r in entry.records}
    release = " and ".join(sorted(versions - {""})) or "of unknown version"
    return f"{count} seed{'s' * (seeds != [1])}, {budgets}, latentbench {release}."


def _budget(record: Record) -> str:
    scaled = record.budget == "full" and record.budget_share != 1
    return f"{record.budget_share:g} of the full budget" if scaled else f"{record.budget} budget"


def hardware(entries: Iterable[Entry]) -> str:
    """What some entries were timed on, with the rows that were timed on something else."""
    groups = by_hardware(entries)
    if len(groups) < 2:
        return "".join(f"Timed on {only}." for only in groups)
    usual, *others = groups
    rows = "; ".join(
        f"{', '.join(dict.fromkeys(entry.label for entry in groups[other]))} on {other}"
        for other in others
    )
    return f"The hardware differs, so times don't all compare: {rows}; the rest on {usual}."


def key_to_marks(entries: Iterable[Entry]) -> str:
    used = {mark for entry in entries for mark in entry.marks}
    return " ".join(f"{mark} {meaning}." for mark, meaning in MARKS.items() if mark in used)


def _caption(text: str, entries: Collection[Entry], rows: list[list[Cell]]) -> str:
    spread = "Mean ± standard error over " if any(e.asked > 1 for e in entries) else "From "
    bold = BOLD if any(cell.bold for row in rows for cell in row) else ""
    short = FEWER_SEEDS if any("/" in cell.marks for row in rows for cell in row) else ""
    parts = [text, spread + provenance(entries), bold, key_to_marks(entries), short]
    return " ".join(filter(None, parts))


def _score(entry: Entry | None, metric: str, bold: Collection[Entry] = (), marks: str = "") -> Cell:
    if entry is None:
        return Cell("")
    estimate, short = entry.estimate(metric), entry.shortfall(metric)
    if not estimate.n:
        status, reason = entry.absence(metric)
        return Cell("n/a" if status == "not-applicable" else status, marks=marks, reason=reason)
    marks = f"{marks} ({estimate.n}/{entry.asked})".strip() if short else marks
    text = "< 0.01" if metric in TIMINGS and estimate.mean < 0.01 else rounded(estimate)
    return Cell(text, estimate.mean, entry in bold, marks, short)


def _name(entry: Entry, marks: str = "") -> Cell:
    return Cell(entry.label + ("" if entry.role == "model" else f" ({entry.role})"), marks=marks)


def rows_of(sections: Sequence[Section]) -> dict[str, dict[str, Entry]]:
    """Entries by label and task."""
    entries = (entry for section in sections for entry in section.entries)
    rows: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in sorted(entries, key=row_order(section.task for section in sections)):
        rows[entry.label][entry.task] = entry
    return rows


def of_task(section: Section) -> list[Table]:
    """Every metric, best row first, and any scores by channel in a table of their own."""
    headline, entries = section.headline, section.ranked(section.headline)
    overall = [name for name in section.scored_metrics if ":" not in name] or [headline]
    bold = {metric: unbeaten(section, metric) for metric in section.scored_metrics}
    base = reference(section, headline) if len(entries) > 1 else None
    sourced = len({entry.sources for entry in entries}) > 1
    rows = []
    for entry in entries:
        row = [_name(entry, entry.marks), *[Cell(entry.sources)] * sourced]
        row += [_score(entry, metric, bold.get(metric, ())) for metric in overall]
        if base:
            row.insert(2 + sourced, _difference(entry, base, headline))
        rows.append(row)
    header = ["model", *["source"] * sourced, *overall]
    text = f"Scores on {section.name}."
    if base:
        header.insert(2 + sourced, f"Δ {headline}")
        text += f" Δ is the difference from {base.label}, paired by seed."
    if set(overall) & set(TIMINGS):
        text += f" {hardware(section.entries)}"
    name = f"task-{safe_name(section.name)}"
    tables = [Table(name, _caption(text, entries, rows), header, rows, 1 + sourced)]
    if channels := [metric for metric in section.scored_metrics if ":" in metric]:
        rows = [[Cell(m), *(_score(entry, m, bold[m]) for entry in entries)] for m in channels]
        caption = _caption(f"Scores on {section.name} by channel.", entries, rows)
        header = ["metric:channel", *(_name(entry, entry.marks).full for entry in entries)]
        tables.append(Table(f"channels-{safe_name(section.name)}", caption, header, rows))
    return tables


def _difference(entry: Entry, base: Entry, metric: str) -> Cell:
    if entry is base or not entry.values(metric):
        return Cell("")
    difference = paired(entry, base, metric).difference
    if not difference.n:
        return Cell("unpaired", reason="no seed has the same data in both rows")
    short = f"({difference.n}/{entry.asked})" if difference.n < entry.asked else ""
    return Cell(rounded(difference, "+"), difference.mean, marks=short)


def matrix(sections: Sequence[Section]) -> Table:
    """Each task's headline metric for every model."""
    bold = {section: unbeaten(section, section.headline) for section in sections}
    rows = []
    for by_task in rows_of(sections).values():
        row = [_name(next(iter(by_task.values())))]
        for section in sections:
            entry = by_task.get(section.name)
            row.append(_score(entry, section.headline, bold[section], entry.marks if entry else ""))
        rows.append(row)
    entries = [entry for section in sections for entry in section.entries]
    text = "Each task's headline metric: higher is better for r2, and lower for the others."
    header = ["model", *(f"{section.name} {section.headline}" for section in sections)]
    return Table("matrix", _caption(text, entries, rows), header, rows)


def ranked_titles(ranking: pd.DataFrame, sections: Sequence[Section]) -> list[str]:
    """Each ranked row's label, with the marks of any of its entries."""
    rows, titles = rows_of(sections), []
    for label in ranking.index:
        entries = rows[label].values()
        marks = "".join(mark for mark in MARKS if any(mark in entry.marks for entry in entries))
        short = "(seeds missing)" if any(entry.shortfall() for entry in entries) else ""
        titles.append(" ".join(filter(None, [label, marks, short])))
    return titles


def ranks(ranking: pd.DataFrame, sections: Sequence[Section]) -> Table:
    rows = [
        [
            Cell(title),
            Cell(f"{row.win_rate:.2f}", row.win_rate),
            Cell(f"{row.low:.2f} to {row.high:.2f}" if row.low >= 0 else "", row.low),
            Cell(str(row.tasks), row.tasks),
        ]
        for title, row in zip(ranked_titles(ranking, sections), ranking.itertuples(), strict=True)
    ]
    entries = [e for section in sections for e in section.entries if e.label in ranking.index]
    caption = (
        "The share of the other rows that each row betters in the headline metric, averaged over "
        "its tasks. The interval resamples tasks and seeds. A row with a failed seed loses that "
        f"task. {provenance(entries)} {key_to_marks(entries)}"
    )
    return Table("ranking", caption.strip(), ["model", "win rate", "95% interval", "tasks"], rows)


def beside_published(sections: Sequence[Section]) -> dict[str, Table]:
    """Others' numbers above ours, by the last task that adds a column to each table."""
    columns: dict[str, list[tuple[Section, Published]]] = defaultdict(list)
    for section in sections:
        for column in section.task.published if section.task else ():
            if set(column.metrics) <= set(section.scored_metrics):
                columns[column.table].append((section, column))
    return {parts[-1][0].name: _beside_published(parts) for parts in columns.values()}


def _beside_published(parts: Sequence[tuple[Section, Published]]) -> Table:
    first, rows = parts[0][1], []
    shown: list[Entry] = []
    for method in first.numbers:
        numbers = [column.numbers[method] for _, column in parts]
        rows.append([Cell(method), Cell("published"), *(Cell(f"{x:.3f}", x) for x in numbers)])
    ours = rows_of(list(dict.fromkeys(section for section, _ in parts)))
    for place, metric in enumerate(first.metrics):
        whose = Cell("ours" if len(first.metrics) == 1 else f"ours, {metric}")
        for by_task in ours.values():
            row = [_name(next(iter(by_task.values()))), whose]
            for section, column in parts:
                entry = by_task.get(section.name)
                row.append(_score(entry, column.metrics[place], marks=entry.marks if entry else ""))
            # The papers' own models and the references; the task's table has the rest.
            if any(s.in_suite(by_task[s.name]) for s, _ in parts if s.name in by_task) or any(
                entry.own for entry in by_task.values()
            ):
                rows.append(row)
                shown += by_task.values()
    header = ["model", "source", *(column.column for _, column in parts)]
    caption = _caption(first.caption, shown, rows) if shown else first.caption
    return Table(safe_name(first.table), caption, header, rows, labels=2)
