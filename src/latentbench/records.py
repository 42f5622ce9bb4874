"""The record of one cell (task x model x seed), and its file."""

from dataclasses import dataclass, field
from typing import Any, Literal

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
    fingerprint: str = ""
    data_fingerprint: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    #: "cpu" and "device", in words.
    hardware: dict[str, str] = field(default_factory=dict)
