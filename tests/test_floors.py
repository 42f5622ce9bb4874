import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import decomposition

from latentbench import Problem, Sequences
from latentbench.models.pca import PCA
from latentbench.models.persistence import ENOUGH_PAIRS, Persistence

KEY = jax.random.key(0)


def fit(model, train, latent_dim=2):
    return model.fit(Problem(train, None, latent_dim), key=KEY)


def forecast(fitted, past, horizon):
    return fitted.forecast(past, np.zeros((len(past), horizon, 0)), samples=7, key=KEY)


def ragged(seed, shape=(4, 40, 3), missing=0.2):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape).cumsum(axis=1)
    values[rng.random(shape) < missing] = np.nan
    return Sequences(values, rng.integers(shape[1] // 2, shape[1] + 1, shape[0]))


def test_pca_has_the_covariance_that_scikit_learn_fits():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 6))
    values /= values.std(axis=0)
    fitted = fit(PCA(), Sequences(values[None]))
    ours = fitted.loadings @ fitted.loadings.T + fitted.noise * np.eye(6)
    theirs = decomposition.PCA(2).fit(values).get_covariance() * 3999 / 4000
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_pca_conditions_on_the_observed_channels_alone():
    data = ragged(1, (3, 30, 5), missing=0.4)
    fitted = fit(PCA(), data)
    latents = fitted.smooth(data, key=KEY)
    for step, values in enumerate(fitted.scaling.apply(data).flat[0]):
        seen = ~np.isnan(values)
        loadings = fitted.loadings[seen]
        gain = loadings.T @ np.linalg.inv(loadings @ loadings.T + fitted.noise * np.eye(seen.sum()))
        mean = gain @ values[seen]
        np.testing.assert_allclose(latents.mean[0, step], mean, atol=1e-9)
        np.testing.assert_allclose(latents.cov[0, step], np.eye(2) - gain @ loadings, atol=1e-9)


def test_pca_with_more_latents_than_outputs_keeps_the_data():
    data = Sequences(ragged(2, (2, 50, 1), missing=0).observations[:, :25])
    latents = fit(PCA(), data, latent_dim=4).smooth(data, key=KEY)
    assert latents.mean.shape == (2, 25, 4)
    assert abs(np.corrcoef(latents.mean[..., 0].ravel(), data.flat.ravel())[0, 1]) > 1 - 1e-9
    assert (np.linalg.eigvalsh(latents.cov) > 0).all()


@given(st.integers(0, 1000))
def test_persistence_variance_is_the_mean_squared_change(seed):
    data = ragged(seed)
    table = fit(Persistence(), data).variance_by_lag * np.nanvar(data.flat, axis=(0, 1))
    for lag in range(1, len(table)):
        changes = (data.flat[:, lag:] - data.flat[:, :-lag]).reshape(-1, 3)
        for channel, change in enumerate(changes.T):
            change = change[~np.isnan(change)]
            enough = len(change) >= ENOUGH_PAIRS
            expected = np.mean(change**2) if enough else table[lag - 1, channel]
            assert table[lag, channel] == pytest.approx(expected)


def test_persistence_counts_the_lag_from_each_channels_last_value():
    train = ragged(3)
    fitted = fit(Persistence(), train)
    nan = np.nan
    past = Sequences([[[1, 2, nan], [3, nan, nan], [9, 9, 9]]], lengths=[2])
    result = forecast(fitted, past, 2)
    mean, variance = np.nanmean(train.flat, axis=(0, 1)), np.nanvar(train.flat, axis=(0, 1))
    table = fitted.variance_by_lag * variance
    np.testing.assert_allclose(result.mean[0, 0], [[3, 2, mean[2]]] * 2)
    expected = [[table[h, 0], table[h + 1, 1], variance[2]] for h in (1, 2)]
    np.testing.assert_allclose(result.variance[0, 0], expected)


@pytest.mark.parametrize("model", [PCA(), Persistence()])
@pytest.mark.parametrize("shape", [(3, 20, 4, 5), (1, 1, 3), (2, 30, 3)])
def test_floors_survive_video_one_step_and_dead_channels(model, shape):
    values = np.random.default_rng(0).normal(size=shape)
    values[..., 0], values[..., 1] = 0.1, np.nan
    data = Sequences(values)
    result = forecast(fit(model, data), data, 50)
    assert result.mean.shape == result.variance.shape == (1, shape[0], 50, *shape[2:])
    assert np.isfinite(result.mean).all()
    assert (result.variance > 0).all()


@pytest.mark.parametrize("model", [PCA(), Persistence()])
def test_floors_do_not_depend_on_units(model):
    data, units = ragged(4), np.array([1e-6, 1, 1e6])
    scaled = Sequences(data.observations * units, data.lengths)
    plain, other = forecast(fit(model, data), data, 5), forecast(fit(model, scaled), scaled, 5)
    np.testing.assert_allclose(other.mean / units, plain.mean)
    np.testing.assert_allclose(other.variance / units**2, plain.variance)
