"""The order of cells, and fitting them on this machine."""

import collections
import contextlib
import functools
import queue
import statistics
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import threadpoolctl

from latentbench import isolation, machine, records
from latentbench.cell import Cell, Outcome, fit_and_score
from latentbench.workers import Limits, Worker

#: Told that a cell has started, and now and then the share of it that is done.
type OnProgress = Callable[[Cell, float], None]
type Outcomes = Generator[tuple[Cell, Outcome]]


@dataclass(frozen=True)
class Batch:
    """The cells of one row on one task. They run the same compiled code."""

    cells: collections.deque[Cell]
    #: The expected seconds for one cell.
    seconds: float


def batches(cells: Sequence[Cell]) -> list[Batch]:
    """Longest cells first, by the times in earlier or published records."""
    rows = collections.defaultdict(list)
    for cell in cells:
        rows[cell.blank.task, cell.blank.model].append(cell)
    known = {key: _seconds_before(row[0]) for key, row in rows.items()}
    fits = [known[key] for key, row in rows.items() if row[0].blank.role == "model"]
    typical = statistics.median([seconds for seconds in fits if seconds] or [30.0])
    made = [
        Batch(
            collections.deque(row),
            known[key] or typical / (1 if row[0].blank.role == "model" else 10),
        )
        for key, row in rows.items()
    ]
    # Outside code gets a fresh process, so its rows stay together.
    return sorted(
        made,
        key=lambda batch: (
            batch.cells[0].model.outsider,
            batch.cells[0].task.outsider,
            batch.seconds,
        ),
        reverse=True,
    )


def _seconds_before(cell: Cell) -> float | None:
    published = records.path_of(records.published_folder(), cell.blank).parts[-3:-1]
    for path in (
        cell.path.with_name(f"seed-0{cell.path.suffix}"),
        cell.path.with_name(f"{cell.path.name}.stale"),
        Path(records.published_folder(), "full", *published, "seed-0.json"),
    ):
        with contextlib.suppress(records.Damaged, KeyError):
            old = records.read(path)
            fit = old.scores["fit_cpu_s"] * cell.blank.budget_share / old.budget_share
            return fit + old.scores["compile_s"] + old.times["score_cpu_s"] + 0.01
    return None


def in_workers(
    work: Sequence[Batch], jobs: int, limits: Limits, on_progress: OnProgress
) -> Outcomes:
    waiting, lock = collections.deque(work), threading.Lock()
    finished: queue.SimpleQueue[tuple[Cell, Outcome] | Future[None]] = queue.SimpleQueue()

    def take(batch: Batch | None) -> tuple[Batch, Cell | None]:
        """Stay with a batch; then start the next; at the end, help with the one with most left."""
        with lock:
            if batch is None or not batch.cells:
                batch = (
                    waiting.popleft()
                    if waiting
                    else max(work, key=lambda other: len(other.cells) * other.seconds)
                )
            return batch, batch.cells.popleft() if batch.cells else None

    def serve(worker: Worker) -> None:
        with worker:
            batch, cell = take(None)
            while cell is not None and not worker.cancelled.is_set():
                on_progress(cell, 0.0)
                finished.put((cell, worker.run(cell, functools.partial(on_progress, cell))))
                batch, cell = take(batch)

    count = min(jobs, sum(len(batch.cells) for batch in work))
    workers = [Worker(index, limits) for index in range(count)]
    with ThreadPoolExecutor(count) as threads:
        try:
            for worker in workers:
                threads.submit(serve, worker).add_done_callback(finished.put)
            while count:
                if isinstance(item := finished.get(), Future):
                    item.result()
                    count -= 1
                else:
                    yield item
        finally:
            for worker in workers:
                worker.cancelled.set()


def in_this_process(work: Sequence[Batch], on_progress: OnProgress) -> Outcomes:
    one_thread = isolation.GlobalSettings({"jax_enable_x64": False}, dict(machine.ONE_THREAD))
    for batch in work:
        for cell in batch.cells:
            effects = [one_thread, *cell.task.import_effects(), *cell.model.import_effects()]
            with isolation.undone(*effects), threadpoolctl.threadpool_limits(1):
                outcome = fit_and_score(cell, functools.partial(on_progress, cell), reraise=True)
            yield cell, outcome
