"""Video of a pendulum, plain and over distracting backgrounds (RP-LDS section 4.3)."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from latentbench import metrics
from latentbench.benchmarks import papers
from latentbench.contract import Sequences
from latentbench.data import downloads, video
from latentbench.declarations import Claim, Decodes, OwnFigure, ScoreFigure
from latentbench.registry import register_task
from latentbench.task import Dataset, Split, Task

if TYPE_CHECKING:
    from jaxtyping import Float

    from latentbench.report.canvas import Canvas

STEPS = 100
#: Turns one sequence's rod into its frames.
type Painter = Callable[[np.ndarray, np.random.Generator], np.ndarray]

VELOCITY, ANGLE = ("r2_velocity",), ("r2_angle", "r2_sin")
ANGLE_CLAIM = "Figure 4: all models decode the angle on the plain pendulum, only RP-LDS on CIFAR."
ANGLE_FIGURE = ScoreFigure(
    "figure-4", "RP-LDS figure 4: decoding the angle.", ANGLE, papers.R2_SPAN
)


def only_rp_lds(metrics: tuple[str, ...]) -> tuple[Decodes, ...]:
    return tuple(Decodes(model, metrics, model == "rp-lds") for model in papers.NETWORK_MODELS)


def _film(count: int, paint: Painter, rng: np.random.Generator) -> Split:
    # The motion is drawn first, so a seed gives the same motion over every background.
    states = video.swing(count, STEPS, rng)
    frames = np.empty((count, STEPS, video.SIDE, video.SIDE))
    for n, angles in enumerate(states[..., 0]):
        frames[n] = paint(video.rod(angles), rng)
    return Split(Sequences(frames), states)


def draw_frames(task: Video, canvas: Canvas) -> None:
    """Frames 0, 10, ..., 40 of some random sequences, a sequence to a column."""
    films = _film(8, task.painters()[0], np.random.default_rng(0))
    frames = films.data.observations[:, 0:41:10]
    framed = np.pad(frames, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=1)
    side = framed.shape[-1]
    (axes,) = canvas.grid(1, 1, panel=(4.8, 3.0), left=0.55, top=0.1)
    axes.imshow(
        np.hstack([np.vstack(film) for film in framed]), vmin=0, vmax=1, interpolation="none"
    )
    axes.set_xticks(side * (np.arange(8) + 0.5), map(str, range(1, 9)))
    axes.set_yticks(side * (np.arange(5) + 0.5), map(str, range(0, 41, 10)))
    axes.set(xlabel="sequence", ylabel="frame")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


class Video(Task):
    suite_models = (*papers.NETWORK_MODELS, *papers.REFERENCES)
    tune_by = "r2_velocity"
    samples = 32
    state_names = ("angle (rad)", "angular velocity (rad/s)")
    latent_metrics = ("r2", "r2_angle", "r2_velocity", "r2_sin", "r2_velocity_swinging")

    @abc.abstractmethod
    def painters(self) -> Sequence[Painter]:
        """One each for the training, validation and test sequences."""

    def make(self, seed: int) -> Dataset:
        streams = np.random.default_rng(seed).spawn(3)
        train, validation, test = map(
            _film, papers.RP_LDS_COUNTS, self.painters(), streams, strict=True
        )
        return Dataset(train, validation, test, latent_dim=3)

    def targets(self, truth: Float[np.ndarray, "N T 2"]) -> Float[np.ndarray, "N T 3"]:
        return np.concatenate([truth, np.sin(truth[..., :1])], axis=-1)

    def judge_latents(
        self, targets: Float[np.ndarray, "N T 3"], decoded: Float[np.ndarray, "N T 3"]
    ) -> dict[str, float]:
        angle, velocity, sine = metrics.r2(targets, decoded)
        # The wrapped angle jumps only where the rod goes over the top.
        swinging = (np.abs(np.diff(targets[..., 0])) < np.pi).all(axis=1)
        return {
            "r2": (angle + velocity) / 2,
            "r2_angle": angle,
            "r2_velocity": velocity,
            "r2_sin": sine,
            "r2_velocity_swinging": metrics.r2(targets[swinging], decoded[swinging])[1],
        }


@register_task("pendulum")
class Pendulum(Video):
    """A white rod on black, with pixel noise."""

    suite = "rp-lds"
    protocol = papers.for_each(papers.BASELINES, mask=0)
    variants = ("svae[mask=40]",)
    claims = (
        Claim(
            "RP-LDS",
            "Figure 2c: without masking, only RP-LDS decodes the pendulum's velocity.",
            only_rp_lds(VELOCITY),
        ),
        Claim("RP-LDS", ANGLE_CLAIM, tuple(Decodes(m, ANGLE) for m in papers.NETWORK_MODELS)),
        Claim(
            "RP-LDS",
            "The cited control: with masking, the SVAE decodes the pendulum's velocity.",
            (Decodes("svae[mask=40]", VELOCITY),),
        ),
    )
    figures = (
        ScoreFigure(
            "figure-2c",
            "RP-LDS figure 2c: decoding the velocity with no masking, beside the masked control.",
            VELOCITY,
            papers.R2_SPAN,
        ),
        ANGLE_FIGURE,
    )

    def painters(self) -> Sequence[Painter]:
        return [lambda rod, rng: rng.normal(rod, 0.05)] * 3


def _over(rod: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    return rod + (1 - rod) * backgrounds


@register_task("pendulum-cifar")
class PendulumCifar(Video, papers.Downloaded):
    """The rod over a new CIFAR-10 image in every frame."""

    suite = "rp-lds"
    source = downloads.CIFAR_10
    protocol = papers.for_each(papers.BASELINES, mask=40)
    variants = ("rp-lds[input_noise=0,weight_decay=0,whiten=false]",)
    claims = (
        Claim(
            "RP-LDS",
            "Figure 2d: on CIFAR only RP-LDS decodes the velocity, though the others use masking.",
            only_rp_lds(VELOCITY),
        ),
        Claim("RP-LDS", ANGLE_CLAIM, only_rp_lds(ANGLE)),
    )
    figures = (
        ScoreFigure(
            "figure-2d",
            "RP-LDS figure 2d: decoding the velocity over CIFAR-10. The baselines use masking.",
            VELOCITY,
            papers.R2_SPAN,
        ),
        ANGLE_FIGURE,
        OwnFigure(
            "figure-5",
            "RP-LDS figure 5: frames of the pendulum over CIFAR-10 images.",
            lambda canvas, _: draw_frames(PendulumCifar(), canvas),
            shows_outside_data=True,
        ),
    )

    def painters(self) -> Sequence[Painter]:
        def paint(pool: np.ndarray, rod: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            return _over(rod, video.grey(pool[rng.integers(len(pool), size=len(rod))]))

        first, second = map(video.read_cifar, downloads.fetch(self.source))
        return [partial(paint, pool) for pool in (first, *np.split(second, 2))]


@register_task("pendulum-clutter")
class PendulumClutter(Video):
    """The rod over generated 1/f noise, which needs no download. It is not CIFAR."""

    protocol = papers.for_each(papers.BASELINES, mask=40)
    figures = (
        OwnFigure(
            "pendulum-clutter-frames",
            "Frames of the pendulum over generated clutter.",
            lambda canvas, _: draw_frames(PendulumClutter(), canvas),
        ),
    )

    def painters(self) -> Sequence[Painter]:
        return [lambda rod, rng: _over(rod, video.clutter(len(rod), rng))] * 3
