"""Linear dynamics with non-linear emissions (RP-LDS section 4.2 and appendix B.2)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench.benchmarks import papers
from latentbench.data.systems import swiss_roll
from latentbench.declarations import Claim, NearOne, OwnFigure, ScoreFigure
from latentbench.registry import register_task
from latentbench.task import Dataset, Task

if TYPE_CHECKING:
    from latentbench.report.canvas import Canvas
    from latentbench.report.results import Entry


def draw_roll(canvas: Canvas, entries: Sequence[Entry]) -> None:
    rng = np.random.default_rng(0)
    system = swiss_roll(rng)
    # These states cover the roll evenly.
    states = 10 * np.arctanh(rng.uniform(-1, 1, (2000, 2)))
    clean = system.emit(states)
    clouds = {"without noise": clean, "with noise": rng.normal(clean, np.sqrt(system.noise))}
    layout: dict[str, Any] = {
        "panel": (2.5, 2.5),
        "gap": (0.4, 0),
        "left": 0.1,
        "right": 0.4,
        "bottom": 0.2,
    }
    for axes, title in zip(canvas.grid(1, 2, projection="3d", **layout), clouds, strict=True):
        axes.scatter(*clouds[title].T, c=np.tanh(states[:, 0] / 10), cmap="viridis", s=3, lw=0)
        axes.set(title=title, xlabel="output 1", ylabel="output 2", zlabel="output 3")
        axes.set(xticks=(-1, 0, 1), yticks=(-1, 0, 1), zticks=(0, 1))
        axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), zlim=(0, 1))
        axes.tick_params(pad=-3)
        axes.xaxis.labelpad = axes.yaxis.labelpad = axes.zaxis.labelpad = -7
        axes.set_box_aspect((1, 1, 0.5), zoom=0.85)
        axes.view_init(elev=60)


@register_task("swiss-roll")
class SwissRoll(Task):
    """A rotating plane, seen through the Swiss roll in three dimensions."""

    suite = "rp-lds"
    suite_models = (*papers.NETWORK_MODELS, *papers.REFERENCES)
    protocol = papers.for_each(papers.NETWORK_MODELS, network="mlp", width=5)
    grid = papers.for_each(papers.NETWORK_MODELS, depth=(1, 2))
    tune_by = "r2"
    claims = (
        Claim(
            "RP-LDS",
            "Figure 2b: RP-LDS and the SVAE are near R² = 1 on the Swiss roll.",
            (NearOne("rp-lds"), NearOne("svae")),
        ),
    )
    figures = (
        ScoreFigure("figure-2b", "RP-LDS figure 2b: the Swiss roll.", ("r2",), papers.R2_SPAN),
        OwnFigure("figure-3", "RP-LDS figure 3: the roll, coloured by the first state.", draw_roll),
    )

    def make(self, seed: int) -> Dataset:
        rng = np.random.default_rng(seed)
        system = swiss_roll(rng)
        splits = papers.draw_splits(system, papers.RP_LDS_COUNTS, 200, rng)
        return Dataset(*splits, latent_dim=2, system=system)
