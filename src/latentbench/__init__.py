"""A benchmark suite for latent dynamical models."""

import importlib
from typing import Any

from latentbench.contract import (
    Emission,
    Forecast,
    Latents,
    NotApplicable,
    Problem,
    Sequences,
    numpy_rng,
)
from latentbench.registry import register_model, register_task

__all__ = [
    "Emission",
    "Forecast",
    "Latents",
    "NotApplicable",
    "Problem",
    "Sequences",
    "numpy_rng",
    "register_model",
    "register_task",
]

#: Names whose modules are slow to import, and the module of each.
_LAZY = {
    "Dataset": "task",
    "Split": "task",
    "Task": "task",
    "UsageError": "errors",
    "compare": "comparing.run",
    "fit": "fitting",
    "load": "saving",
    "read": "data.recordings.recording",
    "run": "runner",
    "save": "saving",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'latentbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"latentbench.{_LAZY[name]}"), name)
