import subprocess
import sys
import time
from pathlib import Path

import pytest

from latentbench.options import RunOptions
from latentbench.runner import run_records

TOY = Path(__file__).with_name("toy_plugin.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(models="guess", tasks="toy", plugins=(), **options):
    """In this process unless `jobs` or `scheduler` is given, which saves starting a worker."""
    options = {"debug": not options.keys() & {"jobs", "scheduler"}, "reports": None} | options
    return run_records(RunOptions(tasks=tasks, models=models, plugins=[TOY, *plugins], **options))


def fits(column=0):
    """The seed (0), process (1), budget (2) or value (3) of each toy fit so far."""
    log = Path("fits.log")
    return (
        [float(line.split()[column]) for line in log.read_text().splitlines()]
        if log.exists()
        else []
    )


def draws(records):
    return [record.scores["draw"] for record in records]


def command(*arguments, **how):
    return subprocess.Popen(
        [sys.executable, "-m", "latentbench", *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **how,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
