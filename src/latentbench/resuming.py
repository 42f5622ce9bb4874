"""The results folder as a run sees it: which records are current, and where new ones go."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from latentbench import files, fingerprints, isolation, records
from latentbench.cell import KEPT_MODEL, Cell, Outcome
from latentbench.errors import Unavailable, tell
from latentbench.records import Record


def files_folder(record_path: Path) -> Path:
    """Where a cell's further files are, such as its fitted model."""
    return record_path.with_suffix("")


def current_records(cells: Sequence[Cell]) -> dict[Path, Record]:
    """The records that need no fit. Stale ones of these rows, of any seed, are set aside."""
    asked = {cell.path: cell for cell in cells}
    rows = {cell.path.parent: cell for cell in cells}
    found = []
    for folder, cell in rows.items():
        for path in folder.glob(f"seed-*{cell.path.suffix}"):
            try:
                found.append((path, records.read(path), cell))
            except records.Damaged as error:
                tell(f"Set aside: {error}.")
                _set_aside(path)
    data: dict[tuple[str, int], str | None] = {}
    current = {}
    for path, record, row in found:
        fresh = record.fingerprint == row.blank.fingerprint
        if fresh and record.data_fingerprint:
            if (key := (record.task, record.seed)) not in data:
                data[key] = _data_fingerprint(dataclasses.replace(row, blank=record))
            fresh = data[key] in (None, record.data_fingerprint)
        if not fresh or path.stem != f"seed-{record.seed}":
            _set_aside(path)
        elif path in asked and _complete(record, asked[path]):
            current[path] = _relabelled(record, asked[path])
    return current


def keep(cell: Cell, outcome: Outcome) -> None:
    """The record goes last, so that it never stands without its files."""
    for name, content in outcome.files.items():
        files.write_atomically(files_folder(cell.path) / Path(name).name, content)
    records.write(cell.path, outcome.record)


def _complete(record: Record, cell: Cell) -> bool:
    if record.status == "ok" and cell.keep_model:
        return (files_folder(cell.path) / KEPT_MODEL).exists()
    return record.status in ("ok", "not-applicable")


def _relabelled(record: Record, cell: Cell) -> Record:
    """Asking for more seeds, or tuning to the same settings, changes a label and no score."""
    labelled = dataclasses.replace(record, tuned=cell.blank.tuned, seeds=cell.blank.seeds)
    if record.tuned != labelled.tuned or record.seeds < labelled.seeds:
        seeds = max(record.seeds, labelled.seeds)
        records.write(cell.path, dataclasses.replace(labelled, seeds=seeds))
    return labelled


def _data_fingerprint(cell: Cell) -> str | None:
    """None where the data is absent, since a good record should outlive a deleted download."""
    try:
        with isolation.undone(*cell.task.import_effects()):
            return fingerprints.of_data(cell.make_data(cell.task.open()))
    except Unavailable:
        return None
    except Exception:  # The cell is fitted again, and then shows the traceback.
        return ""


def _set_aside(path: Path) -> None:
    """Rename a record and its files so that no report reads them. Another run may have done so."""
    for old in (path, files_folder(path)):
        aside = old.with_name(f"{old.name}.stale")
        with files.writing(aside):
            if old.is_dir():
                shutil.rmtree(aside, ignore_errors=True)
            try:
                old.replace(aside)
            except FileNotFoundError:
                continue
