"""The smoother, eq. 7 and the SVAE's KL against values from the authors' code."""

import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from latentbench.models.chain import Potentials
from latentbench.models.linear_gaussian import Dynamics
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.parts import FactorEncoder
from latentbench.models.rp_lds import free_energy

CASES = json.loads((Path(__file__).parent / "reference/rplds.json").read_text())["cases"]
pytestmark = [pytest.mark.reference, pytest.mark.usefixtures("float64")]


class GivenFactors(FactorEncoder):
    """Its "network" is the factors themselves."""

    def factors(self, values):
        return self.network


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def pieces(case):
    m1, q1, a, b, q = (np.array(case[name]) for name in ("m1", "Q1", "A", "b", "Q"))
    inputs, always = np.zeros((case["T"], case["N"], 0)), np.ones((case["T"], 1), bool)
    prior = jax.jit(Dynamics.over)(Dynamics(m1, q1, a, np.zeros((len(a), 0)), b, q), inputs)
    precision = np.linalg.inv(case["factor_covs"]).swapaxes(0, 1)
    factors = Potentials(precision, np.einsum("tnij,ntj->tni", precision, case["factor_means"]))
    return prior, factors, Frames(None, None, always, always, inputs)


def test_smoother(case):
    prior, factors, frames = pieces(case)
    mean, cov = eqx.filter_jit(GivenFactors(factors, None, None).marginals)(prior, frames)
    np.testing.assert_allclose(mean.swapaxes(0, 1), case["expected"]["smoothed_means"], atol=1e-6)
    np.testing.assert_allclose(cov.swapaxes(0, 1), case["expected"]["smoothed_covs"], atol=1e-6)


@pytest.mark.parametrize("em", [False, True])
def test_rp_lds_bound(case, em):
    prior, factors, frames = pieces(case)
    terms = eqx.filter_jit(free_energy)(prior, factors, frames.shown, em)
    for name in ("log_gamma", "kl_q_fhat", "kl_q_prior", "bound"):
        assert getattr(terms, name) == pytest.approx(case["expected"][name], abs=1e-6), name


def test_svae_kl(case):
    prior, factors, frames = pieces(case)
    encoder = GivenFactors(factors, None, None)
    _, kl = eqx.filter_jit(encoder.sample_with_kl)(prior, frames, np.zeros_like(factors.shift))
    assert kl.sum() == pytest.approx(case["expected"]["kl_q_prior"], abs=1e-6)
    for source in {"zhao_svae", "dense_numpy"} & set(case):
        np.testing.assert_allclose(kl, case[source]["kl_q_prior_per_sequence"], atol=1e-6)
