"""The CPU time of one training step, measured inside the same `fit` that `run` calls."""

import contextlib
import time
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from latentbench import errors, settings, timing, workers
from latentbench.contract import Problem, Sequences

#: A fit is stopped after this many reports. The time up to the first includes compiling.
_REPORTS = 4


class _Enough(Exception):
    pass


def measure(workloads: Sequence[str] = (), models: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Time the named workloads and models, or all: each in a fresh, cold, one-thread process."""
    file = resources.files("latentbench.benchmarks") / "workloads.toml"
    known = tomllib.loads(file.read_text(encoding="utf-8"))
    for name in workloads:
        if name not in known:
            raise errors.unknown("workload", name, known)
    cells = [
        (name, settings.parse_row(row))
        for name in workloads or known
        for row in known[name]["rows"]
    ]
    timed = {row.entry.name for _, row in cells}
    for name in models:
        if name not in timed:
            raise errors.unknown("model for these workloads", name, timed)

    results = []
    for name, row in cells:
        if not models or row.entry.name in models:
            with workers.Worker(environment={"JAX_ENABLE_COMPILATION_CACHE": "false"}) as worker:
                times = worker.call(time_steps, row.name, known[name])
            results.append({"workload": name, "model": row.entry.name, **times})
    return results


def time_steps(row_name: str, workload: dict[str, Any]) -> dict[str, float]:
    """Fit smooth random series of the workload's shape, and time the gaps between reports."""
    import jax

    row = settings.parse_row(row_name)
    model = row.build(None, workload["settings"])
    rng = np.random.default_rng(0)
    walks = rng.normal(size=workload["shape"]).cumsum(axis=1)
    inputs = rng.normal(size=(*walks.shape[:2], workload.get("inputs", 0)))
    reports = []

    def progress(step: int, steps: int, **losses: float | None) -> None:
        reports.append((step, time.process_time()))
        if len(reports) == _REPORTS:
            raise _Enough

    data = Sequences(walks + rng.normal(size=walks.shape), inputs=inputs)
    # So little to validate on that the time between reports is that of the training steps.
    token = Sequences(data.observations[:1, :2], inputs=inputs[:1, :2])
    problem = Problem(data, token, workload["latent_dim"], progress=progress)
    with timing.timed() as times, contextlib.suppress(_Enough):
        model.fit(problem, key=jax.random.key(0))
    steps, seconds = np.diff(reports, axis=0).T
    return {
        "cpu_ms_per_step": float(np.median(seconds / steps) * 1e3),
        "compile_s": times.compile_s,
    }
