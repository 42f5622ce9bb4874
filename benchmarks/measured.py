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
from latentbench.registry import register_task
from latentbench.scoring import Outcomes, Windows
from latentbench.task import Dataset, Split, Task

if TYPE_CHECKING:
    from jaxtyping import Float

CONTEXT, LONG_HORIZON = 100, 50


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

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return _matlab(path, "u", "p")


@register_task("ballbeam")
class Ballbeam(Measured):
    """A ball on a beam: the beam's angle to the ball's position (DaISy)."""

    source = downloads.BALLBEAM
    output_names = ("ball position",)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return np.loadtxt(path)


@register_task("drive")
class Drive(Measured):
    """Coupled electric drives: voltage to rectified speed (Wigren 2010)."""

    source = downloads.DRIVE
    output_names = ("speed",)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return _matlab(path, "u1", "z1")


@register_task("dryer")
class Dryer(Measured):
    """A hair dryer: heater voltage to air temperature (DaISy; Ljung 1987)."""

    source = downloads.DRYER
    output_names = ("air temperature",)

    def read(self, path: Path) -> Float[np.ndarray, "T 2"]:
        return np.loadtxt(path)


@register_task("gas-furnace")
class GasFurnace(Measured):
    """A gas furnace: gas rate to CO2 (Box and Jenkins 1970, series J)."""

    source = downloads.GAS_FURNACE
    output_names = ("CO2 (%)",)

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
