"""Where f is linear and certain, every step of GP-SSM inference must be the Kalman smoother's."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentbench.contract import Sequences
from latentbench.models.emission import Observed
from latentbench.models.gpssm import feedback
from latentbench.models.gpssm.families import FAMILIES, Draws, Gaussian, Model, Noises, bound
from latentbench.models.gpssm.prediction import FittedGPSSM, as_batch
from latentbench.models.gpssm.process import Affine, Prior, SparseGP
from latentbench.models.linear_gaussian import (
    Dynamics,
    FittedLinearGaussian,
    LinearGaussian,
    time_first,
)
from latentbench.models.scaling import Scaling

KEY = jax.random.key(0)
SIZE, INDUCING = 2, 3


def twins(seed, steps=7):
    """A linear-Gaussian model, the GP-SSM equal to it, and data with gaps and padding."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(SIZE, SIZE + 2)) / 3
    process, noise = rng.uniform(0.1, 1, SIZE), rng.uniform(0.1, 1, 3)
    loading, bias = rng.normal(size=(3, SIZE)), rng.normal(size=3)
    initial = Gaussian(rng.normal(size=SIZE), np.array([[1.0, 0.3], [0.3, 0.5]]))
    dynamics = Dynamics(
        *initial, *np.split(weights[:, :-1], [SIZE], 1), weights[:, -1], np.diag(process)
    )
    prior = Prior("rbf", np.full(SIZE, -40.0), np.zeros((SIZE, 3)), rng.normal(size=(INDUCING, 3)))
    eye = np.tile(np.eye(INDUCING), (SIZE, 1, 1))
    gp = SparseGP(prior, Affine(weights), np.zeros((SIZE, INDUCING)), eye, eye)
    model = Model(gp, Noises(np.log(process), loading, bias, np.log(noise)), initial)
    values = np.where(rng.random((2, steps, 3)) < 0.3, np.nan, rng.normal(size=(2, steps, 3)))
    data = Sequences(values, [steps, steps - 3], rng.normal(size=(2, steps, 1)))
    return LinearGaussian(dynamics, loading, bias, noise), model, data


def anywhere(batch):
    """States to linearise at, which do not matter for a linear f."""
    states = np.random.default_rng(0).normal(size=(len(batch.observations), 2, 2, SIZE))
    return feedback.Visited(states, np.zeros_like(states[1:, 0]))


def exact_elbo(family, model, q, batch):
    """Draws along each axis integrate a quadratic exactly."""
    steps, count = len(batch.observations), 2 * len(batch.observations) * SIZE
    axes = np.sqrt(count / 2) * np.concatenate([np.eye(count // 2), -np.eye(count // 2)])
    x = np.repeat(axes.reshape(count, steps, SIZE).swapaxes(0, 1), 2, axis=1)
    draws = Draws(x, 0 * x[1:], np.zeros((SIZE, INDUCING, 2 * count)))
    return bound(family, model, q, batch, draws)[0].elbo()


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_feedback_makes_the_bound_tight(family, float64):
    linear, model, data = twins(0)
    batch = as_batch(data)

    @jax.jit
    def elbo(model):
        q, _ = feedback.posterior(family, model, batch, anywhere(batch))
        return exact_elbo(family, model, q, batch)

    arrays = Observed.of(time_first(data.flat)), time_first(data.inputs)
    expected = float(jax.jit(LinearGaussian.condition)(linear, *arrays)[1].sum())
    assert float(elbo(model)) == pytest.approx(expected, abs=1e-7)


def test_the_curvature_is_the_bounds_hessian_in_the_intercepts(float64):
    (_, model, data), family = twins(1), FAMILIES["vcdt"]
    batch = as_batch(data)

    @jax.jit
    def elbo_and_curvature(model, change):
        visited = anywhere(batch)
        q, loop = feedback.posterior(family, model, batch, visited)
        curvature = feedback.curvature(model, batch, visited.states[:, 0], loop)
        moved = Affine(model.gp.mean_function.weights.at[:, -1].add(change))
        model = model._replace(gp=dataclasses.replace(model.gp, mean_function=moved))
        return exact_elbo(family, model, q, batch), curvature.closed[:, -1, :, -1]

    centre, hessian = jax.device_get(elbo_and_curvature(model, np.zeros(SIZE)))
    for change in np.array([[1.0, 0], [0, 1], [1, -2]]):
        sides = sum(float(elbo_and_curvature(model, sign * change)[0]) for sign in (1, -1))
        assert 2 * centre - sides == pytest.approx(change @ hessian @ change, rel=1e-7)


def fitted_twins(seed, steps):
    linear, model, data = twins(seed, steps)
    scaling = Scaling.identity(data)
    ours = FittedGPSSM("vcdt", model, scaling, np.ones(SIZE))
    return ours, FittedLinearGaussian(linear, scaling), data


@given(seed=st.integers(0, 10**6))
def test_the_smoother_is_the_kalman_smoother(seed):
    # Longer than one of the filter's blocks.
    ours, kalman, data = fitted_twins(seed, 60)
    got, expected = ours.smooth(data, key=KEY), kalman.smooth(data, key=KEY)
    np.testing.assert_allclose(got.mean[data.within], expected.mean[data.within], atol=1e-8)
    np.testing.assert_allclose(got.cov[data.within], expected.cov[data.within], atol=1e-8)


def test_the_forecast_has_the_kalman_forecasts_moments():
    ours, kalman, data = fitted_twins(2, 60)
    inputs = np.random.default_rng(0).normal(size=(2, 5, 1))
    got, expected = (m.forecast(data, inputs, samples=20_000, key=KEY) for m in (ours, kalman))
    assert (
        np.abs((got.mean.mean(0) - expected.mean[0]) / np.sqrt(expected.variance[0])).max() < 0.03
    )
    np.testing.assert_allclose(
        got.mean.var(0) + got.variance.mean(0), expected.variance[0], rtol=0.03
    )
