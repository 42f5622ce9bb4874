"""The GP-SSM bounds against the authors' values, the plain formulas and finite differences."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from latentbench.models.gpssm.expansion import Tables, as_function_of, expand
from latentbench.models.gpssm.families import (
    FAMILIES,
    Batch,
    Draws,
    Gaussian,
    Model,
    Noises,
    Posterior,
    Terms,
    bound,
)
from latentbench.models.gpssm.process import JITTER, KERNELS, Affine, Prior, SparseGP

CASES = json.loads((Path(__file__).parent / "reference" / "gpssm.json").read_text())["cases"]
CELLS = [
    (name, variant, family)
    for name, case in CASES.items()
    for variant, families in case["expected"].items()
    for family in families
]
#: Monte-Carlo estimates are means over this many calls of this many trajectories.
CALLS, WIDTH = 100, 100

pytestmark = pytest.mark.usefixtures("float64")
estimate = jax.jit(bound, static_argnums=0)
whitener = jax.jit(Prior.whitener)


def arrays(group):
    return {key: np.reshape(entry["value"], entry["shape"]) for key, entry in group.items()}


def build(name, variant="full", kernel=None):
    """A case as our types, and what whitening its full R takes from the log-likelihood."""
    case = CASES[name]
    given, size = arrays(case["arrays"]), case["dims"]["D"]
    assert case["jitter"] == JITTER
    logs = np.log(given["kernel_variance"]), np.log(given["kernel_lengthscales"])
    prior = Prior(kernel or case["kernel"], *logs, given["Z"])
    slope = {"zero": 0, "identity": 1}[case["mean_function"]]
    mean_function = Affine(slope * np.eye(size, given["Z"].shape[1] + 1))
    gp = SparseGP(prior, mean_function, given["q_u_mean"], given["q_u_chol"], whitener(prior))
    white = np.linalg.inv(given["R_chol"])
    emission = white @ given["C"], white @ given["d"], np.zeros(len(white))
    initial = Gaussian(given["p_x1_mean"], given["p_x1_chol"] @ given["p_x1_chol"].T)
    kept = {"full": np.ones((size, size)), "diagonal": np.eye(size)}[variant]
    b = np.concatenate([given["q_x1_mean"][None], given["b"]])
    chol_s = np.concatenate([given["q_x1_chol"][None], given["S_chol"] * kept])
    batch = given["Y"] @ white.T, given["inputs"], np.ones(len(given["b"]), bool)
    return (
        Model(gp, Noises(np.log(given["Q_diag"]), *emission), initial),
        Posterior(*(a[:, None] for a in (given["A"] * kept, b, chol_s))),
        Batch(*(a[:, None] for a in batch)),
        len(given["Y"]) * np.log(np.diag(white)).sum(),
    )


def random_draws(model, batch, width, rng):
    steps, (size, inducing) = len(batch.moves), model.gp.mean.shape
    shapes = (steps + 1, width, size), (steps, width, size), (size, inducing, width)
    return Draws(*map(rng.standard_normal, shapes))


def cell(name, variant, family):
    """The posterior of a reference cell, and its terms and path as a function of the noise."""
    model, q, batch, jacobian = build(name, variant)
    ours = family.replace("_", "-")
    if family == "prssm":
        sd, ours = np.exp(model.noises.log_process / 2), "factorised-nonlinear"
        q.a[:], q.b[1:], q.chol_s[1:] = np.eye(len(sd)), 0, np.diag(sd)

    def run(draws):
        terms, path = jax.device_get(estimate(FAMILIES[ours], model, q, batch, draws))
        terms = terms._replace(expected_log_lik=terms.expected_log_lik + jacobian)
        # PR-SSM draws as the factorised non-linear family does, and drops this term.
        return terms._replace(transition_kl=0.0) if family == "prssm" else terms, path

    return model, q, batch, run


def named(terms):
    return {**terms._asdict(), "elbo": terms.elbo()}


@pytest.mark.reference
@pytest.mark.parametrize(("name", "variant", "family"), CELLS)
def test_each_term_has_the_authors_expectation(name, variant, family):
    model, _, batch, run = cell(name, variant, family)
    rng = np.random.default_rng(0)
    calls = [named(run(random_draws(model, batch, WIDTH, rng))[0]) for _ in range(CALLS)]
    for term in (*Terms._fields, "elbo"):
        expected = CASES[name]["expected"][variant][family]["monte_carlo"][term]
        values = np.array([call[term] for call in calls])
        error = np.hypot(expected["se"], values.std(ddof=1) / np.sqrt(CALLS))
        tolerance = 4 * error if expected["se"] else 1e-9
        assert values.mean() == pytest.approx(expected["mean"], abs=tolerance), term


@pytest.mark.reference
@pytest.mark.parametrize(("name", "variant", "family"), CELLS)
def test_each_term_has_the_authors_value_on_their_trajectories(name, variant, family):
    model, q, _, run = cell(name, variant, family)
    # Repeating the trajectories changes no mean, and reuses the compiled estimate.
    noise = {
        key: np.resize(value, (WIDTH, *value.shape[1:])).swapaxes(0, 1)
        for key, value in arrays(CASES[name]["noise"]).items()
    }
    draws = Draws(noise["eps_x"], noise["eps_f"], noise["eps_u"].mT)
    a, chol_s = q.a[:, 0], q.chol_s[1:, 0]
    if family in ("vcdt", "factorised_nonlinear", "prssm"):
        # We draw S + A V A' as two independent parts, and the authors by its Cholesky factor.
        # Each pass finds the noise that takes our path one step further along theirs.
        draws = Draws(draws.x.copy(), 0 * draws.f, draws.u)
        for t in range(len(a)):
            variance = run(draws)[1].variance[t]
            chol = np.linalg.cholesky(chol_s[t] @ chol_s[t].T + a[t] * variance[:, None] @ a[t].T)
            step = np.einsum("bij,bj->ib", chol, noise["eps_x"][t + 1])
            draws.x[t + 1] = np.linalg.solve(chol_s[t], step).T
    terms, path = run(draws)
    if family == "factorised_linear":
        # We integrate each step's own noise out of its KL, and the authors keep the draw.
        expected_gap = path.states[:-1] @ a.mT + q.b[1:] - path.mean
        integrated = expected_gap**2 + (chol_s**2).sum(-1)[:, None]
        change = ((path.states[1:] - path.mean) ** 2 - integrated).mean(1)
        kl = terms.transition_kl + np.sum(change / np.exp(model.noises.log_process)) / 2
        terms = terms._replace(transition_kl=kl)
    expected = CASES[name]["expected"][variant][family]["fixed_noise"]
    assert named(terms) == pytest.approx(expected, abs=1e-8)


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_the_posterior_over_f_is_the_authors(name):
    gp, expected = build(name)[0].gp, arrays(CASES[name]["predict_f"])
    mean, variance = jax.jit(lambda gp, z: gp.marginal()(z))(gp, expected["points"])
    np.testing.assert_allclose(mean, expected["mean"], atol=1e-9)
    np.testing.assert_allclose(variance, expected["variance"], atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_fast_moments_and_their_derivatives_are_those_of_gpjax(kernel):
    gp, rng = build("b", kernel=kernel)[0].gp, np.random.default_rng(1)
    size, inducing = gp.mean.shape
    z, noise = rng.standard_normal((6, 3)), rng.standard_normal((size, inducing, 6))

    def fast(gp):
        tables = Tables.of(gp.given_draws(noise))
        at, saved = expand(kernel, jax.lax.stop_gradient(tables), z[:, :size], z[:, size:])
        mean, variance = as_function_of(tables, *jax.tree.map(lambda a: a[None], (at[:2], saved)))
        return jnp.sum(mean**2 + jnp.log(variance)), list(at)

    def plain(gp):
        f = gp.given_draws(noise)
        mean, variance = f(z)
        jacobians = jax.jacfwd(lambda shift: f(z + shift))(jnp.zeros((1, 3)))
        parts = [mean, variance, *(j[:, :, 0, :size] for j in jacobians)]
        return jnp.sum(mean**2 + jnp.log(variance)), parts

    ours, theirs = (jax.jit(jax.grad(form, has_aux=True))(gp) for form in (fast, plain))
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_agrees_with_finite_differences(family, monkeypatch):
    # Small blocks, of which the last overlaps or is padded.
    monkeypatch.setattr("latentbench.models.gpssm.expansion._BLOCK", 70)
    model, q, batch, _ = build("b")
    rng = np.random.default_rng(2)
    draws = random_draws(model, batch, 3, rng)
    batch.observations[3, 0, 0] = np.nan
    point, unravel = ravel_pytree((model, q))

    @jax.jit
    @jax.value_and_grad
    def elbo(flat):
        model, q = unravel(flat)
        initial = model.initial._replace(cov=(model.initial.cov + model.initial.cov.T) / 2)
        model = model._replace(gp=model.gp.under(model.gp.prior), initial=initial)
        return bound(FAMILIES[family], model, q, batch, draws)[0].elbo()

    point = np.asarray(point)
    steps = 1e-6 * np.eye(len(point))
    differences = [(float(elbo(point + h)[0]) - float(elbo(point - h)[0])) / 2e-6 for h in steps]
    np.testing.assert_allclose(elbo(point)[1], differences, rtol=1e-5, atol=1e-5)
