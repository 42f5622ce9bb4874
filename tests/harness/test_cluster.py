"""A real Dask scheduler and workers, on loopback."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness_tools import TOY, draws, fits, in_empty_folder, run, wait_until  # noqa: F401

from latentbench import cluster, registry
from latentbench.errors import UsageError

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
            silence_logs=50,
        ) as running,
        distributed.Client(running, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def address(dask):
    dask.wait_for_workers(2)
    dask.run(os.chdir, Path.cwd())
    return dask.scheduler.address


def test_killing_a_dask_worker_in_mid_run_changes_no_score(dask, address):
    # The plugin and the task's data reach the workers although the file is gone by then.
    plugin = Path("mine.py")
    plugin.write_text(
        "import dataclasses, latentbench as lb, toy_plugin\n"
        "@lb.register_model('mine')\n@dataclasses.dataclass(frozen=True)\n"
        "class Mine(toy_plugin.Guess):\n    trouble: str = 'hang'\n"
    )
    shutil.copy(plugin, "copy")
    with registry.plugins([TOY, plugin]), ThreadPoolExecutor(1) as background:
        task = registry.tasks()["toy"]()
        task.recording = np.arange(1000.0)
        running = background.submit(run, "mine", [("data", task)], seeds=6, scheduler=address)
        wait_until(lambda: running.done() or Path("results").exists())
        plugin.unlink()
        wait_until(lambda: running.done() or 1 in fits())
        Path("mended").touch()
        hung = psutil.Process(int(fits(1)[fits().index(1)]))
        assert hung.ppid() in dask.run(os.getpid).values()
        os.kill(hung.ppid(), signal.SIGKILL)
        found = running.result()
        shutil.copy("copy", plugin)
        assert draws(found) == draws(run("mine", [("data", task)], seeds=6, results="local"))
    assert len(list(Path("results").rglob("*.json"))) == 6
    wait_until(
        lambda: not any(psutil.pid_exists(int(pid)) for pid in fits(1)[:-6] if pid != hung.pid), 10
    )


def test_a_crash_costs_one_cell_on_a_cluster_too(address):
    found = run("guess[trouble=die]", scheduler=address)
    assert [record.status for record in found] == ["ok", "failed", "ok"]


def test_workers_with_other_code_are_refused(address, monkeypatch):
    monkeypatch.setattr(cluster, "_harness", lambda: "another")
    with pytest.raises(UsageError, match="another version"):
        run(scheduler=address)


def test_an_address_with_no_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_S", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="cannot reach a Dask scheduler"):
            run(scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")
