"""A task and models that cost nothing, and misbehave on request. Tests load it as a plugin."""

import dataclasses
import os
import signal
import time
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

import latentbench as lb
from latentbench.task import Scores


@lb.register_task("toy")
class Toy(lb.Task):
    """Each split is a constant: the seed, 0.25 and 0.75. The score is the distance to it."""

    tune_by = "error"

    def make(self, seed):
        splits = [lb.Split(lb.Sequences(np.full((2, 4, 1), x))) for x in (seed, 0.25, 0.75)]
        return lb.Dataset(*splits, latent_dim=1)

    def score(self, fitted, dataset, *, key):
        error = abs(fitted.value - dataset.test.data.flat.mean())
        return Scores({"error": error, "r2": -error, "draw": fitted.draw, "bits": fitted.bits})


@dataclasses.dataclass(frozen=True)
class Fitted:
    value: float
    draw: float
    bits: int


@lb.register_model("guess")
@dataclasses.dataclass(frozen=True)
class Guess:
    """Logs each fit. It does what `trouble` says on seed 1, unless the file `mended` exists."""

    value: float = 1.0
    trouble: Literal["no", "raise", "nan", "die", "hang", "grow", "x64", "decline"] = "no"
    grid: ClassVar = {"value": (0.0, 0.25, 0.5, 0.75, 2.0)}

    def fit(self, problem, *, key):
        import jax

        seed = int(problem.train.flat[0, 0, 0])
        with Path("fits.log").open("a") as log:
            print(seed, os.getpid(), problem.budget, self.value, file=log)
        bits = 8 * jax.dtypes.canonicalize_dtype(float).itemsize
        value = self.value
        match self.trouble if seed == 1 and not Path("mended").exists() else "no":
            case "raise":
                raise RuntimeError("the toy broke")
            case "decline":
                raise lb.NotApplicable("the toy declines")
            case "nan":
                value = np.nan
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(120)
            case "grow":
                self.__dict__["ballast"] = np.ones(80_000_000)
                time.sleep(120)
            case "x64":
                jax.config.update("jax_enable_x64", True)
        return Fitted(value, lb.numpy_rng(key).random(), bits)
