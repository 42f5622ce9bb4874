"""What a person sees while cells are fitted."""

import datetime
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rich import progress
from rich.console import Console

from latentbench.cell import Cell
from latentbench.errors import tell
from latentbench.records import Record
from latentbench.scheduling import Batch

_LOG_EVERY_S = 10.0


class Display:
    """Bars on a terminal, and a line now and then in a log. Time left weighs cells by length."""

    def __init__(self, work: Sequence[Batch], *, bars: bool) -> None:
        self._seconds = {cell.path: batch.seconds for batch in work for cell in batch.cells}
        self._total = sum(self._seconds.values())
        self._done, self._count = 0.0, 0
        self._running: dict[Path, tuple[progress.TaskID, float]] = {}
        self._failures: set[tuple[str, str]] = set()
        self._began = self._logged = time.monotonic()
        self._lock = threading.Lock()
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not (bars and console.is_terminal),
        )
        self._overall = self._bars.add_task(self._status(0.0), total=self._total)

    def __enter__(self) -> Display:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def advance(self, cell: Cell, share: float) -> None:
        with self._lock:
            if cell.path in self._running:
                bar = self._running[cell.path][0]
            else:
                bar = self._bars.add_task(f"  {cell}", total=1.0)
            self._running[cell.path] = bar, share
            self._bars.update(bar, completed=share)
            self._show()

    def finish(self, cell: Cell, record: Record) -> None:
        with self._lock:
            if cell.path in self._running:
                self._bars.remove_task(self._running.pop(cell.path)[0])
            self._done += self._seconds[cell.path]
            self._count += 1
            self._show()
            if record.status == "failed":
                tell(f"Failed: {cell}: {record.reason}")
                if record.traceback and (record.model, record.reason) not in self._failures:
                    self._failures.add((record.model, record.reason))
                    tell(record.traceback)

    def _show(self) -> None:
        running = sum(self._seconds[path] * share for path, (_, share) in self._running.items())
        status = self._status(self._done + running)
        self._bars.update(self._overall, completed=self._done + running, description=status)
        if self._bars.disable and time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            tell(status)

    def _status(self, done: float) -> str:
        counted = f"{self._count} of {len(self._seconds)} cells"
        if not self._count and done < 0.05 * self._total:
            return counted
        left = (time.monotonic() - self._began) * max(self._total - done, 0.0) / done
        return f"{counted}, about {datetime.timedelta(seconds=round(left))} left"
