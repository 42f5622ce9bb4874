"""Linear dynamics with linear emissions (RP-LDS section 4.1)."""

import numpy as np

from latentbench.benchmarks import papers
from latentbench.data.systems import rotating
from latentbench.declarations import Claim, Comparable, ScoreFigure
from latentbench.registry import register_task
from latentbench.task import Dataset, Task


class Linear(Task):
    suite = "rp-lds"
    suite_models = (*papers.NETWORK_MODELS, *papers.REFERENCES)
    protocol = papers.for_each(papers.NETWORK_MODELS, network="affine", steps=1000)
    variants = ("rp-lds[em=false]",)
    tune_by = "r2"
    claims = (
        Claim(
            "RP-LDS",
            "Figure 2a: RP-LDS is comparable to the other models on the linear tasks.",
            (Comparable("rp-lds", papers.BASELINES),),
        ),
    )
    figures = (
        ScoreFigure("figure-2a", "RP-LDS figure 2a: linear dynamics and emissions.", ("r2",)),
    )
    latents: int
    outputs: int

    def make(self, seed: int) -> Dataset:
        rng = np.random.default_rng(seed)
        system = rotating(self.latents, self.outputs, rng)
        splits = papers.draw_splits(system, papers.RP_LDS_COUNTS, 200, rng)
        return Dataset(*splits, latent_dim=self.latents, system=system)


@register_task("linear-3x5")
class Small(Linear):
    """A linear-Gaussian system with 3 latents and 5 outputs."""

    quick = True
    latents, outputs = 3, 5


@register_task("linear-5x10")
class Medium(Linear):
    """A linear-Gaussian system with 5 latents and 10 outputs."""

    latents, outputs = 5, 10


@register_task("linear-10x20")
class Large(Linear):
    """A linear-Gaussian system with 10 latents and 20 outputs."""

    latents, outputs = 10, 20
