"""The records that `latentbench report` shows, with the stale ones marked."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from latentbench import records, sources
from latentbench.errors import tell
from latentbench.records import Record


def collect(names: Sequence[str]) -> dict[str, list[Record]]:
    """The records of each folder that `--results` names, or of the default ones."""
    if names:
        return {name: _read(name) for name in names}
    own = _read("results") if Path("results").is_dir() else []
    full = [record for record in own if record.budget == "full"]
    if own and not full:
        tell("Your records are all quick ones: see them with `--results results`.")
    return {"published": _read("published")} | ({"results": full} if full else {})


def _read(name: str) -> list[Record]:
    """Published records stand as released. Code that is not on this machine cannot be judged."""
    folder = Path(name).expanduser()
    if name == "published" or folder.resolve() == records.published_folder().resolve():
        return records.read_folder(records.published_folder())
    now = functools.cache(sources.digest_now)
    return [
        dataclasses.replace(
            record, stale=any(now(file) not in (None, then) for file, then in record.code.items())
        )
        for record in records.read_folder(folder)
    ]
