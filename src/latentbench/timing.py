"""CPU time, split into compiling and the rest."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

#: JAX announces tracing, lowering and compiling under this prefix, at their start and their end.
_COMPILING = "/jax/core/compile/"


@dataclass
class Times:
    #: CPU seconds apart from compiling.
    cpu_s: float = 0.0
    #: CPU seconds of tracing, lowering and compiling (or loading from the persistent cache).
    compile_s: float = 0.0
    wall_s: float = 0.0


@contextlib.contextmanager
def timed() -> Iterator[Times]:
    """Time a block. The result is filled in when the block ends."""
    from jax import monitoring

    times, depth, began = Times(), 0, 0.0

    # A jitted function is traced within its caller's trace, so only the outermost span counts.
    def enter(event: str, *_: Any, **__: Any) -> None:
        nonlocal depth, began
        if event.startswith(_COMPILING):
            began = began if depth else _cpu()
            depth += 1

    def leave(event: str, *_: Any, **__: Any) -> None:
        nonlocal depth
        if event.startswith(_COMPILING) and depth:
            depth -= 1
            times.compile_s += 0.0 if depth else _cpu() - began

    monitoring.register_scalar_listener(enter)
    monitoring.register_event_duration_secs_listener(leave)
    cpu, wall = _cpu(), time.perf_counter()
    try:
        yield times
    finally:
        times.cpu_s = _cpu() - cpu - times.compile_s
        times.wall_s = time.perf_counter() - wall
        monitoring.unregister_scalar_listener(enter)
        monitoring.unregister_event_duration_listener(leave)


def _cpu() -> float:
    """Of all threads, and of finished child processes, which a model in another language uses."""
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system
