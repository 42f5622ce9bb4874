import json
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from harness_tools import EXAMPLES, TOY, command, in_empty_folder, run  # noqa: F401

import latentbench as lb
from latentbench import cli, speed


def status(*arguments):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit) as stop:
        cli.main([str(argument) for argument in arguments])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return stop.value.code


@pytest.mark.parametrize(("argument", "slow"), [("--help", "jax"), ("list", "gpjax")])
def test_quick_commands_import_nothing_slow(argument, slow):
    python = [sys.executable, "-X", "importtime", "-m", "latentbench", argument]
    done = subprocess.run(python, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {slow, "pandas", "matplotlib", "sklearn", "distributed"}


def test_list_shows_plugins_with_their_settings(capsys):
    assert status("list", "--plugin", TOY) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("toy", "value=1  trouble=no", "pca (floor)"))


@pytest.mark.parametrize(
    "arguments", [("run", "--model", "pcb"), ("run", "--seeds", "x"), ("report", "--results", "no")]
)
def test_a_mistake_is_one_line_and_status_2(arguments, capsys):
    assert status(*arguments) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_check_sets_the_status(capsys):
    assert status("check", "autoregression", "--plugin", EXAMPLES / "numpy_model.py") == 0
    assert status("check", "guess", "--plugin", TOY) == 1
    assert "has no smooth or forecast" in capsys.readouterr().out


def test_folders_merge_in_a_report():
    run(results="one")
    run(set="guess.value=2", results="two")
    assert status("report", "--results", "one", "--results", "two", "--metric", "error") == 0
    summary = pd.read_csv("reports/summary.csv").set_index("model")
    assert summary["mean"].to_dict() == {"guess": 0.25, "guess[value=2]": 1.25}


def test_python_gets_the_scores_as_a_frame():
    frame = lb.run("toy", "guess", plugins=TOY, seeds=2, debug=True, reports=None)
    assert frame.query("metric == 'error'")[["seed", "value"]].values.tolist() == [
        [0, 0.25],
        [1, 0.25],
    ]
    assert not Path("reports").exists()


def test_speed_prints_json(monkeypatch, capsys):
    monkeypatch.setattr(speed, "measure", lambda workloads, models: [{"workload": workloads[0]}])
    assert status("speed", "--json", "--workload", "kink") == 0
    assert json.loads(capsys.readouterr().out) == [{"workload": "kink"}]


def test_debug_stops_at_a_breakpoint():
    Path("paused.py").write_text(
        TOY.read_text().replace("value = self.value", "breakpoint()\n        value = 1")
    )
    arguments = "--plugin", "paused.py", "--task", "toy", "--model", "guess", "--debug"
    process = command("run", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    shown = process.communicate("p 'latents', problem.latent_dim\nimport os; os._exit(0)\n")[0]
    assert "('latents', 1)" in shown
