"""Tables, figures and one page, from records alone."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from latentbench import registry
from latentbench.errors import UsageError, unknown
from latentbench.files import writing
from latentbench.records import Record
from latentbench.report import formats, frames, results, statistics, tables, verdicts
from latentbench.task import Task

__all__ = ["scores_frame", "write_report"]

#: Lists the tables and figures of the last report, so that none outlives its records.
MANIFEST = ".files"


def scores_frame(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each record and metric, as in scores.csv."""
    return frames.scores(results.sections(results.merge({"own": records}), _tasks()))


def write_report(
    sources: Mapping[str, Sequence[Record]],
    folder: Path,
    *,
    tasks: Collection[str] = (),
    models: Collection[str] = (),
    metrics: Sequence[str] = (),
) -> Path:
    """Write the report of records by their source's name, and return the path of its page.

    Other sources overlay the one named "published". Nothing under a folder of that name shows
    outside data. Selecting a model selects its variants too.
    """
    from latentbench.report import gallery, page

    folder, declared = Path(folder), _tasks()
    runs = results.merge(_select(sources, tasks, models, metrics))
    sections = results.sections(runs, declared, metrics)
    if not sections:
        raise UsageError("there are no records to report: run `latentbench run`, or select others")
    judged = verdicts.judge(declared, results.sections(runs, declared) if metrics else sections)
    ranking = statistics.ranking(sections)
    overview = [
        tables.matrix(sections),
        *([tables.ranks(ranking, sections)] if len(ranking) else []),
    ]
    by_task = {section.name: tables.of_task(section) for section in sections}
    for name, table in tables.beside_published(sections).items():
        by_task[name].append(table)
    public = results.PUBLISHED in (folder.name, *folder.resolve().parts)
    pictures = gallery.draw_all(sections, ranking, public=public)

    texts = {
        "scores.csv": formats.csv(frames.scores(sections)),
        "summary.csv": formats.csv(frames.summary(sections)),
        "differences.csv": formats.csv(frames.differences(sections)),
        "claims.csv": formats.csv(frames.claims(judged)),
        "index.html": page.render(sections, judged, overview, by_task, pictures),
    }
    for table in (*overview, *(table for group in by_task.values() for table in group)):
        for suffix, text in (
            ("md", table.markdown()),
            ("tex", table.latex()),
            ("csv", table.csv()),
        ):
            texts[f"tables/{table.name}.{suffix}"] = text
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    for picture in pictures:
        files |= {f"figures/{picture.name}.{kind}": data for kind, data in picture.files.items()}
    with writing(folder):
        _write(folder, files)
    return folder / "index.html"


def _tasks() -> dict[str, Task]:
    """The registered tasks by suite, headline metric and module, whichever was imported first."""

    def place(item: tuple[str, Task]) -> tuple[str, ...]:
        return item[1].suite or "~", item[1].tune_by, type(item[1]).__module__

    return dict(sorted(((name, build()) for name, build in registry.tasks().items()), key=place))


def _select(
    sources: Mapping[str, Sequence[Record]],
    tasks: Collection[str],
    models: Collection[str],
    metrics: Collection[str],
) -> dict[str, list[Record]]:
    def names(record: Record) -> set[str]:
        return {record.model, record.model.partition("[")[0]}

    every = [record for records in sources.values() for record in records]
    for kind, asked, known in (
        ("task", tasks, {record.task for record in every}),
        ("model", models, {name for record in every for name in names(record)}),
        ("metric", metrics, {name for r in every for name in (*r.scores, *r.not_applicable)}),
    ):
        if every and (missing := set(asked) - known):
            raise unknown(f"recorded {kind}", min(missing), known)
    return {
        source: [
            record
            for record in records
            if (not tasks or record.task in tasks) and (not models or names(record) & set(models))
        ]
        for source, records in sources.items()
    }


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for part in ("figures", "tables"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    manifest = folder / MANIFEST
    earlier = set(manifest.read_text().splitlines()) if manifest.exists() else set()
    for path in (*folder.glob("figures/*"), *folder.glob("tables/*")):
        if (name := path.relative_to(folder).as_posix()) in earlier and name not in files:
            path.unlink(missing_ok=True)
    manifest.write_text("".join(f"{name}\n" for name in sorted(files)))
    for name, content in files.items():
        (folder / name).write_bytes(content)
