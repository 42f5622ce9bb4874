import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from latentbench.models.tails import with_tails


@jax.enable_x64(True)
def blended(mean, variance):
    return jax.device_get(with_tails(mean, variance))


def test_blending_gives_gaussian_draws_their_tails_and_keeps_two_modes_apart():
    draws, narrow = np.random.default_rng(0).normal(size=(1000, 1, 1)), np.full((1000, 1, 1), 1e-4)

    def density(x, mean):
        mean, variance = blended(mean, narrow)
        return scipy.stats.norm.pdf(x, mean, np.sqrt(variance)).mean()

    exact = scipy.stats.norm.logpdf(7, draws.mean(), draws.std())
    assert np.log(density(7, draws)) == pytest.approx(exact, abs=0.1)
    assert density(0, np.sign(draws)) < density(1, np.sign(draws)) / 2


@given(st.integers(0, 10**6), st.sampled_from([0, 1e-3, 1, 1e3]), st.sampled_from([1, 3]))
def test_blending_widens_the_components_and_keeps_the_mixtures_moments(seed, spread, outputs):
    rng, shape = np.random.default_rng(seed), (20, 2, outputs)
    mean, variance = spread * rng.normal(size=shape), rng.uniform(0.5, 1, shape)
    new_mean, new_variance = blended(mean, variance)
    total = mean.var(0) + variance.mean(0)
    np.testing.assert_allclose(new_mean.mean(0), mean.mean(0), atol=1e-9)
    np.testing.assert_allclose(new_mean.var(0) + new_variance.mean(0), total)
    assert (new_variance.mean(0) > 0.2499 * total).all()
