"""The cart-pole, which we take to be the experiment behind the VCDT slides' table."""

import numpy as np

from latentbench.benchmarks import papers
from latentbench.data.systems import CARTPOLE
from latentbench.declarations import Beats, Claim, Published
from latentbench.registry import register_task
from latentbench.scoring import Outcomes
from latentbench.task import Dataset, Task

LINEAR, NONLINEAR = papers.FACTORISED
METRICS = {"NLPP": "nlpp_paper", "RMSE": "rmse_paper"}
SLIDES = {
    LINEAR: {"NLPP": 2.268, "RMSE": 3.548},
    NONLINEAR: {"NLPP": 1.847, "RMSE": 2.974},
    "vcdt": {"NLPP": 0.694, "RMSE": 2.139},
}
CAPTION = (
    "The table of the VCDT slides beside our cart-pole. The protocol is inferred: the slides name "
    "neither the experiment nor the convention. Ours take a step's four outputs together, and "
    "score the forecast steps alone."
)


@register_task("cartpole")
class Cartpole(Task):
    """A pole that falls from upright on a cart under random forces, seen through noise."""

    suite = "vcdt"
    suite_models = (*papers.GP_MODELS, *papers.REFERENCES)
    horizon = 10
    output_names = state_names = (
        "position (m)",
        "angle (rad)",
        "velocity (m/s)",
        "angular velocity (rad/s)",
    )
    forecast_metrics = (*Task.forecast_metrics, *METRICS.values())
    claims = tuple(
        Claim(
            "VCDT",
            f"In {name}, VCDT beats factorised non-linear, which beats factorised linear.",
            (Beats("vcdt", NONLINEAR, metric), Beats(NONLINEAR, LINEAR, metric)),
        )
        for name, metric in METRICS.items()
    )
    published = tuple(
        Published("vcdt-slides", CAPTION, name, {m: SLIDES[m][name] for m in SLIDES}, (metric,))
        for name, metric in METRICS.items()
    )

    def make(self, seed: int) -> Dataset:
        rng = np.random.default_rng(seed)
        splits = papers.draw_splits(CARTPOLE, (30, 10, 30), 20, rng, input_bounds=(5.0,))
        return Dataset(*splits, latent_dim=4, system=CARTPOLE)

    def judge_forecasts(self, outcomes: Outcomes) -> dict[str, float]:
        """The paper's likely convention takes a step's four outputs together."""
        return super().judge_forecasts(outcomes) | {
            "nlpp_paper": outcomes.joint_nlpp.mean(),
            "rmse_paper": np.sqrt(outcomes.squared_error.sum(axis=-1).mean()),
        }
