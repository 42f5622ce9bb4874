"""Does a model keep the contract? Short fits on a small made-up system find out.

Each new array shape costs a JAX model a compilation, so the checks share one shape where they can.
"""

import contextlib
import copy
import dataclasses
import functools
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from latentbench import isolation, registry, saving, scoring, settings, sources
from latentbench.cell import pose
from latentbench.contract import Emission, LinearSystem, NonlinearSystem, NotApplicable, Sequences
from latentbench.errors import UsageError
from latentbench.task import Dataset, Split

BUDGET = 0.01
COUNT, STEPS, LATENTS, HORIZON, SAMPLES, PADDING = 10, 24, 2, 6, 16, 7

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Finding:
    name: str
    #: A note is no breach of the contract, but the model's author should know of it.
    status: Literal["ok", "failed", "skipped", "note"]
    message: str = ""

    def __str__(self) -> str:
        return f"{self.status:8}{self.name}" + (f": {self.message}" if self.message else "")


class _Breach(Exception):
    """The message says what to mend."""


def check(model: str, *, thorough: bool = False) -> list[Finding]:
    """Check a model or variant, in this process. `thorough` adds two more kinds of problem."""
    row = settings.parse_row(model)
    checker = _Checker(row.build(None, {}), row.entry.role)
    effects = registry.IMPORT_EFFECTS.get(row.entry.build.__module__, isolation.GlobalSettings())
    with isolation.undone(effects):
        checker.run(thorough)
    return checker.findings


def made_up(
    *, gaps: bool = False, ragged: bool = False, inputs: int = 1, frame: tuple[int, ...] = (3,)
) -> Dataset:
    """A damped rotation that the inputs drive, seen through noise."""
    rng, outputs = np.random.default_rng(0), int(np.prod(frame))
    matrix = 0.95 * np.array([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]])
    control, noise = np.full((inputs, LATENTS), 0.5), np.full(outputs, 0.01)
    emission = Emission(rng.normal(size=(outputs, LATENTS)), rng.normal(size=outputs), noise)

    def move(states: np.ndarray, drive: np.ndarray) -> np.ndarray:
        return states @ matrix.T + drive @ control

    def emit(states: np.ndarray) -> np.ndarray:
        return states @ emission.matrix.T + emission.offset

    def split() -> Split:
        drive = rng.normal(size=(COUNT, STEPS, inputs))
        states = rng.normal(size=(COUNT, STEPS, LATENTS))
        for t in range(1, STEPS):
            states[:, t] = move(states[:, t - 1], drive[:, t - 1]) + 0.1 * states[:, t]
        values = emit(states) + 0.1 * rng.normal(size=(COUNT, STEPS, outputs))
        if gaps:
            values[rng.random(values.shape) < 0.05] = np.nan
            values[0, 0] = values[1, 5:8] = values[0, -1] = np.nan
        lengths = np.r_[STEPS, STEPS, 3, rng.integers(12, STEPS, COUNT - 3)] if ragged else None
        return Split(Sequences(values.reshape(COUNT, STEPS, *frame), lengths, drive), states)

    start, process = (np.zeros(LATENTS), np.eye(LATENTS)), 0.01 * np.eye(LATENTS)
    if inputs:
        system = NonlinearSystem(*start, move, process, emit, noise)
        return Dataset(split(), split(), split(), LATENTS, None, system)
    linear = LinearSystem(*start, matrix, process, emission)
    return Dataset(split(), None, split(), LATENTS, emission if len(frame) == 1 else None, linear)


class _Checker:
    def __init__(self, model: Any, role: str) -> None:
        self.model, self.role = model, role
        self.findings: list[Finding] = []

    def run(self, thorough: bool) -> None:
        if not self.basics():
            return
        for name, method in (("smooth", self.smooth), ("forecast", self.forecast)):
            with self.finding(f"{name}: shapes, finite values, positive variances"):
                method(self.fitted, self.dataset.test.data)
        with self.finding("repeatability"):
            self.repeatability()
        with self.finding("padding"):
            self.padding()
        with self.finding("inputs"):
            self.inputs()
        with self.finding("saving and loading", otherwise="note"):
            self.saving()
        if thorough:
            with self.finding("no inputs, no validation data, a known emission"):
                self.attempt(made_up(inputs=0))
            with self.finding("video, which the pendulum tasks need", otherwise="note"):
                self.attempt(made_up(inputs=0, frame=(8, 8)))

    def basics(self) -> bool:
        """Try the hardest data first, and simpler data only to find the cause of a failure."""
        hard = {"missing values": {"gaps": True}, "unequal lengths": {"ragged": True}}
        with contextlib.suppress(Exception):
            self.adopt(made_up(gaps=True, ragged=True))
            self.findings += [Finding(name, "ok") for name in ("fit and predict", *hard)]
            return True
        with self.finding("fit and predict"):
            self.adopt(made_up())
        if self.findings[-1].status != "ok":
            return False
        hints = "NaN marks a missing value", "the steps past `lengths` are padding, and hold NaN"
        for (name, kind), hint in zip(hard.items(), hints, strict=True):
            with self.finding(name, hint=hint):
                self.attempt(made_up(**kind))  # type: ignore[arg-type]
        if all(finding.status == "ok" for finding in self.findings):
            with self.finding("missing values with unequal lengths"):
                self.attempt(made_up(gaps=True, ragged=True))
        return True

    def repeatability(self) -> None:
        data, hint = self.dataset.test.data, "draw every random number from `key` (lb.numpy_rng)"
        if changed := _differences(self.predict(self.fitted, data), self.predicted, 1e-9):
            raise _Breach(f"a second call with the same key changed {changed}; {hint}")
        if changed := _differences(self.attempt(self.dataset)[1], self.predicted, 1e-9):
            raise _Breach(f"a second fit with the same key changed {changed}; {hint}")

    def padding(self) -> None:
        data, hint = self.dataset.test.data, "read each sequence only as far as its own length"
        padded = self.predict(_PadsThePast(self.fitted), _padded(data))
        if changed := _differences(padded, self.predicted, 1e-4):
            raise _Breach(f"more padding changed {changed}; {hint}")
        longer = dataclasses.replace(self.dataset, train=Split(_padded(self.dataset.train.data)))
        padded = self.predict(self.fit(longer), data)
        if changed := _differences(padded, self.predicted, 1e-4):
            # Random numbers drawn in the padded shape differ as those of another key do.
            rekeyed = self.predict(self.fit(self.dataset, seed=1), data)
            if _distance(padded, self.predicted) > 3 * _distance(rekeyed, self.predicted):
                raise _Breach(f"more padding in the training data changed {changed}; {hint}")

    def inputs(self) -> None:
        data = self.dataset.test.data
        before, after = self.forecast(self.fitted, data), self.forecast(self.fitted, data, push=2.0)
        if not _differences(after, before, 1e-9):
            raise NotApplicable("the forecast does not depend on them")
        early = [{k: v[:, : HORIZON // 2] for k, v in each.items()} for each in (after, before)]
        if _differences(early[0], early[1], 1e-6):
            raise _Breach(
                "a later input changed an earlier forecast step; inputs[:, h] drives step h"
            )

    def saving(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            saving.save(self.fitted, path := Path(folder, "model.npz"))
            loaded = self.predict(saving.load(path), self.dataset.test.data)
        if changed := _differences(loaded, self.predicted, 0.0):
            raise _Breach(f"they changed {changed}; keep all state in the fitted object's fields")

    def adopt(self, dataset: Dataset) -> None:
        self.fitted, self.predicted = self.attempt(dataset)
        self.dataset = dataset

    def attempt(self, dataset: Dataset) -> tuple[Any, Arrays]:
        fitted = self.fit(dataset)
        return fitted, self.predict(fitted, dataset.test.data)

    def fit(self, dataset: Dataset, seed: int = 0) -> Any:
        problem = pose(copy.deepcopy(dataset), self.role, budget=BUDGET)
        fitted = self.model.fit(problem, key=jax.random.key(seed))
        if not any(hasattr(fitted, method) for method in ("smooth", "forecast", "transition")):
            raise _Breach(f"fit returned {type(fitted).__name__}, which has no smooth or forecast")
        given, kept = problem.train, dataset.train.data
        if not np.array_equal(given.observations, kept.observations, equal_nan=True):
            raise _Breach("fit changed the training data in place; work on a copy")
        return fitted

    def predict(self, fitted: Any, data: Sequences) -> Arrays:
        predicted: Arrays = {}
        for method in (self.smooth, self.forecast, self.transition):
            with contextlib.suppress(NotApplicable):
                predicted |= method(fitted, copy.deepcopy(data))
        return predicted

    def smooth(self, fitted: Any, data: Sequences) -> Arrays:
        [latents] = scoring.smooth(fitted, [data], latent_dim=LATENTS, key=jax.random.key(2))
        cov = latents.cov[data.within]
        slack = 1e-5 * np.abs(cov).max()
        if np.abs(cov - cov.mT).max() > slack or np.linalg.eigvalsh(cov).min() < -slack:
            raise _Breach("the smoothed covariance must be symmetric and positive semi-definite")
        return {"the smoothed mean": latents.mean[data.within], "the smoothed covariance": cov}

    def forecast(self, fitted: Any, past: Sequences, push: float = 0.0) -> Arrays:
        """`push` is added to the inputs that drive the second half of the horizon."""
        longer = _padded(past, HORIZON)
        since_end = np.arange(longer.steps)[None, :, None] - past.lengths[:, None, None]
        future = np.sin(since_end) + push * (since_end + 1 >= HORIZON // 2)
        inputs = np.where(since_end < 0, longer.inputs, future)
        outcomes = scoring.forecast(
            fitted,
            Sequences(longer.observations, past.lengths + HORIZON, inputs),
            scoring.Windows(np.arange(COUNT), past.lengths, HORIZON),
            samples=SAMPLES,
            key=jax.random.key(3),
        )
        return {"the forecast mean": outcomes.mean, "the forecast variance": outcomes.sd**2}

    def transition(self, fitted: Any, data: Sequences) -> Arrays:
        states = np.random.default_rng(2).normal(size=(COUNT, LATENTS))
        mean, variance = scoring.transition(fitted, states, data.inputs[:, 0])
        return {"the transition mean": mean, "the transition variance": variance}

    @contextlib.contextmanager
    def finding(
        self, name: str, *, hint: str = "", otherwise: Literal["failed", "note"] = "failed"
    ) -> Iterator[None]:
        add = functools.partial(Finding, name)
        try:
            yield
        except NotApplicable as reason:
            self.findings.append(add("skipped", str(reason)))
        except Exception as error:
            self.findings.append(add(otherwise, _explain(error) + (f" ({hint})" if hint else "")))
        else:
            self.findings.append(add("ok"))


def _explain(error: Exception) -> str:
    """A breach explains itself. Any other error is placed at its last line outside libraries."""
    if isinstance(error, _Breach | scoring.BadPrediction | UsageError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if not sources.is_installed(each.filename)] or frames)[-1]
    return f"{type(error).__name__} at {frame.filename}, line {frame.lineno}: {error}"


class _PadsThePast:
    """A fitted model whose forecasts get more padding than scoring would ever give them."""

    def __init__(self, fitted: Any) -> None:
        self.fitted = fitted

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.fitted, name)
        if name != "forecast":
            return method
        return lambda past, *inputs, **how: method(_padded(past), *inputs, **how)


def _padded(data: Sequences, steps: int = PADDING) -> Sequences:
    def longer(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, array[:, :steps]], axis=1)

    return Sequences(longer(data.observations), data.lengths, longer(data.inputs))


def _distance(found: Arrays, expected: Arrays) -> float:
    """The largest difference, relative to the size of the expected array."""
    return max(
        (
            np.abs(found[name] - array).max() / max(np.abs(array).max(), 1e-12)
            for name, array in expected.items()
        ),
        default=0.0,
    )


def _differences(found: Arrays, expected: Arrays, tolerance: float) -> str:
    return ", ".join(
        name for name, array in expected.items() if _distance(found, {name: array}) > tolerance
    )
