"""GP-SSMs and `linear-ssm` learn simulated systems, whatever the units, and survive odd data."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from latentbench import registry
from latentbench.contract import Emission, NotApplicable, Problem, Sequences
from latentbench.errors import UsageError
from latentbench.models import subspace, training
from latentbench.models.gpssm import VCDT, FactorisedNonlinear, fitting
from latentbench.models.gpssm.step import Trend
from latentbench.models.linear_ssm import LinearSSM

KEY = jax.random.key(0)
POINTS = np.linspace(-1.5, 1.5, 31)[:, None]


def bend(x):
    return 1.5 * np.sin(2 * x)


def bent_problem(seed, scale=1.0, process_sd=0.3):
    rng, states = np.random.default_rng(seed), np.zeros((1, 200, 1))
    for t in range(199):
        states[:, t + 1] = bend(states[:, t]) + process_sd * rng.normal()
    values = scale * (2 * states + 5 + 0.2 * rng.normal(size=states.shape))
    emission = Emission(np.full((1, 1), 2.0), np.full(1, 5 * scale), np.full(1, (0.2 * scale) ** 2))
    return Problem(Sequences(values), None, 1, emission=emission), scale * states


def transition(fitted, scale=1.0):
    mean, variance = fitted.transition(scale * POINTS, POINTS[:, :0])
    return mean / scale, np.sqrt(variance) / scale


def test_vcdt_learns_a_bent_transition_in_any_units():
    model, curves = VCDT(mean_function="zero", steps=200), []
    for scale in (1.0, 1e-6, 1e6):
        problem, states = bent_problem(0, scale)
        fitted = model.fit(problem, key=KEY)
        curves.append(transition(fitted, scale))
        assert np.std(fitted.smooth(problem.train, key=KEY).mean - states) < 0.1 * scale
    mean, sd = curves[0]
    assert np.sqrt(np.mean((mean - bend(POINTS)) ** 2)) < 0.15
    assert (np.abs(mean - bend(POINTS)) < 3.5 * sd).all()
    np.testing.assert_allclose(curves[1:], [curves[0]] * 2, atol=1e-3)


def test_annealing_leaves_q_at_that_share_of_what_was_learned():
    problem, _ = bent_problem(0)
    free, annealed = (
        VCDT(mean_function="zero", steps=300, anneal=share).fit(problem, key=KEY).model.noises
        for share in (1.0, 0.25)
    )
    assert np.exp(annealed.log_process - free.log_process) == pytest.approx(0.25, rel=0.2)


def test_new_seeds_and_rates_compile_nothing(caplog):
    VCDT(mean_function="zero", steps=5).fit(bent_problem(0)[0], key=KEY)
    other = jax.random.key(1)
    with jax.log_compiles():
        VCDT(mean_function="zero", steps=210, learning_rate=0.01).fit(bent_problem(1)[0], key=other)
    assert "Compiling" not in caplog.text


def test_coupling_to_u_leaves_more_doubt_about_f_than_factorising():
    problem, _ = bent_problem(0)
    coupled, factorised = (
        transition(family(mean_function="zero", steps=200).fit(problem, key=KEY))[1]
        for family in (VCDT, FactorisedNonlinear)
    )
    assert coupled.mean() > 1.02 * factorised.mean()


@pytest.mark.parametrize("collapses", [1, 100])
def test_a_collapse_is_undone_unless_it_keeps_coming_back(collapses, monkeypatch):
    advance, calls = training._advance, []

    def unlucky(*arguments):
        state, total = advance(*arguments)
        calls.append(total)
        if 5 < len(calls) <= 5 + collapses:
            return jax.tree.map(
                lambda a: a * np.nan if a.dtype == float else a, jax.device_get(state)
            ), np.nan
        return state, total

    monkeypatch.setattr(training, "_advance", unlucky)
    model, (problem, _) = VCDT(mean_function="zero", steps=200), bent_problem(0)
    if collapses == 1:
        assert np.abs(transition(model.fit(problem, key=KEY))[0] - bend(POINTS)).mean() < 0.15
    else:
        with pytest.raises(FloatingPointError, match="diverged"):
            model.fit(problem, key=KEY)


@pytest.mark.parametrize("phase", [1, 2])
def test_a_phase_that_ends_on_a_ruinous_step_is_undone(phase, monkeypatch):
    descend, ended = fitting._Run._descend, []

    def unlucky(*arguments):
        ended.append(state := descend(*arguments))
        if len(ended) == phase:
            return state._replace(gp=dataclasses.replace(state.gp, mean=np.nan * state.gp.mean))
        return state

    monkeypatch.setattr(fitting._Run, "_descend", unlucky)
    fitted = VCDT(mean_function="zero", steps=600).fit(bent_problem(0)[0], key=KEY)
    assert np.abs(transition(fitted)[0] - bend(POINTS)).mean() < 0.15


def uneven():
    """One state seen through 100 channels, whose noise differs twentyfold between sequences."""
    rng, states = np.random.default_rng(3), np.zeros((12, 30, 1))
    for t in range(29):
        states[:, t + 1] = 0.9 * states[:, t] + 0.4 * rng.normal(size=(12, 1))
    noise = np.linspace(0.05, 1, 12)[:, None, None] * rng.normal(size=(12, 30, 100))
    return states, Sequences(states + noise)


def test_batches_that_differ_widely_are_not_taken_for_a_collapse():
    (states, data), model = uneven(), VCDT(batch=30, steps=300, start="outputs")
    for key in map(jax.random.key, range(3)):
        found = model.fit(Problem(data, None, 1), key=key).smooth(data, key=key).mean
        assert abs(np.corrcoef(found.ravel(), states.ravel())[0, 1]) > 0.99


def test_a_fit_that_diverges_on_its_first_batches_recovers_or_fails():
    (_, data), bounds = uneven(), []
    model = VCDT(batch=30, steps=300, start="outputs", learning_rate=30)
    for key in map(jax.random.key, range(3)):
        with contextlib.suppress(FloatingPointError):
            bounds.append(model.fit(Problem(data, None, 1), key=key).bound(data, key=key))
    # A sound fit has -105 nats a time step.
    assert min(bounds) / data.within.sum() > -300


def test_a_harmful_step_that_looked_like_the_best_is_undone(monkeypatch):
    advance, calls = training._advance, []

    def unlucky(step, state, data, *rest):
        state, total = advance(step, state, data, *rest)
        calls.extend([total] if data.rates.any() else [])
        if len(calls) == 5 and data.rates.any():
            gp = dataclasses.replace(state.gp, mean=state.gp.mean + 1e4)
            trend = state.trend._replace(level=state.trend.level - state.trend.deviation)
            return state._replace(gp=gp, trend=trend), total
        return state, total

    monkeypatch.setattr(training, "_advance", unlucky)
    (_, data), model = uneven(), VCDT(batch=30, steps=300, start="outputs")
    fitted = model.fit(Problem(data, None, 1), key=KEY)
    assert fitted.bound(data, key=KEY) / data.within.sum() > -300


def test_an_escaped_trajectory_does_not_set_the_usual_loss():
    trend = Trend.of(np.array([560, 570, 1e36, 580, 590]))
    assert (trend.level, trend.deviation) == (575, 10)


def driven(seed, count=6, steps=150):
    """A damped rotation with an input, seen through one noisy channel."""
    rng = np.random.default_rng(seed)
    matrix, inputs = np.array([[0.8, -0.4], [0.4, 0.8]]), rng.normal(size=(count, steps, 1))
    states = np.zeros((count, steps, 2))
    for t in range(steps - 1):
        states[:, t + 1] = states[:, t] @ matrix.T + inputs[:, t] * [0, 1]
    return states, Sequences(states[..., :1] + 0.05 * rng.normal(size=inputs.shape), inputs=inputs)


def awkward(data):
    """With gaps, a constant channel, one never observed, and a sequence of one step."""
    values = np.concatenate([data.flat, 0 * data.flat + 3, np.nan * data.flat], axis=-1)
    values[np.random.default_rng(0).random(values.shape) < 0.1] = np.nan
    return Sequences(values, [150, 150, 150, 97, 30, 1], data.inputs)


@pytest.mark.parametrize(
    "model", [LinearSSM(), VCDT(window=40, batch=600, steps=200)], ids=["linear", "vcdt"]
)
def test_awkward_data_still_give_forecasts_near_the_noise(model):
    fitted = model.fit(Problem(awkward(driven(0)[1]), None, 3), key=KEY)
    states, test = driven(1)
    past = awkward(test)[:3]
    past = Sequences(past.flat[:, :100], inputs=past.inputs[:, :100])
    forecast = fitted.forecast(past, test.inputs[:3, 99:119], samples=100, key=KEY)
    mean = forecast.mean.mean(axis=0)
    assert np.sqrt(np.mean((mean[..., 0] - states[:3, 100:120, 0]) ** 2)) < 0.05
    np.testing.assert_allclose(mean[..., 1], 3, atol=0.01)
    assert np.isfinite(forecast.variance).all() and (forecast.variance > 0).all()


def test_the_subspace_states_span_the_true_ones():
    states, data = driven(0)
    found = subspace.canonical_states(data, 2, 10)[:, 10:].reshape(-1, 2)
    assert subspace.regress(found, states[:, 10:].reshape(-1, 2))[1].std() < 0.03


def test_linear_ssm_is_as_good_as_the_oracle_on_a_linear_task():
    task = registry.tasks()["linear-3x5"]()
    dataset = task.make(100)
    problem = Problem(dataset.train.data, None, 3, budget=0.1, system=dataset.system)
    ours, oracle = (
        task.score(registry.models()[name].build().fit(problem, key=KEY), dataset, key=KEY).values
        for name in ("linear-ssm", "oracle")
    )
    assert ours["r2"] > oracle["r2"] - 0.01
    assert ours["nlpp"] < oracle["nlpp"] + 0.05


@pytest.mark.parametrize("model", [LinearSSM(), VCDT()], ids=["linear", "vcdt"])
def test_single_steps_hold_no_dynamics(model):
    with pytest.raises(NotApplicable, match="two steps"):
        model.fit(Problem(Sequences(np.ones((5, 1, 2))), None, 1), key=KEY)


@pytest.mark.parametrize(
    "setting",
    [{"kernel": "cosine"}, {"inducing": 0}, {"window": 2}, {"learning_rate": 0}, {"anneal": 0}],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        VCDT(**setting)
