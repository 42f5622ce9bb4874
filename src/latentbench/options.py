"""The options of `run`, which `compare` and `tune` share, for the command line and for Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from latentbench.errors import UsageError

QUICK_BUDGET = 0.05
MAX_SEEDS = 100_000
MAX_CANDIDATES = 500


def repeatable(option: str) -> Parameter:
    return Parameter(name=option, negative=(), show_default=False, json_list=False)


Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Plugins = Annotated[Sequence[Path], repeatable("--plugin")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CellOptions:
    """Which cells, and where they are fitted.

    Parameters
    ----------
    tasks
        A task to run. Repeatable.
    models
        A model, or a variant such as 'svae[mask=40]'. Repeatable.
    plugins
        A Python file that registers models or tasks. Repeatable.
    set
        MODEL.KEY=VALUE: run that variant in place of the model. Repeatable.
    suite
        One paper's tasks and models: rp-lds or vcdt.
    jobs
        Worker processes. By default one for each CPU allowed, or for each GPU.
    debug
        Fit in this process, and stop at the first error or breakpoint.
    scheduler
        The address of a Dask scheduler to fit on.
    time_limit
        Wall-clock seconds after which a cell fails.
    memory_limit
        Gigabytes above which a cell fails.
    results
        The folder of records.
    settings
        The folder of your own tuned settings.
    """

    tasks: Annotated[Sequence[str], repeatable("--task")] = ()
    models: Annotated[Sequence[str], repeatable("--model")] = ()
    plugins: Plugins = ()
    set: Annotated[Sequence[str], repeatable("--set")] = ()
    suite: str | None = None
    jobs: int | None = None
    debug: Flag = False
    scheduler: str | None = None
    time_limit: float | None = None
    memory_limit: float | None = None
    results: Path = Path("results")
    settings: Path = Path("settings")

    def __post_init__(self) -> None:
        for name in ("tasks", "models", "plugins", "set"):
            value = getattr(self, name)
            self._put(
                name, (value,) if isinstance(value, str | os.PathLike) else tuple(value or ())
            )
        self._paths("results", "settings")
        self._positive("jobs", "time_limit", "memory_limit")
        if self.debug and self.scheduler:
            raise UsageError("--debug fits in this process, so it cannot go with --scheduler")

    def _put(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _paths(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                self._put(name, Path(getattr(self, name)).expanduser())

    def _positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"--{name.replace('_', '-')} must be positive, not {value}")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunOptions(CellOptions):
    """The options of a run.

    Parameters
    ----------
    seeds
        How many seeds: by default 3, or 2 with --quick, or 1 in compare.
    quick
        A twentieth of the training, on a few tasks unless --task names some.
    keep_models
        Save each fitted model beside its record.
    reports
        The folder for the report.
    """

    seeds: int | None = None
    quick: Flag = False
    keep_models: Flag = False
    reports: Path | None = Path("reports")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._paths("reports")
        self._positive("seeds")
        if self.seed_count > MAX_SEEDS:
            raise UsageError(f"--seeds is at most {MAX_SEEDS}; the seeds above are for tuning")

    @property
    def seed_count(self) -> int:
        return self.seeds or (2 if self.quick else 3)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TuneOptions(CellOptions):
    """The options of a search.

    Parameters
    ----------
    candidates
        How many settings each model may try, its defaults among them.
    budget
        The share of the full training in the last round: 1 by default.
    seeds
        How many seeds each candidate is fitted on.
    quick
        A budget of a twentieth, on a few tasks unless --task names some.
    ship
        Write the package's own settings, in place of yours.
    """

    candidates: int = 9
    budget: float | None = None
    seeds: int = 1
    quick: Flag = False
    ship: Flag = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("candidates", "budget", "seeds")
        if self.candidates > MAX_CANDIDATES or self.seeds > MAX_SEEDS or self.share > 100:
            raise UsageError(
                f"a search takes at most {MAX_CANDIDATES} candidates, {MAX_SEEDS} seeds "
                "and a budget of 100"
            )

    @property
    def share(self) -> float:
        return self.budget or (QUICK_BUDGET if self.quick else 1.0)
