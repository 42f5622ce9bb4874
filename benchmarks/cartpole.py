"""The cart-pole, which we take to be the experiment behind the VCDT slides' table."""

import numpy as np

from latentbench.benchmarks import papers
from latentbench.data.systems import CARTPOLE
from latentbench.registry import register_task
from latentbench.scoring import Outcomes
from latentbench.task import Dataset, Task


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
    forecast_metrics = (*Task.forecast_metrics, "nlpp_paper", "rmse_paper")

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
