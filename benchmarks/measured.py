"""Six measured series from system identification, each with one input and one output."""

from __future__ import annotations

import abc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latentbench.benchmarks import papers
from latentbench.contract import Sequences
from latentbench.data import downloads
from latentbench.declarations import Published
from latentbench.registry import register_task
from latentbench.scoring import Outcomes, Windows
from latentbench.task import Dataset, Split, Task

if TYPE_CHECKING:
    from jaxtyping import Float

CONTEXT, LONG_HORIZON = 100, 50


def _lin_et_al(column: str, envi: float, prssm: float, vcdt: float) -> tuple[Published]:
    caption = (
        "50-step RMSE beside Lin et al., arXiv:2312.05910, Table II. The comparison is indicative: "
        "which windows they score is not certain, and it matters threefold or more. Our rmse_50 is "
        "over all windows, and rmse_first50 over the first."
    )
    numbers = {"EnVI": envi, "PR-SSM": prssm, "VCDT, as run by Lin et al.": vcdt}
    return (Published("measured-series", caption, column, numbers, ("rmse_50", "rmse_first50")),)


def _series(table: Float[np.ndarray, "T 2"]) -> Split:
    return Split(Sequences(table[None, :, 1:].copy(), inputs=table[None, :, :1].copy()))


def _matlab(path: Path, *names: str) -> Float[np.ndarray, "T columns"]:
    from scipy.io import loadmat

    variables = loadmat(path)
    return np.column_stack([variables[name].ravel() for name in names]).astype(float)


class Measured(papers.Downloaded):
    """The first half trains. The second is forecast from every tenth step."""

    suite = "vcdt"
    suite_models = (*papers.FACTORISED, "vcdt", "persistence", "linear-ssm")
    horizon, context, stride = 30, CONTEXT, 10
    forecast_metrics = (*Task.forecast_metrics, "rmse_50", "rmse_first50")
    latent_metrics = ()

    @abc.abstractmethod
    def read(self, path: Path) -> Float[np.ndarray, "T columns"]:
        """The input and the output."""

    def split(self, table: Float[np.ndarray, "T columns"]) -> tuple[Split, Split]:
        """The training data, and the test data led by its first forecast's past."""
        half = len(table) // 2
        return _series(table[:half]), _series(table[half - CONTEXT :])

    def make(self, seed: int) -> Dataset:
        train, test = self.split(self.read(*downloads.fetch(self.source)))
        return Dataset(train, None, test, latent_dim=4)

    def windows(self, dataset: Dataset) -> Windows:
        # One long forecast from each start serves both horizons, with one compilation.
        windows = super().windows(dataset)
        return windows if dataset.only else replace(windows, horizon=LONG_HORIZON)

    def judge_forecasts(self, outcomes: Outcomes) -> dict[str, float]:
        scores = super().judge_forecasts(outcomes[:, : self.horizon])
        if outcomes.mean.shape[1] == LONG_HORIZON:
            whole = outcomes.squared_error[~np.isnan(outcomes.observed[:, -1, 0])]
            scores |= {"rmse_50": np.sqrt(whole.mean()), "rmse_first50": np.sqrt(whole[0].mean())}
        return scores


@register_task("actuator")
class Actuator(Measured):
    """A hydraulic actuator: valve opening to oil pressure (Sjöberg et al. 1995)."""

    source = downloads.ACTUATOR
    output_names = ("oil pressure",)
    published = _lin_et_al("actuator", 0.657, 0.691, 0.815)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return _matlab(path, "u", "p")


@register_task("ballbeam")
class Ballbeam(Measured):
    """A ball on a beam: the beam's angle to the ball's position (DaISy)."""

    source = downloads.BALLBEAM
    output_names = ("ball position",)
    published = _lin_et_al("ballbeam", 0.055, 0.074, 0.065)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return np.loadtxt(path)


@register_task("drive")
class Drive(Measured):
    """Coupled electric drives: voltage to rectified speed (Wigren 2010)."""

    source = downloads.DRIVE
    output_names = ("speed",)
    published = _lin_et_al("drive", 0.703, 0.647, 0.735)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return _matlab(path, "u1", "z1")


@register_task("dryer")
class Dryer(Measured):
    """A hair dryer: heater voltage to air temperature (DaISy; Ljung 1987)."""

    source = downloads.DRYER
    output_names = ("air temperature",)
    published = _lin_et_al("dryer", 0.125, 0.174, 0.667)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return np.loadtxt(path)


@register_task("gas-furnace")
class GasFurnace(Measured):
    """A gas furnace: gas rate to CO2 (Box and Jenkins 1970, series J)."""

    source = downloads.GAS_FURNACE
    output_names = ("CO2 (%)",)
    published = _lin_et_al("gas-furnace", 1.388, 1.503, 2.052)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return np.loadtxt(path, delimiter=",", skiprows=1)


@register_task("cascaded-tanks")
class CascadedTanks(Measured):
    """Two tanks that overflow: pump voltage to water level (Schoukens et al.)."""

    source = downloads.CASCADED_TANKS
    output_names = ("water level",)

    def read(self, path: Path) -> Float[np.ndarray, "T 4"]:
        """uEst, yEst, uVal and yVal."""
        return np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 2, 1, 3))

    def split(self, table: Float[np.ndarray, "T 4"]) -> tuple[Split, Split]:
        """Despite their names, uVal and yVal are the test record."""
        return _series(table[:, :2]), _series(table[:, 2:])
