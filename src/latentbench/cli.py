"""The command line. Each command imports what it needs, so that `--help` is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError

from latentbench.comparing import commands
from latentbench.errors import Unavailable, UsageError, tell
from latentbench.options import Flag, Plugins, RunOptions, TuneOptions, repeatable

app = App(
    name="latentbench",
    help="A benchmark suite for latent dynamical models.",
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


@app.command
def run(*, options: RunOptions = RunOptions()) -> int:  # noqa: B008
    """Fit and score every cell that has no current record, then write the report."""
    from latentbench import runner

    return runner.exit_status(runner.run_records(options))


@app.command
def report(
    *,
    results: Annotated[Sequence[str], repeatable("--results")] = (),
    reports: Path = Path("reports"),
    tasks: Annotated[Sequence[str], repeatable("--task")] = (),
    models: Annotated[Sequence[str], repeatable("--model")] = (),
    metrics: Annotated[Sequence[str], repeatable("--metric")] = (),
    plugins: Plugins = (),
) -> None:
    """Write tables and figures from records alone.

    Parameters
    ----------
    results
        A folder of records, or the word 'published'. Repeatable. By default the published
        records, overlaid with your full-budget ones in ./results.
    reports
        The folder for the report.
    tasks
        Show only this task. Repeatable.
    models
        Show only this model. Repeatable.
    metrics
        Show only this metric. Repeatable.
    plugins
        A Python file whose tasks declare claims or figures. Repeatable.
    """
    from latentbench import collecting, files, registry
    from latentbench.report import write_report

    sources = collecting.collect(results)
    with registry.plugins(plugins), files.locked(reports):
        write_report(sources, reports, tasks=tasks, models=models, metrics=metrics)
    tell(f"Report: {reports / 'index.html'}")


@app.command
def tune(*, options: TuneOptions = TuneOptions()) -> int:  # noqa: B008
    """Search each model's grid on validation data, and write the settings that run uses."""
    from latentbench import tuning

    return int(tuning.search_all(options)[1])


@app.command
def check(model: str, /, *, plugins: Plugins = ()) -> int:
    """Test whether a model keeps the contract, and say what to mend.

    Parameters
    ----------
    model
        The model, or a variant of it.
    plugins
        A Python file that registers the model. Repeatable.
    """
    from latentbench import checking, registry

    with registry.plugins(plugins):
        findings = checking.check(model, thorough=True)
    print(*findings, sep="\n")
    return int(any(finding.status == "failed" for finding in findings))


@app.command(name="list")
def list_(*, plugins: Plugins = ()) -> None:
    """Show the tasks, the models and their settings.

    Parameters
    ----------
    plugins
        A Python file that registers models or tasks. Repeatable.
    """
    from latentbench import listing, registry

    with registry.plugins(plugins):
        print(listing.describe())


@app.command
def speed(
    *,
    json: Flag = False,
    workloads: Annotated[Sequence[str], repeatable("--workload")] = (),
    models: Annotated[Sequence[str], repeatable("--model")] = (),
) -> None:
    """Time one training step of each model, on one thread.

    Parameters
    ----------
    json
        Print a JSON list in place of a table.
    workloads
        Time only this workload. Repeatable.
    models
        Time only this model. Repeatable.
    """
    from json import dumps

    import pandas as pd

    from latentbench.speed import measure

    rows = measure(workloads, models)
    print(dumps(rows, indent=1) if json else pd.DataFrame(rows).round(2).to_string(index=False))


app.command(commands.inspect)
app.command(commands.compare)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, or 1 if a cell or check failed, 2 for a mistake, 130 if interrupted."""
    # Importing a model may start JAX's backend here, and the GPU's memory is the workers'.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Shells start background jobs with Ctrl-C ignored, and schedulers stop jobs with SIGTERM.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        status = app(arguments, exit_on_error=False, print_error=False)
    except (UsageError, Unavailable, CycloptsError) as error:
        tell(f"error: {error}")
        status = 2
    except KeyboardInterrupt:
        tell("Stopped. Finished cells are kept, and the same command resumes.")
        status = 130
    sys.exit(status or 0)
