"""The kink function under heavy noise: is the posterior over the transition calibrated?"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench import metrics, scoring
from latentbench.artefacts import compact
from latentbench.benchmarks import papers
from latentbench.contract import Emission
from latentbench.data.systems import KINK, kink, simulate
from latentbench.registry import register_task
from latentbench.task import Dataset, Part, Scores, Task

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

GRID = np.linspace(-3.6, 1.6, 105)
TIMED_LENGTHS = (128, 256, 512, 1024)


@register_task("kink")
class Kink(Task):
    """One short, noisy sequence from a one-dimensional system with a known emission."""

    suite = "vcdt"
    suite_models = (*papers.GP_MODELS, *papers.REFERENCES)
    quick = True
    protocol = papers.for_each(papers.GP_MODELS, mean_function="zero")
    horizon = 5
    output_names = ("observation",)
    state_names = ("state",)

    def make(self, seed: int) -> Dataset:
        splits = papers.draw_splits(KINK, (1, 10, 30), 120, np.random.default_rng(seed))
        emission = Emission(np.eye(1), np.zeros(1), KINK.noise.copy())
        return Dataset(*splits, latent_dim=1, emission=emission, system=KINK)

    def parts(self, dataset: Dataset) -> list[tuple[tuple[str, ...], Part]]:
        names = ("transition_rmse", "transition_nlpp", "transition_coverage90")
        return [*super().parts(dataset), (names, self.score_transition)]

    def score_transition(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        """The posterior over f against the true f, at the test sequences' true states."""
        assert dataset.test.truth is not None
        states = dataset.test.truth.ravel()
        points = np.concatenate([states, GRID])[:, None]
        moments = np.stack(scoring.transition(fitted, points, points[:, :0]))[..., 0]
        (mean, variance), (curve, spread) = np.split(moments, [len(states)], axis=1)
        true = kink(states)
        values = {
            "transition_rmse": np.sqrt(np.mean((mean - true) ** 2)),
            "transition_nlpp": -metrics.log_normal(true, mean, variance).mean(),
            "transition_coverage90": metrics.covered90(true, mean[None], variance[None]).mean(),
        }
        kept = {
            "x": GRID,
            "mean": curve,
            "sd": np.sqrt(spread),
            "y": dataset.train.data.flat.ravel(),
        }
        return Scores(values, artefacts={"transition": {k: compact(v) for k, v in kept.items()}})

    def measure(self, fitted: Any, *, key: PRNGKeyArray) -> dict[str, Any]:
        """The CPU time of one estimate of the bound at each length, if the model has `bound`."""
        if not hasattr(fitted, "bound"):
            return {}
        seconds = []
        for length in TIMED_LENGTHS:
            data, _ = simulate(KINK, np.zeros((1, length, 0)), np.random.default_rng(length))
            times: list[float] = []
            # The first call compiles. Of the rest the fastest is the least disturbed.
            while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 0.2):
                began = time.process_time()
                float(fitted.bound(data, key=key))
                times.append(time.process_time() - began)
            seconds.append(min(times[1:]))
        return {"cost": {"length": list(TIMED_LENGTHS), "cpu_s": seconds}}
