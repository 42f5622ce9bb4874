"""Fitting cells on Dask. Each Dask thread drives a `Worker`, as a local run's threads do."""

import contextlib
import dataclasses
import multiprocessing
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from latentbench import fingerprints, sources
from latentbench.cell import Cell, Outcome, ended
from latentbench.errors import UsageError, tell
from latentbench.parcels import Parcel
from latentbench.scheduling import Batch, Outcomes
from latentbench.workers import Limits, Worker

CONNECT_S = 10.0


def on_cluster(work: Sequence[Batch], address: str, limits: Limits) -> Outcomes:
    run, harness = uuid.uuid4().hex, _harness()
    cells = [cell for batch in work for cell in batch.cells]
    with _connected(address) as client:
        from distributed import KilledWorker, as_completed

        if not client.nthreads():
            tell(f"Waiting for a worker to join {address}.")
        # A task's data and a row's code travel once, and the scheduler can restore them.
        shared = {
            parcel: client.submit(_identity, parcel, key=f"parcel-{run}-{number}")
            for number, parcel in enumerate({p for cell in cells for p in (cell.task, cell.model)})
        }
        futures = {}
        for order, cell in enumerate(cells):
            bare = dataclasses.replace(cell, task=None, model=None)  # type: ignore[arg-type]
            job = _Job(bare, limits, run, harness)
            parcels = shared[cell.task], shared[cell.model]
            future = client.submit(job, *parcels, key=f"cell-{run}-{order}", priority=-order)
            futures[future] = cell
        try:
            for future in as_completed(list(futures), loop=client.loop):
                cell = futures.pop(future)
                try:
                    yield cell, future.result()
                except KilledWorker:
                    reason = "every Dask worker that tried this cell died"
                    yield cell, Outcome(ended(cell.blank, "failed", reason))
                future.release()
        finally:
            with contextlib.suppress(Exception):  # The scheduler may be what was lost.
                client.cancel(list(futures))
                client.run(_finish, run, on_error="ignore", callback_timeout=2)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
        from distributed.client import FutureCancelledError
    except ImportError as error:
        raise UsageError("--scheduler needs Dask: pip install distributed") from error
    try:
        client = Client(address, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        try:
            yield client
        except FutureCancelledError as error:
            raise UsageError(
                f"lost the Dask scheduler at {address}. Finished records are kept"
            ) from error


def _harness() -> str:
    """A digest of the code that a worker takes from its own installation."""
    code = sources.imported_by(["latentbench.workers"])
    return fingerprints.combine(sorted(map(sources.digest, code.values())))


def _identity(parcel: Parcel) -> Parcel:
    return parcel


# What follows runs on Dask's workers.

#: For each Dask thread, its run and its worker. The next run ends one that a killed client left.
_workers: dict[int, tuple[str, Worker]] = {}
_finished: set[str] = set()
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class _Job:
    cell: Cell
    limits: Limits
    run: str
    harness: str

    def __call__(self, task: Parcel, model: Parcel) -> Outcome:
        return self.worker().run(dataclasses.replace(self.cell, task=task, model=model))

    def worker(self) -> Worker:
        with _lock:
            run, worker = _workers.get(thread := threading.get_ident(), ("", None))
            if worker is None or run != self.run:
                if worker is not None:
                    worker.cancel()
                if self.harness != _harness():
                    raise UsageError("a Dask worker has another version of latentbench than this")
                # A daemon may have no children lest they outlive it, which ours cannot.
                multiprocessing.current_process().daemon = False
                worker = Worker([*_workers, thread].index(thread), self.limits)
                _workers[thread] = self.run, worker
            if self.run in _finished:
                worker.cancel()
            return worker


def _finish(run: str) -> None:
    with _lock:
        _finished.add(run)
        for owner, worker in _workers.values():
            if owner == run:
                worker.cancel()
