"""Real processes that fail, die, hang, grow and are interrupted."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from harness_tools import TOY, command, draws, fits, in_empty_folder, run, wait_until  # noqa: F401

from latentbench import machine, records, workers


def toy_command(*arguments, **how):
    return command("run", "--plugin", TOY, "--task", "toy", *arguments, **how)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("trouble", "limits", "reason"),
    [
        ("raise", {}, "RuntimeError: the toy broke"),
        ("nan", {}, "the fit diverged"),
        ("die", {}, "the worker died (SIGKILL"),
        ("hang", {"time_limit": 6}, "passed the time limit of 6 s"),
        ("grow", {"memory_limit": 0.6}, "passed the memory limit of 0.6 GB"),
    ],
)
def test_trouble_costs_one_cell_which_the_next_run_tries_again(trouble, limits, reason):
    found = run(f"guess[trouble={trouble}]", jobs=1, **limits)
    assert [record.status for record in found] == ["ok", "failed", "ok"]
    assert reason in found[1].reason and not found[1].scores
    Path("mended").touch()
    assert [record.status for record in run(f"guess[trouble={trouble}]")] == ["ok"] * 3
    assert fits() == [0, 1, 2, 1]


def test_a_failure_shows_its_traceback_and_sets_the_exit_status():
    process = toy_command("--model", "guess[trouble=raise]", "--jobs", 1)
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert 'raise RuntimeError("the toy broke")' in errors
    assert "the toy broke" in Path("reports/scores.csv").read_text()


def test_debug_raises_the_error_itself():
    with pytest.raises(RuntimeError, match="the toy broke"):
        run("guess[trouble=raise]")


def test_a_model_that_declines_is_no_failure_and_is_not_asked_again():
    for _ in range(2):
        assert run("guess[trouble=decline]")[1].status == "not-applicable"
    assert fits() == [0, 1, 2]


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)],
    ids=["ctrl-c", "sigkill"],
)
def test_an_interrupted_run_leaves_no_worker_and_resumes(send, number, status):
    process = toy_command("--model", "guess[trouble=hang]", "--jobs", 1)
    try:
        wait_until(lambda: len(fits()) == 2 and any(Path("results").rglob("*.json")))
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        assert process.wait(5) == status
        wait_until(lambda: not any(map(alive, family)), 5)
        assert "Traceback" not in process.communicate()[1]
    finally:
        process.kill()
    Path("mended").touch()
    resumed = run("guess[trouble=hang]")
    assert fits() == [0, 1, 1, 2]
    assert draws(resumed) == draws(run("guess[trouble=hang]", results="unbroken"))


def test_two_runs_share_a_folder_and_count_each_cell_once():
    processes = [toy_command("--model", "guess", "--seeds", 40, "--jobs", 1) for _ in range(2)]
    errors = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    found = sorted(records.read_folder("results"), key=lambda record: record.seed)
    assert draws(found) == draws(run(seeds=40, results="alone"))


def test_scores_do_not_depend_on_the_number_of_workers():
    rows = ["guess", "guess[value=2]"]
    assert draws(run(rows, jobs=2)) == draws(run(rows[::-1], results="other"))
    assert len(set(fits(1))) == 3


def test_seeds_share_a_process_until_it_has_grown(monkeypatch):
    run(jobs=1)
    monkeypatch.setattr(workers, "RETIRE_BYTES", 1)
    run(jobs=1, seeds=2, results="other")
    assert len(set(fits(1)[:3])) == 1 and len(set(fits(1)[3:])) == 2


def test_a_worker_has_one_thread_for_xla_and_for_blas(monkeypatch):
    for name in machine.ONE_THREAD:
        monkeypatch.setenv(name, "2")

    def threads():
        import jax.numpy as jnp
        import threadpoolctl

        (jnp.ones((300, 300)) @ jnp.ones((300, 300))).block_until_ready()
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}, os.environ[
            "PJRT_NPROC"
        ]

    with workers.Worker() as worker:
        assert worker.call(threads) == ({1}, "1")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_number_of_workers_respects_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert machine.default_jobs() == (len(machine.gpus()) or 1)
    finally:
        os.sched_setaffinity(0, allowed)


def test_each_gpu_gets_one_worker_that_takes_memory_as_it_needs_it(monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: ["2", "5"])
    environments = [machine.worker_environment(index) for index in range(3)]
    assert machine.default_jobs() == 2
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments] == ["2", "5", "2"]
    assert environments[0]["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
