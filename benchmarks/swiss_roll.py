"""Linear dynamics with non-linear emissions (RP-LDS section 4.2 and appendix B.2)."""

import numpy as np

from latentbench.benchmarks import papers
from latentbench.data.systems import swiss_roll
from latentbench.registry import register_task
from latentbench.task import Dataset, Task


@register_task("swiss-roll")
class SwissRoll(Task):
    """A rotating plane, seen through the Swiss roll in three dimensions."""

    suite = "rp-lds"
    suite_models = (*papers.NETWORK_MODELS, *papers.REFERENCES)
    protocol = papers.for_each(papers.NETWORK_MODELS, network="mlp", width=5)
    grid = papers.for_each(papers.NETWORK_MODELS, depth=(1, 2))
    tune_by = "r2"

    def make(self, seed: int) -> Dataset:
        rng = np.random.default_rng(seed)
        system = swiss_roll(rng)
        splits = papers.draw_splits(system, papers.RP_LDS_COUNTS, 200, rng)
        return Dataset(*splits, latent_dim=2, system=system)
