"""The amortised models' bounds and networks, each against a plain statement of the same thing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from test_chain import dense, dense_kl, positive, random_chain

from latentbench.contract import Problem, Sequences
from latentbench.models import algebra, chain
from latentbench.models.chain import Potentials
from latentbench.models.dkf import DKF, ConvolutionalDKF, MeanFieldDKF
from latentbench.models.neural import images, pairs
from latentbench.models.neural.batches import Batches
from latentbench.models.neural.fitted import FittedAmortised
from latentbench.models.neural.frames import Preprocessing
from latentbench.models.neural.layers import BidirectionalGRU, TemporalConvolutions, Triangle
from latentbench.models.neural.prior import Prior
from latentbench.models.neural.start import align, carried, regressed
from latentbench.models.rp_lds import free_energy
from latentbench.models.svae import SVAE
from latentbench.models.windows import hold_out

pytestmark = pytest.mark.usefixtures("float64")


def random_factors(rng, steps, count, size, precisions=None):
    precision = positive(rng, steps, precisions or count, size)
    return Potentials(precision, rng.normal(size=(steps, count, size)))


def with_gradient(function, *arguments):
    """The value, and the gradient of a fixed random projection of it."""
    value, pull_back = jax.vjp(function, *arguments)
    return value, pull_back(np.random.default_rng(0).normal(size=value.shape).astype(value.dtype))


def assert_same_with_gradient(fast, plain, *arguments, atol=1e-9):
    both = (jax.jit(with_gradient, static_argnums=0)(f, *arguments) for f in (fast, plain))
    for found, expected in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_allclose(found, expected, atol=atol)


@pytest.mark.parametrize("size", [2, 6])
def test_the_swept_pairs_match_the_plain_formula(size):
    rng = np.random.default_rng(0)
    arguments = random_factors(rng, 3, 4, size), random_factors(rng, 3, 5, size)
    assert_same_with_gradient(pairs.pairwise_log_partition, pairs.plain_pairs, *arguments)


def eq_7_by_loops(prior, factors, shown):
    def phi(precision, shift):
        return (shift @ np.linalg.solve(precision, shift) - np.linalg.slogdet(precision)[1]) / 2

    def natural(joint, t, size):
        at = slice(t * size, (t + 1) * size)
        precision = np.linalg.inv(joint[1][at, at])
        return precision, precision @ joint[0][at]

    def moments(precision, shift):
        return np.linalg.solve(precision, shift), np.linalg.inv(precision)

    _, count, size = factors.shift.shape
    posterior, total = jax.jit(chain.condition)(prior, factors.only(shown)).chain, 0
    for n in range(count):
        q, p = dense(posterior, n), dense(prior, n)
        total -= dense_kl(q, p)
        for t in np.flatnonzero(shown[:, n]):
            (jq, hq), (jp, hp) = natural(q, t, size), natural(p, t, size)
            j, h = np.broadcast_to(factors.precision[t], (count, size, size)), factors.shift[t]
            others = np.flatnonzero(shown[t])
            g = {m: phi(jq + j[m], hq + h[m]) - phi(jp + j[m], hp + h[m]) for m in others}
            total += g[n] - scipy.special.logsumexp(list(g.values()))
            total -= dense_kl(moments(jq, hq), moments(jq + j[n], hq + h[n]))
    return total


@pytest.mark.parametrize("precisions", [1, 3])
def test_the_rp_lds_bound_with_inputs_and_missing_frames(precisions):
    rng = np.random.default_rng(1)
    prior = random_chain(rng, 4, 1, 2)._replace(offset=rng.normal(size=(4, 3, 2)))
    factors = random_factors(rng, 4, 3, 2, precisions)
    shown = jnp.array([[1, 1, 1], [0, 1, 1], [0, 0, 0], [1, 0, 0]], bool)

    @jax.jit
    def bound(prior, factors):
        prior = prior._replace(cov=algebra.symmetric(prior.cov))
        factors = factors._replace(precision=algebra.symmetric(factors.precision))
        return free_energy(prior, factors, shown, em=False).bound

    assert bound(prior, factors) == pytest.approx(eq_7_by_loops(prior, factors, shown))
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), (prior, factors))

    def along(step):
        return bound(*jax.tree.map(lambda a, d: a + step * d, (prior, factors), direction))

    slope = float(along(1e-6) - along(-1e-6)) / 2e-6
    assert jax.jit(jax.grad(along))(0.0) == pytest.approx(slope, rel=1e-6)


def test_em_holds_the_posterior_fixed(monkeypatch):
    rng = np.random.default_rng(2)
    prior, factors = jax.device_put((random_chain(rng, 3, 1, 2), random_factors(rng, 3, 2, 2)))
    shown, direction = jnp.ones((3, 1), bool), rng.normal(size=factors.shift.shape)

    def bound(step):
        moved = factors._replace(shift=factors.shift + step * direction)
        return free_energy(prior, moved, shown, em=True).bound

    slope = jax.jit(jax.grad(bound))(0.0)
    fixed = jax.jit(chain.condition)(prior, factors)
    monkeypatch.setattr(chain, "condition", lambda *_: fixed)
    frozen = jax.jit(lambda step: bound(step))
    assert slope == pytest.approx(float(frozen(1e-5) - frozen(-1e-5)) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("model", [SVAE(), DKF(), MeanFieldDKF(), ConvolutionalDKF()], ids=type)
def test_an_encoders_samples_have_its_marginals(model):
    rng = np.random.default_rng(3)
    data = Sequences(rng.normal(size=(2, 5, 3)), [5, 3], rng.normal(size=(2, 5, 1)))
    encoder = jax.tree.map(
        lambda a: a + rng.normal(0, 0.1, a.shape).astype("f4") if eqx.is_array(a) else a,
        model.encoder(Problem(data, None, 2), rng),
    )
    frames = jax.device_put(Preprocessing.fit(data, whiten=False).apply(data))
    prior = jax.device_put(random_chain(rng, 5, 1, 2))

    # A sample is linear in its noise, so its Jacobian is a root of the covariance.
    @jax.jit
    def both():
        sample = lambda noise: encoder.sample_with_kl(prior, frames, noise)[0]  # noqa: E731
        zero = jnp.zeros((5, 2, 2))
        return sample(zero), jax.jacfwd(sample)(zero), encoder.marginals(prior, frames)

    centre, root, marginals = both()
    np.testing.assert_allclose(centre, marginals.mean, atol=1e-8)
    np.testing.assert_allclose(
        np.einsum("tniabc,tnjabc->tnij", root, root), marginals.cov, atol=1e-8
    )


@pytest.mark.parametrize("fixed_sd", [0.0, 2.0])
def test_the_likelihood_skips_missing_values(fixed_sd):
    rng = np.random.default_rng(4)
    values = np.where(rng.random((2, 6, 3)) < 0.3, np.nan, rng.normal(size=(2, 6, 3)))
    data, latents = Sequences(values), rng.normal(size=(6, 2, 2))
    preprocessing = Preprocessing.fit(data, whiten=False)
    decoder = SVAE().decoder(Problem(data, None, 2), rng)
    decoder = eqx.tree_at(lambda d: d.log_scale, decoder, jnp.float32([-1, 0, 1]))
    found = eqx.filter_jit(decoder.log_likelihood)(latents, preprocessing.apply(data), fixed_sd)
    scaled = preprocessing.scaling.apply(data).observations.swapaxes(0, 1)
    density = scipy.stats.norm.logpdf(scaled, decoder(latents), fixed_sd or np.exp([-1, 0, 1]))
    assert found == pytest.approx(np.nansum(density), rel=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_image_convolutions_match_xlas(stride):
    rng = np.random.default_rng(5)
    fine, weight = rng.normal(size=(2, 4, 8, 3)), rng.normal(size=(27, 5))

    def plain(x, weight):
        kernel, layout = weight.reshape(3, 3, 3, 5), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout)

    def plain_transposed(x, weight):
        return jax.linear_transpose(lambda fine: plain(fine, weight), fine)(x)[0]

    coarse = rng.normal(size=(2, 4 // stride, 8 // stride, 5))
    assert_same_with_gradient(lambda *a: images.convolve(stride, *a), plain, fine, weight)
    assert_same_with_gradient(
        lambda *a: images.convolve_transposed(stride, *a), plain_transposed, coarse, weight
    )


def test_image_networks_treat_each_frame_alone():
    rng = np.random.default_rng(6)
    encoder, decoder = images.ConvEncoder((4, 8), 2, rng, 1), images.ConvDecoder(2, (4, 8), rng, 1)
    both = jax.jit(lambda frames: decoder(encoder(frames)))
    frames = rng.normal(size=(3, 3, 32)).astype("f4")
    assert both(frames).shape == frames.shape
    np.testing.assert_allclose(both(frames[::-1])[::-1], both(frames), atol=1e-5)


def test_temporal_convolutions_match_xlas():
    rng = np.random.default_rng(7)
    network = TemporalConvolutions(3, 2, 10, rng)

    def plain(x):
        for layer in network.layers:
            kernel, layout = layer.weight.reshape(10, -1, 32), ("WNC", "WIO", "WNC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, layout)
            )
        return network.read_out(x)

    x = rng.normal(size=(12, 2, 3)).astype("f4")
    assert_same_with_gradient(lambda x: network(x, np.ones((12, 1), bool)), plain, x, atol=1e-4)


def test_the_gru_matches_equinoxs_cell_in_both_directions():
    rng = np.random.default_rng(8)
    gru, x = BidirectionalGRU(3, 4, rng), rng.normal(size=(5, 1, 3)).astype("f4")
    found = np.split(eqx.filter_jit(gru)(x, np.arange(5)[:, None] < 4)[:, 0], 2, axis=-1)
    for side, order in enumerate([range(4), range(3, -1, -1)]):
        weights = np.split(gru.project.weight, 2, axis=1)[side].T, gru.recurrent[side].T
        cell = eqx.nn.GRUCell(3, 4, use_bias=False, key=jax.random.key(0))
        cell, state = eqx.tree_at(lambda c: (c.weight_ih, c.weight_hh), cell, weights), np.zeros(4)
        for t in order:
            state = cell(x[t, 0], state)
            np.testing.assert_allclose(found[side][t], state, atol=1e-5)


@given(st.integers(0, 2**31), st.sampled_from([Triangle(1), Triangle(4), Triangle(3, True)]))
def test_a_triangle_is_a_cholesky_factor_with_its_determinant(seed, triangle):
    free = np.random.default_rng(seed).normal(size=triangle.count)
    factor, log_det = eqx.filter_jit(triangle)(free)
    assert np.count_nonzero(factor) == triangle.count
    np.testing.assert_allclose(np.linalg.cholesky(factor @ factor.T), factor, atol=1e-9)
    assert log_det == pytest.approx(np.linalg.slogdet(factor @ factor.T)[1])


def test_a_stationary_prior_has_standard_marginals():
    matrix = np.random.default_rng(9).normal(size=(3, 3)) * 3
    prior = eqx.tree_at(lambda p: p.matrix, Prior.start(np.eye(3), 0, stationary=True), matrix)
    over = prior.stabilised().dynamics().over(np.zeros((20, 1, 0)))
    assert np.linalg.eigvalsh(over.cov).min() > 0
    np.testing.assert_allclose(chain.marginals(over).cov[-1, 0], np.eye(3), atol=1e-10)


def test_the_start_finds_a_rotation_that_a_general_prior_then_holds():
    rng = np.random.default_rng(11)
    angles = 0.3 * np.arange(100) + rng.uniform(0, 7, (10, 1))
    data = Sequences(np.stack([np.sin(angles), np.cos(angles)], -1) @ rng.normal(size=(2, 5)))
    batches = Batches.plan(Preprocessing.fit(data, False).apply(data), rng, batch=10, window=100)
    encoder, matrix, _ = align(
        SVAE(network="affine").encoder(Problem(data, None, 2), rng), batches, 2
    )
    guesses = encoder.guess(batches.frames)[..., :2].reshape(-1, 2)
    np.testing.assert_allclose(np.cov(guesses.T), np.eye(2), atol=0.1)
    dynamics = Prior.start(matrix, 0, stationary=False).dynamics()
    angle = np.abs(np.angle(np.linalg.eigvals(dynamics.matrix)))
    np.testing.assert_allclose(angle, 0.3, atol=0.01)
    np.testing.assert_allclose(
        dynamics.matrix @ dynamics.matrix.T + dynamics.cov, np.eye(2), atol=1e-9
    )


@pytest.mark.parametrize("model", [SVAE, DKF, ConvolutionalDKF])
def test_affine_networks_start_by_passing_ten_latents_through(model):
    rng = np.random.default_rng(12)
    states = rng.normal(size=(10, 1, 10)) + 0.3 * rng.normal(size=(10, 60, 10)).cumsum(axis=1)
    data, settings = Sequences(states @ rng.normal(size=(10, 20))), model(network="affine")
    problem = Problem(data, None, 10)
    batches = Batches.plan(Preprocessing.fit(data, False).apply(data), rng, batch=10, window=60)
    batch = batches.first()
    encoder = settings.encoder(problem, rng)
    linear = carried(encoder, batch, 10)
    assert (linear is None) == (model is SVAE)
    encoder, _, guesses = align(linear or encoder, batches, 10, keep_span=linear is not None)
    np.testing.assert_allclose(encoder.guess(batch)[..., :10], guesses, atol=1e-4)
    drawn = regressed(settings.decoder(problem, rng), guesses, batch)(guesses)
    assert np.mean((drawn - batch.values) ** 2) < 0.01


@given(st.lists(st.integers(1, 200), min_size=1, max_size=7))
def test_holding_out_loses_and_repeats_no_frame(lengths):
    values = np.arange(200.0 * len(lengths)).reshape(-1, 200, 1)
    data = Sequences(values, lengths, -values)
    parts = [part for part in hold_out(data) if part is not None]
    found = np.concatenate([np.c_[p.flat[p.within], -p.inputs[p.within]] for p in parts])
    np.testing.assert_array_equal(np.sort(found, axis=0), values[data.within].repeat(2, axis=1))
    assert len(parts) == 2 or min(lengths) < 80


def test_an_end_with_no_observations_is_not_held_out():
    values = np.r_[np.ones(160), np.full(40, np.nan)].reshape(1, -1, 1)
    assert hold_out(Sequences(values))[1] is None


def test_masking_hides_one_stretch_of_each_of_several_distinct_windows():
    data = Sequences(np.arange(300.0).reshape(1, 300, 1))
    frames = Preprocessing.fit(data, whiten=False).apply(data)
    batches = Batches.plan(frames, np.random.default_rng(0), batch=10, window=50, mask=7)
    clean, seen = batches.draw(3, masking=np.array(True))
    assert len(np.unique(clean.values[0])) == 10
    assert clean.observed.all() and batches.draw(3, masking=np.array(False))[1].shown.all()
    for hidden in np.array(~seen.shown.T):
        assert hidden.sum() == 7 == np.ptp(np.flatnonzero(hidden)) + 1


def test_forecasts_of_whitened_noise_have_the_datas_own_mean_and_variance():
    rng = np.random.default_rng(10)
    mixing = np.array([[50, 49, 0], [0, 10, 0], [0, 0, 1e-4]])
    data = Sequences(rng.normal(size=(10, 200, 3)) @ mixing + 7)
    problem, model = Problem(data, None, 1), SVAE(network="affine")
    silent = jax.tree.map(lambda a: 0 * a, model.decoder(problem, rng))
    parts = Prior.start(np.eye(1), 0, stationary=False), model.encoder(problem, rng), silent
    preprocessing = Preprocessing.fit(data, whiten=True)
    fitted = FittedAmortised.finish(preprocessing, *parts, data, rng)
    forecast = fitted.forecast(data, np.zeros((10, 2, 0)), samples=1, key=jax.random.key(0))
    np.testing.assert_allclose(forecast.mean[0, 0, 0], data.flat.mean((0, 1)))
    np.testing.assert_allclose(forecast.variance[0, 0, 0], data.flat.var((0, 1)), rtol=1e-4)
    restored = preprocessing.unwhiten(preprocessing.apply(data).values).swapaxes(0, 1)
    np.testing.assert_allclose(restored, preprocessing.scaling.apply(data).flat, atol=1e-4)
