"""The recognition-parametrised latent dynamical system (Hromadka & Sahani 2024)."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from latentbench.contract import Problem, numpy_rng
from latentbench.models import chain
from latentbench.models.algebra import invert, log_partition, stepwise
from latentbench.models.chain import Chain, Marginals, Potentials
from latentbench.models.neural.amortised import Amortised, is_video
from latentbench.models.neural.fitted import FittedAmortised
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.pairs import pairwise_log_partition
from latentbench.models.neural.parts import Covariance, FactorEncoder
from latentbench.models.neural.read_out import fit_decoder
from latentbench.registry import register_model


class Terms(NamedTuple):
    """The three terms of eq. 7, each summed over sequences and steps."""

    log_gamma: Float[Array, ""]
    kl_q_fhat: Float[Array, ""]
    kl_q_prior: Float[Array, ""]

    @property
    def bound(self) -> Float[Array, ""]:
        return self.log_gamma - self.kl_q_fhat - self.kl_q_prior


def free_energy(prior: Chain, factors: Potentials, shown: Bool[Array, "T #N"], em: bool) -> Terms:
    """Eq. 7, with the mixture F over the batch's frames at the same step.

    With Φ the log partition function, p_t the prior's marginal and f̄ the factors,
    g[t,n,m] = Φ(q_nt + f̄_mt) − Φ(p_t + f̄_mt) and log Γ̂_nt = g[t,n,n] − logsumexp_m g[t,n,m].
    """
    # E-step: q is the Kalman smoother with the factors as emissions.
    potentials = factors.only(shown)
    posterior = chain.condition(prior, potentials)
    if em:
        posterior = jax.lax.stop_gradient(posterior)
    smoothed = chain.marginals(posterior.chain)
    q, p = (stepwise(Marginals.natural, each) for each in (smoothed, chain.marginals(prior)))

    with_q = pairwise_log_partition(q, factors)
    g = with_q - pairwise_log_partition(p, factors)
    # A missing frame leaves the mixture; its own row, which is dropped below, stays finite.
    in_mixture = shown[:, None, :] | ~shown[:, :, None]
    log_gamma = _own(g) - jax.nn.logsumexp(jnp.where(in_mixture, g, -jnp.inf), axis=-1)
    kl_q_fhat = _own(with_q) - stepwise(log_partition, *q) - smoothed.expected_log(factors)
    if em:
        log_det = invert(posterior.chain.cov)[1]
        kl_q_prior = chain.stepwise_kl(posterior.chain, log_det, smoothed, prior)
    else:
        kl_q_prior = chain.posterior_kl(posterior, smoothed, potentials)
    return Terms(jnp.sum(shown * log_gamma), jnp.sum(shown * kl_q_fhat), kl_q_prior.sum())


def _own(pairs: Float[Array, "T N N"]) -> Float[Array, "T N"]:
    return jnp.sum(pairs * np.eye(pairs.shape[-1])[None], axis=-1)


class _Bound(eqx.Module):
    em: bool

    def __call__(
        self,
        networks: tuple[FactorEncoder, None],
        prior: Chain,
        clean: Frames,
        seen: Frames,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        return free_energy(prior, networks[0].factors(seen.values), seen.shown, self.em).bound


@register_model("rp-lds")
@dataclass(frozen=True, kw_only=True)
class RPLDS(Amortised):
    """Linear dynamics learned with a recognition network and no generative one."""

    covariance: Covariance = "shared"
    #: Hold q fixed in the M-step, as the paper does; its authors' code differentiates through q.
    em: bool = False

    def grid(self, problem: Problem) -> dict[str, tuple]:
        return super().grid(problem) | ({} if is_video(problem) else {"em": (False, True)})

    @jax.enable_x64(True)
    def fit(self, problem: Problem, *, key: PRNGKeyArray) -> FittedAmortised:
        start_key, train_key, decoder_key = jax.random.split(key, 3)
        rng = numpy_rng(start_key)
        encoder = self.factor_encoder(problem, self.covariance, rng)
        preprocessing, prior, (trained, _) = self.maximise(
            _Bound(self.em), encoder, None, problem, key=train_key
        )
        learned = preprocessing, prior, trained
        decoder = fit_decoder(self, problem, *learned, key=decoder_key)
        return FittedAmortised.finish(*learned, decoder, problem.train, rng)
