"""The record of one cell (task x model x seed), and its file."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from latentbench.errors import UsageError, tell
from latentbench.files import package_folder, safe_name, write_atomically

FORMAT = 1
_FORMAT_KEY = "latentbench_record"

Status = Literal["ok", "failed", "not-applicable", "unavailable"]


@dataclass(frozen=True, kw_only=True)
class Record:
    task: str
    #: The row's name, with any variant: "svae[mask=40]".
    model: str
    seed: int
    #: How many seeds the run asked for.
    seeds: int
    budget: Literal["quick", "full"]
    role: Literal["model", "floor", "ceiling"]
    status: Status
    reason: str = ""
    traceback: str = ""
    #: The task's metrics, with `fit_cpu_s` and `compile_s`.
    scores: dict[str, float] = field(default_factory=dict)
    not_applicable: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    #: Whether `tune` chose the settings; None for a model with nothing to tune.
    tuned: bool | None = None
    still_improving: bool = False
    #: Lists of equal length under "step", "train" and "validation"; None where not reported.
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    artefacts: dict[str, Any] = field(default_factory=dict)
    #: Of the code, the settings and the budget. All current seeds of a row share it.
    fingerprint: str = ""
    data_fingerprint: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    #: "cpu" and "device", in words.
    hardware: dict[str, str] = field(default_factory=dict)
    #: The share of the full training that the model was asked to spend.
    budget_share: float = 1.0
    #: Seconds beside those in `scores`: "fit_wall_s", "score_cpu_s" and "score_compile_s".
    times: dict[str, float] = field(default_factory=dict)
    #: The digest of each source file behind the cell, as `sources.manifest` gives them.
    code: dict[str, str] = field(default_factory=dict)
    #: Whether one of those files has changed since. It is found on reading, and never stored.
    stale: bool = False


class Damaged(Exception):
    """A file that is cut short, or is not a record at all."""


def published_folder() -> Path:
    return package_folder("latentbench.published")


def path_of(folder: Path, record: Record) -> Path:
    row = folder / record.budget / safe_name(record.task) / safe_name(record.model)
    return row / f"seed-{record.seed}.json"


def write(path: Path, record: Record) -> None:
    fields = {_FORMAT_KEY: FORMAT, **plain(vars(record))}
    del fields["stale"]
    lines = (
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}"
        for name, value in fields.items()
    )
    write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(f"{path} is cut short or unreadable ({error})") from error
    if not isinstance(content, dict) or not isinstance(content.get(_FORMAT_KEY), int):
        raise Damaged(f"{path} is not a latentbench record")
    if content[_FORMAT_KEY] > FORMAT:
        raise UsageError(
            f"{path} has record format {content[_FORMAT_KEY]}, and this latentbench reads "
            f"formats up to {FORMAT}: upgrade it, or move the file away"
        )
    for entry in dataclasses.fields(Record):
        required = entry.default is entry.default_factory is dataclasses.MISSING
        if not (_fits(content[entry.name], entry.type) if entry.name in content else not required):
            raise Damaged(f"{path} has no valid {entry.name!r}")
    record = Record(**{name: content[name] for name in content.keys() & Record.__annotations__})
    if not all(_fits(score, float) and math.isfinite(score) for score in record.scores.values()):
        raise Damaged(f"{path} has a score that is not a finite number")
    return record


def read_folder(folder: str | Path) -> list[Record]:
    """Every record below a folder, apart from its `published` part. Other files are named."""
    folder = Path(folder)
    if not folder.is_dir():
        raise UsageError(f"there is no results folder {folder}")
    found = []
    for path in sorted(folder.rglob("*.json")):
        if path.relative_to(folder).parts[0] != "published":
            try:
                found.append(read(path))
            except Damaged as error:
                tell(f"Skipped: {error}.")
    return found


def plain(value: Any) -> Any:
    """A value as JSON holds it: lists for arrays, and None for a number that is not finite."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    return getattr(value, "__qualname__", None) or str(value)


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if get_origin(annotation) is dict:
        return isinstance(value, dict)
    return isinstance(value, int | float if annotation is float else annotation)
