import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from latentbench import metrics

seeds = st.integers(0, 2**32 - 1)


def mixture(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=6), rng.normal(0, 2, (5, 6)), rng.uniform(0.01, 2, (5, 6))


@given(seeds)
def test_nlpp_is_minus_the_log_of_the_mean_density(seed):
    value, mean, variance = mixture(seed)
    density = stats.norm.pdf(value, mean, np.sqrt(variance)).mean(axis=0)
    found = metrics.mixture_nlpp(metrics.log_normal(value, mean, variance))
    np.testing.assert_allclose(found, -np.log(density))


def test_nlpp_survives_densities_that_underflow():
    log_densities = metrics.log_normal(
        np.array([100.0]), np.array([[0.0], [-50.0]]), np.ones((2, 1))
    )
    expected = 5000 + np.log(2 * np.pi) / 2 + np.log(2)
    np.testing.assert_allclose(metrics.mixture_nlpp(log_densities), expected)


@given(seeds, st.sampled_from([0.05, 0.95]))
def test_quantiles_solve_the_mixtures_distribution_function(seed, level):
    _, mean, variance = mixture(seed)
    mean, variance = mean[:, 0], variance[:, 0]
    root = optimize.brentq(lambda x: stats.norm.cdf(x, mean, variance**0.5).mean() - level, -50, 50)
    assert metrics.mixture_quantile(level, mean, variance) == pytest.approx(root, abs=1e-3)


def test_coverage_uses_the_mixtures_quantiles_and_not_its_moments():
    # The quantiles of this mixture are at ±10.128; a Gaussian of its variance reaches ±16.4.
    values = np.array([-10.14, -10.12, 0, 10.12, 10.14])
    mean = np.array([[-10.0], [10.0]])
    covered = metrics.covered90(values, mean, np.full((2, 1), 0.01))
    assert covered.tolist() == [False, True, True, True, False]


@given(seeds, st.sampled_from([1e-9, 1.0, 1e9]))
def test_r2_is_scikit_learns_in_any_units(seed, scale):
    rng = np.random.default_rng(seed)
    latents = rng.normal(3, 1, (80, 3))
    truth = latents @ rng.normal(size=(3, 2)) + rng.normal(5, 1, (80, 2))
    fit = LinearRegression().fit(latents[:50], truth[:50])
    expected = r2_score(truth[50:], fit.predict(latents[50:]), multioutput="raw_values")
    latents[:, 0] *= scale
    found = metrics.r2(truth[50:], metrics.regress(latents[:50], truth[:50], latents[50:]))
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_regression_copes_with_dead_latents_and_gaps_in_the_truth():
    x = np.linspace(-1, 1, 9)
    latents = np.column_stack([x, np.full(9, 0.1), x])
    truth = np.column_stack([2 * x + 1, np.full(9, 0.1)])
    truth[2, 0] = np.nan
    decoded = metrics.regress(latents, truth, latents)
    np.testing.assert_allclose(decoded[:, 0], 2 * x + 1, atol=1e-12)
    np.testing.assert_allclose(metrics.r2(truth, decoded), [1, np.nan])


@pytest.mark.parametrize(
    ("metric", "better", "worse"),
    [("r2_angle", 0.9, 0.8), ("nlpp", -1, 1), ("coverage90", 0.88, 1.0), ("rmse:r2", 1, 2)],
)
def test_a_better_score_has_a_lower_loss(metric, better, worse):
    assert metrics.loss(metric, better) < metrics.loss(metric, worse)
