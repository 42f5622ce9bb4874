"""Gaussian Markov chains: conditioning, marginals, samples and divergences.

Time comes first, then the sequence. A sequence axis `n` has length N, or 1 where all sequences
share the value; covariances that do not depend on the data are then computed once for the batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentbench.models.algebra import (
    dot,
    inner,
    invert,
    matmul,
    matvec,
    sandwich,
    stepwise,
    symmetric,
)


class Chain(NamedTuple):
    """z_t ~ N(matrix_t z_{t-1} + offset_t, cov_t), with z = 0 before the first step."""

    matrix: Float[Array, "T #n K K"]
    offset: Float[Array, "T #n K"]
    cov: Float[Array, "T #n K K"]


class Potentials(NamedTuple):
    """The factors exp(shift_t' z − z' precision_t z / 2). Zeros leave a step unobserved."""

    precision: Float[Array, "T #n K K"]
    shift: Float[Array, "T #n K"]

    def only(self, kept: Bool[Array, "T #n"]) -> "Potentials":
        return Potentials(self.precision * kept[..., None, None], self.shift * kept[..., None])


class Marginals(NamedTuple):
    mean: Float[Array, "T #n K"]
    cov: Float[Array, "T #n K K"]

    def natural(self) -> Potentials:
        precision, _ = invert(self.cov)
        return Potentials(precision, matvec(precision, self.mean))

    def expected_log(self, potentials: Potentials) -> Float[Array, "T #n"]:
        precision, shift = potentials
        at_mean = dot(self.mean, shift - matvec(precision, self.mean) / 2)
        return at_mean - inner(precision, self.cov) / 2


class Posterior(NamedTuple):
    chain: Chain
    #: The log of ∫ prior × potentials.
    log_normaliser: Float[Array, " N"]
    #: What steps t and later say of z_t: potential t times the backward message.
    evidence: Potentials


def _zero_step(*like: Array, core: int) -> Array:
    """Zeros with the last axes of the first array, and the broadcast sequence axis of all."""
    count = max(a.shape[1] for a in like)
    return jnp.zeros((count, *like[0].shape[-core:]), jnp.result_type(*like))


def condition(prior: Chain, potentials: Potentials) -> Posterior:
    """The exact posterior, itself a chain, by a backward information filter.

    With (Λ, λ) the evidence on z_t, and A, b, Q the prior's step into it, the posterior's step has
    covariance S = (Q⁻¹ + Λ)⁻¹, matrix F = S Q⁻¹ A and offset b + S r, where r = λ − Λ b. The
    message to z_{t-1} is (F' Λ A, F' r): no difference of large terms, even for a tiny Q.
    """
    noise_precision, noise_log_det = invert(prior.cov)
    pull = matmul(noise_precision, prior.matrix)

    def backward(message: Potentials, step: tuple) -> tuple[Potentials, tuple]:
        matrix, offset, noise_precision, pull, potential = step
        precision, shift = potential.precision + message.precision, potential.shift + message.shift
        cov, log_det = invert(noise_precision + precision)
        gain = matmul(cov, pull)
        residual = shift - matvec(precision, offset)
        message = Potentials(
            symmetric(matmul(gain.mT, matmul(precision, matrix))), matvec(gain.mT, residual)
        )
        return message, (gain, cov, log_det, residual, Potentials(precision, shift))

    last = Potentials(
        _zero_step(potentials.precision, prior.matrix, prior.cov, core=2),
        _zero_step(potentials.shift, potentials.precision, *prior, core=1),
    )
    steps = prior.matrix, prior.offset, noise_precision, pull, potentials
    _, (gain, cov, log_det, residual, evidence) = jax.lax.scan(backward, last, steps, reverse=True)
    correction = matvec(cov, residual)
    terms = dot(prior.offset, evidence.shift + residual) + dot(residual, correction)
    log_normaliser = jnp.sum(terms - log_det - noise_log_det, axis=0) / 2
    return Posterior(Chain(gain, prior.offset + correction, cov), log_normaliser, evidence)


def propagate(
    matrix: Float[Array, "T #n K K"], offset: Float[Array, "T #n K"]
) -> Float[Array, "T #n K"]:
    """z_t = matrix_t z_{t-1} + offset_t: the means, or a sample if the offsets hold the noise."""

    def forward(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        state = matvec(step[0], state) + step[1]
        return state, state

    return jax.lax.scan(forward, _zero_step(offset, matrix, core=1), (matrix, offset))[1]


def marginals(chain: Chain) -> Marginals:
    def forward(cov: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        cov = sandwich(step[0], cov) + step[1]
        return cov, cov

    start = _zero_step(chain.cov, chain.matrix, core=2)
    _, cov = jax.lax.scan(forward, start, (chain.matrix, chain.cov))
    return Marginals(propagate(chain.matrix, chain.offset), cov)


def posterior_kl(
    posterior: Posterior, smoothed: Marginals, potentials: Potentials
) -> Float[Array, " N"]:
    """KL(q ‖ prior) for the exact posterior q: the expected log potentials less log Z."""
    return smoothed.expected_log(potentials).sum(0) - posterior.log_normaliser


def stepwise_kl(
    q: Chain, log_det: Float[Array, "T #n"], q_marginals: Marginals, p: Chain
) -> Float[Array, "T N"]:
    """E_q KL(q(z_t | z_{t-1}) ‖ p(z_t | z_{t-1})), whose sum over t is KL(q ‖ p).

    `log_det` is that of `q.cov`, which the caller has from its factor.
    """

    def expected_squares(
        gain: Array, now: Marginals, before: Marginals, p: Chain, precision: Array
    ) -> Array:
        """E (z_t − A z_{t-1} − b)' Q⁻¹ (the same), where Cov(z_t, z_{t-1}) = gain Cov(z_{t-1})."""
        error = now.mean - matvec(p.matrix, before.mean) - p.offset
        weight = matmul((p.matrix - 2 * gain).mT, matmul(precision, p.matrix))
        spread = inner(precision, now.cov) + inner(weight, before.cov)
        return dot(error, matvec(precision, error)) + spread

    before = jax.tree.map(lambda a: jnp.concatenate([jnp.zeros_like(a[:1]), a[:-1]]), q_marginals)
    precision, p_log_det = invert(p.cov)
    squares = stepwise(expected_squares, q.matrix, q_marginals, before, p, precision)
    return (squares - q.offset.shape[-1] + p_log_det - log_det) / 2
