import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg

from latentbench import Emission, NotApplicable, Problem, Sequences
from latentbench.benchmarks.cartpole import Cartpole
from latentbench.benchmarks.swiss_roll import SwissRoll
from latentbench.contract import LinearSystem
from latentbench.data.systems import as_nonlinear
from latentbench.models.oracle import Oracle

KEY = jax.random.key(0)
LINEAR = LinearSystem(
    initial_mean=np.array([1.0, -1.0]),
    initial_cov=np.array([[0.5, 0.1], [0.1, 0.3]]),
    matrix=np.array([[0.9, 0.3], [-0.2, 0.8]]),
    process_cov=np.array([[0.3, -0.1], [-0.1, 0.2]]),
    emission=Emission(
        np.array([[1.0, 0.0], [0.5, -1.0], [0.2, 0.3]]),
        np.array([0.5, 0.0, -2.0]),
        np.array([0.4, 0.9, 0.2]),
    ),
)


def oracle(system, data, **settings):
    return Oracle(**settings).fit(Problem(data, None, 2, system=system), key=KEY)


def joint(system, steps):
    """The mean and covariance of all the states, and the same of all the observations."""
    power = np.linalg.matrix_power
    spread = np.block(
        [[(s <= t) * power(system.matrix, abs(t - s)) for s in range(steps)] for t in range(steps)]
    )
    shocks = scipy.linalg.block_diag(system.initial_cov, *[system.process_cov] * (steps - 1))
    mean, cov = spread[:, :2] @ system.initial_mean, spread @ shocks @ spread.T
    emit = np.kron(np.eye(steps), system.emission.matrix)
    y_mean = emit @ mean + np.tile(system.emission.offset, steps)
    y_cov = emit @ cov @ emit.T + np.diag(np.tile(system.emission.variance, steps))
    return np.r_[mean, y_mean], np.block([[cov, cov @ emit.T], [emit @ cov, y_cov]])


def posterior(system, observations, steps):
    """The marginal means and variances of [steps, 2] states and [steps, 3] observations."""
    mean, cov = joint(system, steps)
    values = observations.ravel()
    seen = np.flatnonzero(~np.isnan(values))
    at = 2 * steps + seen
    gain = np.linalg.solve(cov[np.ix_(at, at)], cov[at]).T
    moments = np.stack([mean + gain @ (values[seen] - mean[at]), np.diag(cov - gain @ cov[at])])
    return moments[:, : 2 * steps].reshape(2, -1, 2), moments[:, 2 * steps :].reshape(2, -1, 3)


def sample(system, steps=12):
    rng = np.random.default_rng(0)
    values = rng.multivariate_normal(*joint(system, steps), size=3)[:, 2 * steps :]
    values = np.where(rng.random(values.shape) < 0.2, np.nan, values).reshape(3, steps, 3)
    values[0, 4:6] = np.nan
    return Sequences(values, [steps, 1, 7])


SINGULAR = dataclasses.replace(LINEAR, process_cov=np.diag([0.3, 0.0]))


@pytest.mark.parametrize(
    ("system", "declared", "tolerance"),
    [
        (LINEAR, LINEAR, 1e-9),
        (LINEAR, as_nonlinear(LINEAR), 0.03),
        (SINGULAR, as_nonlinear(SINGULAR), 0.05),
    ],
    ids=["kalman", "particles", "particles with singular noise"],
)
def test_the_oracle_agrees_with_a_dense_joint_gaussian(system, declared, tolerance):
    data, horizon = sample(system), 3
    fitted = oracle(declared, data, particles=40_000)
    latents = fitted.smooth(data, key=KEY)
    forecast = fitted.forecast(data, np.zeros((3, horizon, 0)), samples=40_000, key=KEY)
    variance = forecast.variance.mean(0) + forecast.mean.var(0)
    for n, end in enumerate(data.lengths):
        states, outputs = posterior(system, data.flat[n, :end], end + horizon)
        smoothed = latents.mean[n, :end], np.einsum("tkk->tk", latents.cov[n, :end])
        np.testing.assert_allclose(smoothed, states[:, :end], atol=tolerance)
        ahead = forecast.mean.mean(0)[n], variance[n]
        np.testing.assert_allclose(ahead, outputs[:, end:], atol=tolerance, rtol=tolerance)
    mean, spread = fitted.transition(np.eye(2), np.zeros((2, 0)))
    np.testing.assert_allclose(mean, system.matrix.T)
    assert not spread.any()


def test_the_smoother_is_calibrated_on_the_roll_from_its_first_step():
    dataset = SwissRoll().make(100)
    data, truth = dataset.test.data[:10], dataset.test.truth[:10]
    latents = oracle(dataset.system, dataset.train.data).smooth(data, key=KEY)
    ratio = (latents.mean - truth) ** 2 / np.einsum("ntkk->ntk", latents.cov)
    np.testing.assert_allclose(ratio.mean(axis=(0, 1)), 1, atol=0.2)
    assert ratio[:, :20].mean() < 1.4


def test_a_system_without_noise_is_followed_exactly():
    dataset = Cartpole().make(100)
    data, truth = dataset.test.data, dataset.test.truth
    fitted = oracle(dataset.system, data)
    np.testing.assert_allclose(fitted.smooth(data, key=KEY).mean, truth, atol=1e-9)
    past = Sequences(data.observations[:, :10], inputs=data.inputs[:, :10])
    forecast = fitted.forecast(past, data.inputs[:, 9:19], samples=100, key=KEY)
    np.testing.assert_allclose(forecast.mean, truth[None, :, 10:], atol=1e-9)


def test_without_a_system_there_is_no_oracle():
    with pytest.raises(NotApplicable, match="no true system"):
        oracle(None, sample(LINEAR))
