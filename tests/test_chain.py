"""The chain's algebra, against one dense Gaussian over all steps and against dynamax."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from latentbench.contract import Sequences
from latentbench.models import algebra, chain
from latentbench.models.chain import Chain, Potentials
from latentbench.models.emission import Observed
from latentbench.models.linear_gaussian import Dynamics, FittedLinearGaussian, LinearGaussian
from latentbench.models.scaling import Scaling
from latentbench.models.windows import cut, window_starts

pytestmark = pytest.mark.usefixtures("float64")


def positive(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1])) / shape[-1] ** 0.5
    return root @ root.mT + 0.2 * np.eye(shape[-1])


def random_chain(rng, steps, count, size):
    matrix = rng.normal(size=(steps, count, size, size)) / size**0.5
    return Chain(matrix, rng.normal(size=(steps, count, size)), positive(rng, steps, count, size))


def dense(c, n):
    """The joint mean and covariance of sequence n."""
    matrix, offset, cov = (np.asarray(a)[:, n % a.shape[1]] for a in c)
    size = offset.shape[1]
    lag = np.zeros((offset.size, offset.size))
    lag[size:, :-size] = scipy.linalg.block_diag(*matrix[1:])
    unroll = np.linalg.inv(np.eye(offset.size) - lag)
    return unroll @ offset.ravel(), unroll @ scipy.linalg.block_diag(*cov) @ unroll.T


def dense_kl(q, p):
    error = q[0] - p[0]
    spread = np.trace(np.linalg.solve(p[1], q[1] + np.outer(error, error)))
    return (spread - len(error) + np.linalg.slogdet(p[1])[1] - np.linalg.slogdet(q[1])[1]) / 2


@pytest.mark.parametrize("size", [1, 3, 7, 24])
def test_small_matrix_algebra_and_its_gradients_match_lapack(size):
    rng = np.random.default_rng(size)
    a, h = positive(rng, 2, 3, size), rng.normal(size=(2, 3, size))

    def ours(a, h):
        a = algebra.symmetric(a)
        return *algebra.invert(a), algebra.cholesky(a), algebra.log_partition(a, h)

    log_det = np.linalg.slogdet(a)[1]
    quadratic = np.einsum("...i,...ij,...j", h, np.linalg.inv(a), h)
    expected = np.linalg.inv(a), log_det, np.linalg.cholesky(a), (quadratic - log_det) / 2
    for value, reference in zip(jax.jit(ours)(a, h), expected, strict=True):
        np.testing.assert_allclose(value, reference, atol=1e-10)
    check_grads(jax.jit(ours), (a, h), order=1, modes=["rev"], eps=1e-6)


@jax.jit
def smooth(prior, potentials):
    posterior = chain.condition(prior, potentials)
    smoothed = chain.marginals(posterior.chain)
    return posterior, smoothed, chain.posterior_kl(posterior, smoothed, potentials)


@given(seed=st.integers(0, 2**31), shape=st.sampled_from([(1, 1, 2), (1, 2, 3), (2, 2, 7)]))
def test_conditioning_matches_a_dense_gaussian(seed, shape):
    priors, precisions, size = shape
    rng = np.random.default_rng(seed)
    prior = random_chain(rng, 5, priors, size)
    seen = rng.random((5, precisions, 1)) < 0.7
    potentials = Potentials(
        positive(rng, 5, precisions, size) * seen[..., None], rng.normal(size=(5, 2, size)) * seen
    )
    posterior, smoothed, kl = smooth(prior, potentials)
    for n in range(2):
        mean, cov = dense(prior, n)
        factors = scipy.linalg.block_diag(*potentials.precision[:, n % precisions])
        q_cov = np.linalg.inv(np.linalg.inv(cov) + factors)
        shift = np.linalg.solve(cov, mean) + potentials.shift[:, n].ravel()
        q_mean = q_cov @ shift
        log_z = shift @ q_mean - mean @ np.linalg.solve(cov, mean)
        log_z += np.linalg.slogdet(q_cov)[1] - np.linalg.slogdet(cov)[1]
        blocks = np.einsum("titj->tij", q_cov.reshape(5, size, 5, size))
        np.testing.assert_allclose(dense(posterior.chain, n)[1], q_cov, atol=1e-8)
        np.testing.assert_allclose(smoothed.mean[:, n].ravel(), q_mean, atol=1e-8)
        np.testing.assert_allclose(smoothed.cov[:, n % precisions], blocks, atol=1e-8)
        np.testing.assert_allclose(posterior.log_normaliser[n], log_z / 2, atol=1e-8)
        np.testing.assert_allclose(kl[n], dense_kl((q_mean, q_cov), (mean, cov)), atol=1e-8)


@jax.jit
def chain_kl(q, p):
    return chain.stepwise_kl(q, algebra.invert(q.cov)[1], chain.marginals(q), p).sum(0)


@given(seed=st.integers(0, 2**31), mean_field=st.booleans())
def test_the_closed_form_kl_of_the_deep_kalman_filters_matches_a_dense_one(seed, mean_field):
    rng = np.random.default_rng(seed)
    q, p = random_chain(rng, 6, 2, 3), random_chain(rng, 6, 1, 3)
    q = q._replace(matrix=q.matrix * (not mean_field))
    expected = [dense_kl(dense(q, n), dense(p, n)) for n in range(2)]
    np.testing.assert_allclose(chain_kl(q, p), expected, rtol=1e-8)


def test_gradients_through_the_smoother_match_finite_differences():
    rng = np.random.default_rng(0)

    def outputs(prior, potentials):
        prior = prior._replace(cov=algebra.symmetric(prior.cov))
        potentials = potentials._replace(precision=algebra.symmetric(potentials.precision))
        posterior, smoothed, kl = smooth(prior, potentials)
        return smoothed, kl, chain_kl(posterior.chain, prior)

    potentials = Potentials(positive(rng, 4, 2, 3), rng.normal(size=(4, 2, 3)))
    arguments = random_chain(rng, 4, 1, 3), potentials
    check_grads(jax.jit(outputs), arguments, order=1, modes=["rev"], eps=1e-6)


def random_system(rng, size=3, outputs=4, inputs=2):
    matrix = 0.95 * scipy.stats.ortho_group.rvs(size, random_state=rng)
    start = rng.normal(size=size), positive(rng, size)
    drive = rng.normal(size=(size, inputs)), rng.normal(size=size)
    emission = rng.normal(size=(outputs, size)), rng.normal(size=outputs), rng.random(outputs) + 0.1
    return LinearGaussian(Dynamics(*start, matrix, *drive, positive(rng, size)), *emission)


def dynamax_smoother(model, y, u):
    from dynamax.linear_gaussian_ssm.inference import lgssm_smoother, make_lgssm_params

    # A gap is an observation of zero with no loading and unit noise, whose density is known.
    # Input t drives dynamax's step into t, and ours out of it.
    seen, d = ~np.isnan(y), model.dynamics
    with jax.numpy_rank_promotion("allow"):
        parameters = make_lgssm_params(
            d.initial_mean,
            d.initial_cov,
            d.matrix,
            d.cov,
            jax.numpy.asarray(seen[:, :, None] * model.loading),
            jax.numpy.asarray(np.where(seen, model.noise, 1)[:, :, None] * np.eye(y.shape[1])),
            dynamics_bias=d.offset,
            dynamics_input_weights=d.control,
            emissions_input_weights=np.zeros((y.shape[1], u.shape[1])),
        )
        errors = jax.numpy.asarray(np.nan_to_num(y - model.bias))
        result = lgssm_smoother(parameters, errors, jax.numpy.roll(u, 1, axis=0))
    log_likelihood = result.marginal_loglik + (~seen).sum() * np.log(2 * np.pi) / 2
    return np.array(result.smoothed_means), np.array(result.smoothed_covariances), log_likelihood


def test_smoothing_and_forecasting_match_dynamax_with_inputs_and_gaps():
    rng = np.random.default_rng(1)
    model = random_system(rng)
    y, u = rng.normal(size=(2, 30, 4)), rng.normal(size=(2, 30, 2))
    y[rng.random(y.shape) < 0.3] = y[:, 8:12] = np.nan
    past = Sequences(y, [25, 17], u)
    future = np.stack([u[n, end - 1 : end + 4] for n, end in enumerate(past.lengths)])
    fitted, key = FittedLinearGaussian(model, Scaling.identity(past)), jax.random.key(0)
    latents = fitted.smooth(past, key=key)
    forecast = fitted.forecast(past, future, samples=9, key=key)
    arrays = Observed.of(past.observations.swapaxes(0, 1)), past.inputs.swapaxes(0, 1)
    _, log_likelihood = jax.jit(LinearGaussian.condition)(model, *arrays)
    for n, end in enumerate(past.lengths):
        mean, cov, expected = dynamax_smoother(model, past.observations[n], u[n])
        np.testing.assert_allclose(latents.mean[n, :end], mean[:end], atol=1e-6)
        np.testing.assert_allclose(latents.cov[n, :end], cov[:end], atol=1e-6)
        np.testing.assert_allclose(log_likelihood[n], expected, rtol=1e-7)
        ahead = slice(end, end + 5)
        spread = np.einsum("pi,tij,pj->tp", model.loading, cov[ahead], model.loading)
        centre = mean[ahead] @ model.loading.T + model.bias
        np.testing.assert_allclose(forecast.mean[0, n], centre, atol=1e-6)
        np.testing.assert_allclose(forecast.variance[0, n], spread + model.noise, atol=1e-6)


def test_complete_data_share_their_covariances_and_keep_their_likelihood():
    rng = np.random.default_rng(3)
    model = random_system(rng)
    y, u = rng.normal(size=(12, 3, 4)), rng.normal(size=(12, 3, 2))
    posterior, found = jax.jit(LinearGaussian.condition)(model, Observed.of(y).complete(), u)
    assert posterior.cov.shape[1] == 1
    expected = [dynamax_smoother(model, y[:, n], u[:, n])[2] for n in range(3)]
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_a_long_chain_with_nearly_singular_noise_stays_accurate():
    rng = np.random.default_rng(2)
    model = random_system(rng)
    axes = scipy.stats.ortho_group.rvs(3, random_state=rng)
    noise = axes @ np.diag([1, 1e-4, 1e-8]) @ axes.T
    model = model._replace(dynamics=model.dynamics._replace(cov=noise))
    y, u = rng.normal(size=(5000, 4)), rng.normal(size=(5000, 2))
    smoothed = jax.jit(LinearGaussian.smooth)(model, y[:, None], u[:, None])
    mean, cov, _ = dynamax_smoother(model, y, u)
    np.testing.assert_allclose(smoothed.mean[:, 0], mean, atol=1e-4)
    np.testing.assert_allclose(smoothed.cov[:, 0], cov, atol=1e-6)


@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=4), size=st.integers(1, 15))
def test_windows_cover_every_step(lengths, size):
    data = Sequences(np.arange(40.0 * len(lengths)).reshape(-1, 40, 1), lengths)
    pieces = cut(data, size)
    assert pieces.steps <= size
    np.testing.assert_array_equal(pieces.flat[pieces.within], data.flat[data.within])

    covered = np.zeros_like(data.within)
    for row, start in zip(*window_starts(data.lengths, size, size), strict=True):
        covered[row, start : min(start + size, lengths[row])] = True
        assert start == 0 or start + size <= lengths[row]
    np.testing.assert_array_equal(covered, data.within)
