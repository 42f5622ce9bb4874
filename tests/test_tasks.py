"""The simulators against the protocols' formulas, and the tasks' splits and conventions."""

import json
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.integrate import solve_ivp
from scipy.io import loadmat

from latentbench import registry
from latentbench.contract import Forecast
from latentbench.data import downloads, systems, video

KEY = jax.random.key(0)
SIMULATED = ["linear-3x5", "linear-5x10", "linear-10x20", "swiss-roll", "kink", "cartpole"]
VIDEO = ["pendulum", "pendulum-cifar", "pendulum-clutter"]
#: Each series' length, and its first input and output.
MEASURED = {
    "actuator": (1024, None, None),
    "ballbeam": (1000, -1.963499e-3, -4.885198e-3),
    "drive": (500, None, None),
    "dryer": (1000, 6.41, 4.7660989),
    "gas-furnace": (296, -0.109, 53.8),
}


def task_named(name):
    task = registry.tasks()[name]()
    if not task.has_data():
        pytest.skip(f"LATENTBENCH_DATA lacks the data of {name}")
    return task


@dataclass
class Flat:
    """Forecasts a constant, or else the last observation, with unit variance."""

    level: float | None = None

    def forecast(self, past, inputs, *, samples, key):
        last = past.observations[None, :, -1:].repeat(inputs.shape[1], axis=2)
        mean = last if self.level is None else np.full(last.shape, self.level)
        return Forecast(mean, np.ones(last.shape))


def test_there_are_fifteen_tasks_and_two_are_quick():
    tasks = {n: t for n, t in registry.tasks().items() if ".benchmarks." in t.__module__}
    assert set(tasks) == {*SIMULATED, *VIDEO, *MEASURED, "cascaded-tanks"}
    assert {name for name, task in tasks.items() if task.quick} == {"linear-3x5", "kink"}


@pytest.mark.parametrize("name", SIMULATED)
def test_a_seed_fixes_the_data_and_tuning_sees_no_test_data(name):
    task = task_named(name)
    first, tuning, other = task.make(0), task.make_for_tuning(0), task.make(1)
    np.testing.assert_array_equal(first.train.data.observations, tuning.train.data.observations)
    np.testing.assert_array_equal(first.validation.data.observations, tuning.test.data.observations)
    splits = (first.train, first.validation, first.test, other.train)
    starts = np.concatenate([split.data.observations[:, 0, 0] for split in splits])
    assert len(set(starts)) == len(starts)


def test_the_linear_system_turns_one_plane_with_the_papers_noise():
    dataset = task_named("linear-5x10").make(0)
    system, states = dataset.system, dataset.train.truth
    roots = np.linalg.eigvals(system.matrix)
    np.testing.assert_allclose(np.abs(roots), 1)
    np.testing.assert_allclose(sorted(np.angle(roots) * 20 / np.pi), [-1, 0, 0, 0, 1], atol=1e-9)
    shocks = states[:, 1:] - states[:, :-1] @ system.matrix.T
    noise = dataset.train.data.flat - states @ system.emission.matrix.T - system.emission.offset
    assert noise.shape == (100, 200, 10)
    both = np.concatenate([shocks, noise[:, 1:]], axis=-1).reshape(-1, 15)
    np.testing.assert_allclose(both.T @ both / len(both), 0.1 * np.eye(15), atol=0.005)


def test_the_roll_and_the_kink_follow_their_formulas():
    point = 10 * np.arctanh(2 * np.array([0.125, 0.8]) - 1)
    np.testing.assert_allclose(systems.roll(point), [0.125, 0, 0.8], atol=1e-12)
    x = np.linspace(-5, 3, 9)
    np.testing.assert_allclose(systems.kink(x), 0.8 + (x + 0.2) * (1 - 5 / (1 + np.exp(-2 * x))))
    test = task_named("kink").make(0).test
    assert (test.truth[:, 0] == 0.5).all()
    assert np.std(test.truth[:, 1:] - systems.kink(test.truth[:, :-1])) == pytest.approx(0.05, 0.05)
    assert np.var(test.data.observations - test.truth) == pytest.approx(0.8, 0.07)


@pytest.mark.parametrize("part", ["train", "test"])
def test_the_cartpole_reproduces_the_authors_states(part):
    path = downloads.data_folder() / "cartpole_noisier_data.mat"
    if not path.exists():
        pytest.skip(f"LATENTBENCH_DATA lacks {path.name}")
    theirs = loadmat(path, simplify_cells=True)[part]
    forces = np.pad(theirs["u"], [(0, 0), (0, 1)])[..., None]
    data, states = systems.simulate(systems.CARTPOLE, forces, np.random.default_rng(0))
    np.testing.assert_allclose(states, theirs["latent"], atol=1e-7)
    noise = [(y - states).std(axis=(0, 1)) for y in (data.observations, theirs["y"])]
    np.testing.assert_allclose(*noise, rtol=0.12)


def test_the_cartpoles_paper_metrics_sum_over_the_outputs():
    task = task_named("cartpole")
    dataset = task.make(0)
    scores = task.score(Flat(0.0), dataset, key=KEY).values
    squares = (dataset.test.data.observations[:, 10:] ** 2).sum(axis=-1).mean()
    assert scores["rmse_paper"] == pytest.approx(np.sqrt(squares))
    assert scores["nlpp_paper"] == pytest.approx(squares / 2 + 2 * np.log(2 * np.pi))
    assert 4.9 < np.abs(dataset.train.data.inputs).max() <= 5


def test_the_kink_scores_the_transition_against_the_true_function():
    @dataclass
    class Offset:
        variance: float

        def transition(self, states, inputs):
            return systems.kink(states) + 0.2, np.full(states.shape, self.variance)

    task = task_named("kink")
    narrow, wide, point = (task.score(Offset(v), task.make(0), key=KEY) for v in (0.01, 0.04, 0))
    assert narrow.values == pytest.approx(
        {
            "transition_rmse": 0.2,
            "transition_nlpp": 2 + np.log(2 * np.pi * 0.01) / 2,
            "transition_coverage90": 0,
        }
    )
    assert wide.values["transition_coverage90"] == 1
    assert point.values == pytest.approx({"transition_rmse": 0.2})
    assert "transition_nlpp" in point.not_applicable


def test_the_kink_times_the_bound_after_a_call_that_compiles(monkeypatch):
    clock, seen = [0.0], set()

    class Quadratic:
        def bound(self, data, *, key):
            clock[0] += data.steps**2 + 1e9 * (data.steps not in seen)
            seen.add(data.steps)
            return 0.0

    task = task_named("kink")
    monkeypatch.setattr("time.process_time", lambda: clock[0])
    cost = task.measure(Quadratic(), key=KEY)["cost"]
    assert cost["cpu_s"] == [length**2 for length in cost["length"]]
    assert task.measure(Flat(), key=KEY) == {}


def test_the_pendulum_follows_its_equation_up_to_its_noise():
    path = video.swing(40, 30, np.random.default_rng(0))
    assert (path[:, 0, 1] == 0).all() and np.abs(path[..., 0]).max() <= np.pi

    def slope(_, state):
        angle, velocity = state.reshape(2, -1)
        return np.concatenate([velocity, -29.43 * np.sin(angle) - 0.1 * velocity])

    before, after = (part.reshape(-1, 2).T for part in (path[:, :-1], path[:, 1:]))
    angle, velocity = solve_ivp(slope, (0, 0.02), before.ravel(), rtol=1e-9).y[:, -1].reshape(2, -1)
    assert np.abs(np.sin((after[0] - angle) / 2)).max() < 0.003
    assert np.sqrt(np.mean((after[1] - velocity) ** 2)) == pytest.approx(0.1 * np.sqrt(2), 0.07)


def test_the_rod_has_its_area_and_hangs_down_at_zero():
    angles = np.linspace(0, 2 * np.pi, 50)
    frames, centres = video.rod(angles), np.arange(24) - 11.5
    area = frames.sum(axis=(1, 2))
    np.testing.assert_allclose(area, 10.3 * 1.5, rtol=0.06)
    np.testing.assert_allclose(
        frames.sum(axis=2) @ centres / area, 5.15 * np.cos(angles), atol=0.15
    )
    np.testing.assert_allclose(
        frames.sum(axis=1) @ centres / area, 5.15 * np.sin(angles), atol=0.15
    )


def test_grey_backgrounds_are_area_averages_of_the_luma():
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    large = Image.fromarray(image).convert("F").resize((96, 96), Image.Resampling.NEAREST)
    expected = np.asarray(large.reduce(4)) / 255
    np.testing.assert_allclose(video.grey(image.transpose(2, 0, 1)[None])[0], expected, atol=1e-5)


def test_clutter_has_the_brightness_and_contrast_of_cifar():
    task_named("pendulum-cifar")
    cifar = video.grey(video.read_cifar(downloads.fetch(downloads.CIFAR_10)[0])[:2000])
    clutter = video.clutter(2000, np.random.default_rng(0))
    np.testing.assert_allclose([clutter.mean(), clutter.std()], [cifar.mean(), cifar.std()], 0.04)


def test_no_cifar_background_is_in_two_splits(monkeypatch):
    # Each stand-in image is one flat shade: 0 to 9 in the first batch, and 10 to 19 in the second.
    shades = {"first": np.arange(10), "second": np.arange(10, 20)}
    monkeypatch.setattr(downloads, "fetch", lambda source: list(shades))
    monkeypatch.setattr(
        video, "read_cifar", lambda n: np.ones((1, 3, 32, 32)) * shades[n].reshape(-1, 1, 1, 1)
    )
    dataset = registry.tasks()["pendulum-cifar"]().make(0)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert [split.data.observations.shape for split in splits] == [
        (count, 100, 24, 24) for count in (100, 20, 50)
    ]
    corners = [set((255 * split.data.observations[..., 0, 0]).round().ravel()) for split in splits]
    assert corners == [set(range(10)), set(range(10, 15)), set(range(15, 20))]
    assert dataset.train.data.observations.max() == pytest.approx(1)


def test_swinging_sequences_are_those_that_never_go_over_the_top():
    task = task_named("pendulum")
    angles = np.array([[-3.0, 0, 3, 0], [2, 3, -3, -2]])
    targets = task.targets(np.stack([angles, np.arange(8.0).reshape(2, 4)], axis=-1))
    decoded = targets.copy()
    decoded[1, :, 1] += 1
    velocity = 1 - 0.5 / np.var(np.arange(8))
    assert task.judge_latents(targets, decoded) == pytest.approx(
        {
            "r2": (1 + velocity) / 2,
            "r2_angle": 1,
            "r2_velocity": velocity,
            "r2_sin": 1,
            "r2_velocity_swinging": 1,
        }
    )


@pytest.mark.parametrize("name", [*MEASURED, "cascaded-tanks"])
def test_measured_series_are_scored_on_rolling_windows(name):
    task = task_named(name)
    dataset = task.make(0)
    train, test = (split.data.observations.ravel() for split in (dataset.train, dataset.test))
    assert dataset.validation is None
    if name in MEASURED:
        length, *first = MEASURED[name]
        assert (len(train), len(test)) == (length // 2, length // 2 + 100)
        np.testing.assert_array_equal(train[-100:], test[:100])
        assert first in ([None, None], [dataset.train.data.inputs[0, 0, 0], train[0]])
    else:
        assert (len(train), len(test), train[0], test[0]) == (1024, 1024, 5.205, 4.9728)

    def errors(horizon):
        starts = range(100, len(test) - horizon + 1, 10)
        return np.array([test[start : start + horizon] - test[start - 1] for start in starts])

    scores = task.score(Flat(), dataset, key=KEY)
    for metric, error in (
        ("rmse", errors(30)),
        ("rmse_50", errors(50)),
        ("rmse_first50", errors(50)[0]),
    ):
        assert scores.values[metric] == pytest.approx(np.sqrt(np.mean(error**2)))
    tuning = task.make_for_tuning(0)
    cut = round(0.8 * len(train))
    np.testing.assert_array_equal(tuning.train.data.observations.ravel(), train[:cut])
    np.testing.assert_array_equal(tuning.test.data.observations.ravel(), train[cut - 100 :])


def test_records_hold_no_measurement():
    task = task_named("gas-furnace")
    dataset = task.make(0)
    kept = task.score(Flat(50.0), dataset, key=KEY).artefacts
    assert kept["forecasts"] and "observed" not in json.dumps(kept)
    assert task.score(Flat(), dataset, key=KEY).artefacts["forecasts"] == []
