"""Scoring, watched through models that only note what they are given."""

import json
from dataclasses import dataclass, field, replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from latentbench import scoring
from latentbench.contract import Forecast, Latents, NotApplicable, Sequences
from latentbench.scoring import BadPrediction, Windows
from latentbench.task import Dataset, Split, Task

KEY = jax.random.key(0)


def numbered(lengths):
    """Each observation is 1000 times its sequence plus its step, and each input is its negative."""
    codes = 1000.0 * np.arange(len(lengths))[:, None, None] + np.arange(max(lengths))[:, None]
    return Sequences(codes, lengths, -codes)


@dataclass
class Spy:
    """Continues the numbering from each past's end, with unit variance."""

    calls: list = field(default_factory=list)

    def forecast(self, past, inputs, *, samples, key):
        self.calls.append((past, inputs))
        last = past.observations[np.arange(len(past)), past.lengths - 1]
        mean = last[None, :, None] + np.arange(1.0, inputs.shape[1] + 1)[:, None]
        return Forecast(mean, np.ones_like(mean))

    def smooth(self, data, *, key):
        self.calls.append((data, None))
        return Latents(data.observations, np.ones((*data.observations.shape, 1)))


class Counting(Task):
    horizon = 3

    def __init__(self, lengths=(12, 9, 12)):
        self.data = numbered(list(lengths))

    def make(self, seed):
        split = Split(self.data, 2 * self.data.observations)
        return Dataset(split, None, split, latent_dim=1)


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.integers(1, 9),
    st.integers(1, 12),
    st.integers(1, 7),
    st.integers(1, 15),
)
def test_rolling_forecasts_leak_nothing_and_keep_one_shape(
    lengths, horizon, context, stride, first
):
    data, spy = numbered([30, *lengths]), Spy()
    windows = Windows.rolling(data, horizon, context, stride, first)
    outcomes = scoring.forecast(spy, data, windows, samples=1, key=KEY)
    for past, inputs in spy.calls:
        last = past.observations[np.arange(len(past)), past.lengths - 1]
        assert not np.isin(last + np.arange(1, horizon + 1), past.observations).any()
        np.testing.assert_array_equal(inputs[..., 0], -last - np.arange(horizon))
        assert past.lengths.max() <= context
        assert not np.shares_memory(past.observations, data.observations)
    assert len({(past.observations.shape, inputs.shape) for past, inputs in spy.calls}) == 1
    np.testing.assert_array_equal(
        outcomes.observed[:, 0, 0], 1000 * windows.sequence + windows.start
    )
    np.testing.assert_array_equal(outcomes.mean, outcomes.observed)


def test_a_forecast_starts_in_the_middle_or_where_the_horizon_still_fits():
    windows = Windows.middles(numbered([20, 7, 5]), horizon=5)
    assert (windows.sequence.tolist(), windows.start.tolist()) == ([0, 1], [10, 2])


def test_a_perfect_model_has_the_closed_form_scores():
    task = Counting()
    scores = task.score(Spy(), task.make(0), key=KEY)
    expected = {"nlpp": np.log(2 * np.pi) / 2, "rmse": 0, "coverage90": 1, "r2": 1}
    assert scores.values == pytest.approx(expected)
    panel = json.loads(json.dumps(scores.artefacts, allow_nan=False))["forecasts"][0]
    np.testing.assert_allclose(panel["upper"], np.array([6, 7, 8]) + 1.6449, atol=1e-3)


def test_scores_skip_missing_values_and_do_not_depend_on_the_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(7, 8, 2))
    values[rng.random(values.shape) < 0.3] = np.nan
    values[0, 5] = np.nan
    data, centres, rows = Sequences(values), np.array([-1.0, 0.5]), []

    class TwoGaussians:
        def forecast(self, past, inputs, *, samples, key):
            rows.append(len(past))
            mean = np.broadcast_to(centres[:, None, None, None], (2, len(past), 4, 2))
            return Forecast(mean, np.full(mean.shape, 4.0))

    future = values[:, 4:]
    density = stats.norm.pdf(future[..., None], centres, 2)
    for limit, most in ((10**6, 7), (48, 3)):
        monkeypatch.setattr(scoring, "MAX_FORECAST", limit)
        rows.clear()
        found = scoring.forecast(TwoGaussians(), data, Windows.middles(data, 4), samples=2, key=KEY)
        assert set(rows) == {most}
        assert found.summary()["nlpp"] == pytest.approx(-np.nanmean(np.log(density.mean(axis=-1))))
        by_channel = np.sqrt(np.nanmean((future + 0.25) ** 2, axis=(0, 1)))
        np.testing.assert_allclose(found.summary(axis=(0, 1))["rmse"], by_channel)
        joint = -np.log(np.nanprod(density, axis=2).mean(axis=-1))
        joint[np.isnan(future).all(axis=-1)] = np.nan
        np.testing.assert_allclose(found.joint_nlpp, joint)


def test_the_regression_is_fitted_on_training_sequences_alone():
    task = Counting()
    dataset = task.make(0)
    mirrored = replace(dataset, test=Split(task.data, -dataset.test.truth))
    assert task.score(Spy(), mirrored, key=KEY).values["r2"] < -1


@pytest.mark.parametrize(
    ("method", "spoil", "reason"),
    [
        ("forecast", lambda f: Forecast(f.mean[0], f.variance), r"mean has shape \[3, 3, 1\]"),
        ("forecast", lambda f: Forecast(f.mean, f.variance[0]), "variance has shape"),
        ("forecast", lambda f: Forecast(*[np.repeat(f.mean, 7, 0)] * 2), r"not \[1000, 3, 3, 1\]"),
        ("forecast", lambda f: Forecast(f.mean * np.nan, f.variance), "mean is not finite"),
        ("forecast", lambda f: Forecast(f.mean, f.variance * 0), "variance must be positive"),
        ("forecast", lambda f: Forecast(f.mean * 1e200, f.variance), "overflows"),
        ("forecast", lambda f: (f.mean, f.variance), "returned a tuple"),
        ("smooth", lambda s: Latents(np.repeat(s.mean, 2, -1), s.cov), r"not \[3, 12, 1\]"),
        ("smooth", lambda s: Latents(s.mean, s.cov[..., 0]), "covariance has shape"),
        ("smooth", lambda s: Latents(s.mean + np.inf, s.cov), "mean is not finite"),
        ("smooth", lambda s: Latents(s.mean, -s.cov), "negative variance"),
    ],
)
def test_a_broken_prediction_fails_with_its_reason(method, spoil, reason):
    task, model = Counting(), Spy()
    setattr(model, method, lambda *args, **kwargs: spoil(getattr(Spy(), method)(*args, **kwargs)))
    with pytest.raises(BadPrediction, match=reason):
        task.score(model, task.make(0), key=KEY)


def test_what_a_model_cannot_do_is_not_applicable():
    class Reluctant:
        def smooth(self, data, *, key):
            raise NotApplicable("too few outputs")

    scores = Counting().score(Reluctant(), Counting().make(0), key=KEY)
    assert scores.values == {}
    assert scores.not_applicable["r2"] == "too few outputs"
    assert scores.not_applicable["nlpp"] == "the model has no forecast method"


@pytest.mark.parametrize(("metric", "smooths"), [("r2", True), ("nlpp", False)])
def test_tuning_does_only_the_work_that_its_metric_needs(metric, smooths):
    task, spy = Counting([12] * 10), Spy()
    task.tune_by = metric
    dataset = task.make_for_tuning(0)
    assert metric in task.score(spy, dataset, key=KEY).values
    assert {inputs is None for _, inputs in spy.calls} == {smooths}
    assert (len(dataset.train.data), dataset.test.data.observations.min()) == (8, 8000)


def test_tuning_on_one_series_forecasts_only_its_last_fifth():
    task = Counting([100])
    task.context, task.stride = 10, 4
    dataset = task.make_for_tuning(0)
    found = scoring.forecast(Spy(), dataset.test.data, task.windows(dataset), samples=1, key=KEY)
    assert dataset.train.data.observations.max() == 79
    assert found.observed[:, 0, 0].tolist() == [80, 84, 88, 92, 96]
