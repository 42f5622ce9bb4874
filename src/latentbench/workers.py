"""A worker: a one-thread process that may hang, die or grow without harm to any other cell."""

import concurrent.futures
import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import loky
import psutil
from loky.process_executor import TerminatedWorkerError

from latentbench import machine, sources
from latentbench.cell import Cell, Outcome, ended, fit_and_score
from latentbench.isolation import GlobalSettings

#: Compiled code piles up. A worker that holds more between cells is replaced, which leaves the
#: next cell the rest of `machine.WORKER_BYTES`.
RETIRE_BYTES = 900 * 10**6
_POLL_S = 0.2


@dataclass(frozen=True)
class Limits:
    """What one cell may use, in wall-clock seconds and in gigabytes."""

    seconds: float | None = None
    gigabytes: float | None = None


class WorkerLost(Exception):
    """The process died or was stopped. The message is the reason."""


class Worker:
    """Starts its process when first called, and again after losing it.

    `index` picks its GPU, and `environment` adds to `machine.worker_environment`.
    """

    def __init__(
        self,
        index: int = 0,
        limits: Limits = Limits(),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.limits = limits
        self.environment = machine.worker_environment(index) | dict(environment or {})
        self.cancelled = threading.Event()
        self._busy = threading.RLock()
        self._pool: loky.ProcessPoolExecutor | None = None
        self._outsiders: object = None
        self._reserved_for: object = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call[Result](
        self,
        function: Callable[..., Result],
        *arguments: Any,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> Result:
        """`function(*arguments)` in the worker's process."""
        try:
            with self._busy:
                if self.cancelled.is_set():
                    raise WorkerLost("the run was stopped")
                pool = self._pool or self._start()
                return self._wait(pool.submit(function, *arguments), self.limits, on_progress)
        except TerminatedWorkerError as error:
            self.stop()
            code = str(error).partition("exit codes of the workers are {")[2].partition("}")[0]
            raise WorkerLost(
                f"the worker died ({code or 'no exit code'}): a crash, or too little memory"
            ) from error
        except BaseException:
            self.stop()
            raise

    def run(self, cell: Cell, on_progress: Callable[[float], None] = lambda _: None) -> Outcome:
        """Fit a cell, in a process that no other model's or task's code has altered."""
        outsiders = cell.task.outsider, cell.model.outsider
        code = cell.task.fingerprint, cell.model.fingerprint
        if self._outsiders != outsiders or self._reserved_for not in (None, code):
            self.stop()
        self._outsiders = outsiders
        try:
            outcome, by_import, by_fit = self.call(_run, cell, on_progress=on_progress)
        except WorkerLost as reason:
            return Outcome(ended(cell.blank, "failed", str(reason)))
        if by_import:
            self._reserved_for = code
        if by_fit or self._memory() > RETIRE_BYTES:
            self.stop()
        return outcome

    def stop(self) -> None:
        with self._busy:
            if self._pool is not None:
                pool, self._pool, self._reserved_for = self._pool, None, None
                pool.shutdown(kill_workers=True)
                self._line.close()

    def cancel(self) -> None:
        """From any thread: end the present call, and refuse further ones."""
        self.cancelled.set()
        self.stop()

    def _start(self) -> loky.ProcessPoolExecutor:
        self._line, theirs = multiprocessing.Pipe()
        # loky would take the growing cache of compiled code for a leak.
        environment = self.environment | {"LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize)}
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_set_up, initargs=(theirs,), env=environment
        )
        self._pid = self._wait(self._pool.submit(os.getpid), Limits(), lambda share: None)
        theirs.close()
        return self._pool

    def _wait[Result](
        self,
        future: concurrent.futures.Future[Result],
        limits: Limits,
        on_progress: Callable[[float], None],
    ) -> Result:
        began = time.monotonic()
        while not concurrent.futures.wait([future], _POLL_S).done:
            if self.cancelled.is_set():
                raise WorkerLost("the run was stopped")
            if limits.seconds and time.monotonic() - began > limits.seconds:
                raise WorkerLost(f"passed the time limit of {limits.seconds:g} s")
            if limits.gigabytes and self._memory() > limits.gigabytes * 1e9:
                raise WorkerLost(f"passed the memory limit of {limits.gigabytes:g} GB")
            with contextlib.suppress(EOFError, OSError):
                while self._line.poll():
                    on_progress(self._line.recv())
        return future.result()

    def _memory(self) -> int:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self._pid).memory_info().rss
        return 0


# What follows runs in the worker's process.

_importer = sources.Importer()
_client: Any = None


def _set_up(client: Any) -> None:
    global _client
    _client = client
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The client decides what Ctrl-C means.
    threading.Thread(target=_die_with_client, daemon=True).start()
    import jax

    # Work left running in the background would be counted as compiling.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # An entry that another worker is still writing is compiled afresh, which is harmless.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _die_with_client() -> None:
    """The client never writes, so the line becomes readable only when the client is gone."""
    with contextlib.suppress(EOFError, OSError):
        _client.recv()
    os._exit(1)


def _run(cell: Cell) -> tuple[Outcome, bool, bool]:
    """The outcome, and whether importing and whether fitting changed any global setting."""
    _importer.add(cell.task.sources | cell.model.sources)
    start = GlobalSettings.now()
    with contextlib.suppress(Exception, SystemExit):  # It recurs, and is recorded, in the fit.
        cell.task.open(), cell.model.open()
        # Our models put off slow imports, which would otherwise count towards the first fit.
        for module in cell.model.sources:
            if module.startswith("latentbench."):
                importlib.import_module(module)
    by_import, imported = bool(start.changes()), GlobalSettings.now()
    told = time.monotonic()

    def on_progress(share: float) -> None:
        nonlocal told
        if time.monotonic() - told > _POLL_S:
            told = time.monotonic()
            _client.send(share)

    outcome = fit_and_score(cell, on_progress)
    sys.stdout.flush()
    return outcome, by_import, bool(imported.changes().jax)
