"""The commands `inspect` and `compare`. They import what is slow only when they run."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from latentbench.comparing.options import CompareOptions
from latentbench.data.recordings.options import ReadOptions, some
from latentbench.options import Flag, RunOptions


def _flat(group: str) -> Parameter:
    return Parameter(
        name="*", group=group, negative=(), json_list=False, json_dict=False, show_default=False
    )


Files = Annotated[list[Path], Parameter(negative=(), json_list=False)]
Reading = Annotated[ReadOptions, _flat("Reading")]


def inspect(files: Files, /, *, json: Flag = False, reading: Reading = ReadOptions()) -> None:  # noqa: B008
    """Show how recordings are read.

    Parameters
    ----------
    files
        Text tables, .xlsx, .mat, .npy, .npz or .parquet files.
    json
        Print JSON.
    """
    from json import dumps

    from latentbench.data.recordings.recording import read_with

    summary = read_with(files, reading).summary()
    print(dumps(summary) if json else _describe(summary))


def compare(
    files: Files,
    /,
    *,
    reading: Reading = ReadOptions(),  # noqa: B008
    comparing: Annotated[CompareOptions, _flat("Comparing")] = CompareOptions(),  # noqa: B008
    running: RunOptions = RunOptions(),  # noqa: B008
) -> int:
    """Run the benchmark on your own recordings, with one seed unless --seeds gives more.

    Parameters
    ----------
    files
        Text tables, .xlsx, .mat, .npy, .npz or .parquet files.
    """
    from latentbench.comparing.run import compare_records
    from latentbench.runner import exit_status

    return exit_status(compare_records(files, reading, comparing, running))


def _describe(summary: dict[str, Any]) -> str:
    lengths = summary["lengths"]
    steps = f"{min(lengths)} to {max(lengths)}" if len(set(lengths)) > 1 else str(lengths[0])
    lines = {"sequences": f"{len(lengths)} ({some(summary['ids'], 8)})", "steps": steps}
    for role in ("outputs", "inputs", "truth"):
        lines[role] = f"{len(summary[role])} ({some(summary[role])})" if summary[role] else "none"
    lines["missing"] = f"{summary['missing']} of {sum(lengths) * len(summary['outputs'])} values"
    for row in ("first", "last"):
        lines[row] = some(("missing" if v is None else f"{v:.10g}" for v in summary[row]), 8)
    notes = [f"{'note':<10} {note}" for note in summary["notes"]]
    return "\n".join([*(f"{name:<10} {text}" for name, text in lines.items()), *notes])
