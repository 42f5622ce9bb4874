"""What the tasks of each paper share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from latentbench.contract import LinearSystem, NonlinearSystem
from latentbench.data import downloads
from latentbench.data.systems import simulate
from latentbench.task import Split, Task

REFERENCES = ("pca", "persistence", "linear-ssm", "oracle")
BASELINES = ("svae", "dkf", "dkf-mf", "dkf-cnn")
NETWORK_MODELS = ("rp-lds", *BASELINES)
FACTORISED = ("gpssm-factorised-linear", "gpssm-factorised-nonlinear")
GP_MODELS = (*FACTORISED, "gpssm-cubic", "vcdt")
#: Training, validation and test sequences in the tasks of the RP-LDS paper.
RP_LDS_COUNTS = (100, 20, 50)
R2_SPAN = (0.0, 1.0)


def for_each(models: Iterable[str], **settings: Any) -> dict[str, dict[str, Any]]:
    return {model: dict(settings) for model in models}


def draw_splits(
    system: LinearSystem | NonlinearSystem,
    counts: tuple[int, int, int],
    steps: int,
    rng: np.random.Generator,
    input_bounds: tuple[float, ...] = (),
) -> tuple[Split, Split, Split]:
    """Training, validation and test sequences, with each input uniform within its bound."""
    bound = np.array(input_bounds)
    train, validation, test = (
        Split(*simulate(system, own.uniform(-bound, bound, (count, steps, len(bound))), own))
        for count, own in zip(counts, rng.spawn(3), strict=True)
    )
    return train, validation, test


class Downloaded(Task):
    """A task on outside data."""

    outside_data = True
    source: downloads.Source

    def prepare(self) -> None:
        downloads.fetch(self.source)

    def has_data(self) -> bool:
        return downloads.is_present(self.source)
