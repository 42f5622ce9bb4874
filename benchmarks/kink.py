"""The kink function under heavy noise: is the posterior over the transition calibrated?"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench import metrics, scoring
from latentbench.artefacts import compact
from latentbench.benchmarks import papers
from latentbench.contract import Emission
from latentbench.data.systems import KINK, kink, simulate
from latentbench.declarations import Beats, Claim, Grows, OwnFigure
from latentbench.registry import register_task
from latentbench.task import Dataset, Part, Scores, Task

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

    from latentbench.report.canvas import Canvas
    from latentbench.report.results import Entry

GRID = np.linspace(-4, 2, 121)
TIMED_LENGTHS = (128, 256, 512, 1024)
TRANSITION_METRICS = ("transition_rmse", "transition_nlpp", "transition_coverage90")


def draw_calibration(canvas: Canvas, entries: Sequence[Entry]) -> None:
    kept = {entry: found for entry in entries if (found := entry.artefacts("transition"))}
    if not kept:
        return
    seed = min(min(found) for found in kept.values())
    shown = [entry for entry in kept if seed in kept[entry]][:9]
    for axes, entry in zip(canvas.small_multiples(shown, panel=(1.9, 1.7)), shown, strict=True):
        x, mean, sd, y = (np.array(kept[entry][seed][name]) for name in ("x", "mean", "sd", "y"))
        dots = {"marker": ".", "markersize": 3, "linestyle": "", "color": "0.7"}
        axes.plot(y[:-1], y[1:], zorder=0, **canvas.key("successive observations", **dots))
        axes.plot(x, kink(x), **canvas.key("true f", color="black", linestyle="--", linewidth=0.9))
        axes.plot(x, mean, color=canvas.colour(entry), linewidth=1.5)
        band = mean - 1.645 * sd, mean + 1.645 * sd
        axes.fill_between(x, *band, color=canvas.colour(entry), alpha=0.3, linewidth=0)
        axes.set(xlim=(x[0], x[-1]), ylim=(-5.5, 3), yticks=(-4, -2, 0, 2))
        axes.set(xlabel="state", ylabel="next state")


def draw_cost(canvas: Canvas, entries: Sequence[Entry]) -> None:
    kept = {entry: found for entry in entries if (found := entry.artefacts("cost"))}
    if not kept:
        return
    (axes,) = canvas.grid(1, 1, panel=(3.4, 2.4))
    for entry, by_seed in kept.items():
        lengths = np.array(next(iter(by_seed.values()))["length"])
        times = 1000 * np.array([cost["cpu_s"] for cost in by_seed.values()])
        axes.plot(lengths, times.mean(axis=0), **canvas.line(entry))
        axes.plot(lengths, times.T, ".", color=canvas.colour(entry), markersize=3.5)
    axes.set(xscale="log", yscale="log", xlabel="sequence length T", ylabel="CPU time (ms)")
    top = axes.get_ylim()[1]
    for power, label in ((1, "T"), (3, "T³")):
        guide = top / 10 * (lengths[:2] / lengths[1]) ** power
        axes.plot(lengths[:2], guide, color="0.6", linewidth=0.7)
        axes.annotate(
            label, (lengths[0], guide[0]), (-3, -2), textcoords="offset points", ha="right"
        )
    axes.margins(x=0.1)
    canvas.log_ticks(axes.yaxis)
    axes.set_xticks(lengths, map(str, lengths))
    axes.minorticks_off()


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
    claims = (
        Claim(
            "VCDT",
            "Non-factorised posteriors are better calibrated than factorised ones.",
            tuple(
                Beats(model, other, "transition_nlpp")
                for model in ("vcdt", "gpssm-cubic")
                for other in papers.FACTORISED
            ),
        ),
        Claim(
            "VCDT",
            "VCDT's cost is linear in T, where the full non-factorised posterior's is cubic.",
            (Grows("vcdt", 1), Grows("gpssm-cubic", 3)),
        ),
    )
    figures = (
        OwnFigure(
            "kink-calibration",
            "Each model's posterior over the transition function, with its 90% band, for one seed.",
            draw_calibration,
        ),
        OwnFigure(
            "cost-against-length",
            "The cost of estimating the bound from one sampled trajectory. Lines are means, dots "
            "are seeds, and the grey guides grow as T and T³.",
            draw_cost,
        ),
    )

    def make(self, seed: int) -> Dataset:
        splits = papers.draw_splits(KINK, (1, 10, 30), 120, np.random.default_rng(seed))
        emission = Emission(np.eye(1), np.zeros(1), KINK.noise.copy())
        return Dataset(*splits, latent_dim=1, emission=emission, system=KINK)

    def metric_names(self) -> tuple[str, ...]:
        return (*super().metric_names(), *TRANSITION_METRICS)

    def parts(self, dataset: Dataset) -> list[tuple[tuple[str, ...], Part]]:
        return [*super().parts(dataset), (TRANSITION_METRICS, self.score_transition)]

    def score_transition(self, fitted: Any, dataset: Dataset, key: PRNGKeyArray) -> Scores:
        """The posterior over f against the true f, at the test sequences' true states."""
        assert dataset.test.truth is not None
        states = dataset.test.truth.ravel()
        points = np.concatenate([states, GRID])[:, None]
        moments = np.stack(scoring.transition(fitted, points, points[:, :0]))[..., 0]
        (mean, variance), (curve, spread) = np.split(moments, [len(states)], axis=1)
        true = kink(states)
        values = {"transition_rmse": np.sqrt(np.mean((mean - true) ** 2))}
        if not variance.any():
            reason = "the model gives f no uncertainty"
            return Scores(values, dict.fromkeys(TRANSITION_METRICS[1:], reason))
        values |= {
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
            while len(times) < 2 or (len(times) < 100 and sum(times[1:]) < 0.2):
                began = time.process_time()
                float(fitted.bound(data, key=key))
                times.append(time.process_time() - began)
            seconds.append(min(times[1:]))
        return {"cost": {"length": list(TIMED_LENGTHS), "cpu_s": seconds}}
