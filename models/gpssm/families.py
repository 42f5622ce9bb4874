"""The four variational families of Ialongo et al. (2019), and the bound that they share.

The model is x' ~ N(f(x, c), Q) and y ~ N(C x + d, R), with Q and R diagonal. Every family has
q(x' | f, x) = N(A_t f_t + b_t, S*_t), where, with C_f the variance of f at x_t:

                              q(X | f)   f_t                       S*_t
    factorised, linear        q(X)       x_t                       S_t
    factorised, non-linear    q(X)       K(x_t, Z) K(Z, Z)⁻¹ μ_u   S_t + A_t C_f(x_t) A_t'
    cubic (non-factorised)    q(X | f)   f(x_t)                    S_t
    VCDT                      q(X | u)   K(x_t, Z) K(Z, Z)⁻¹ u     S_t + A_t C_f|u(x_t) A_t'

Axes: T transitions, N sequences, and B = S N trajectories, the sequence varying fastest.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from latentbench.models.algebra import identity_like, inner, invert, outer
from latentbench.models.chain import Potentials
from latentbench.models.emission import Observed, emission_potentials
from latentbench.models.gpssm import paths, sequential
from latentbench.models.gpssm.paths import Drive, Path
from latentbench.models.gpssm.process import SparseGP, inverse_cholesky
from latentbench.models.gpssm.products import matmul, matvec

#: Each family gives its trajectories, and each step's expected (x' − f)², less what S_t adds.
type Drawn = tuple[Path, Float[Array, "T B D"]]


def factorised_linear(gp: SparseGP, drive: Drive, b: Array, u_noise: Array) -> Drawn:
    path = paths.beside(gp.marginal(), drive)
    return path, (matvec(drive.gain, path.states[:-1]) + b - path.mean) ** 2 + path.variance


def factorised_nonlinear(gp: SparseGP, drive: Drive, b: Array, u_noise: Array) -> Drawn:
    path = paths.through(gp.marginal(), drive)
    return path, _gap(path, drive.gain, b) ** 2 + path.variance + matvec(
        drive.gain**2, path.variance
    )


def cubic(gp: SparseGP, drive: Drive, b: Array, u_noise: Array) -> Drawn:
    path = sequential.conditioned(gp.marginal(), drive)
    excess = drive.gain - identity_like(drive.gain)
    return path, _gap(path, drive.gain, b) ** 2 + matvec(excess**2, path.variance)


def vcdt(gp: SparseGP, drive: Drive, b: Array, u_noise: Array) -> Drawn:
    path = paths.through(gp.given_draws(u_noise), drive)
    return path, _gap(path, drive.gain, b) ** 2 + path.variance + matvec(
        drive.gain**2, path.variance
    )


def _gap(path: Path, a: Array, b: Array) -> Array:
    return matvec(a, path.mean) + b - path.mean


class Family(NamedTuple):
    draw: Callable[[SparseGP, Drive, Array, Array], Drawn]
    #: Whether f_t passes through the GP.
    nonlinear: bool
    #: Whether S*_t takes in the variance of f.
    widens: bool
    #: Whether the states depend on the function that is drawn.
    coupled: bool


FAMILIES = {
    "factorised-linear": Family(factorised_linear, nonlinear=False, widens=False, coupled=False),
    "factorised-nonlinear": Family(
        factorised_nonlinear, nonlinear=True, widens=True, coupled=False
    ),
    "cubic": Family(cubic, nonlinear=True, widens=False, coupled=True),
    "vcdt": Family(vcdt, nonlinear=True, widens=True, coupled=True),
}


class Noises(NamedTuple):
    """The Gaussian parts of the model: Q, the emission and R."""

    log_process: Float[Array, " D"]
    matrix: Float[Array, "P D"]
    offset: Float[Array, " P"]
    log_observation: Float[Array, " P"]


class Gaussian(NamedTuple):
    mean: Float[Array, " D"]
    cov: Float[Array, "D D"]


class Model(NamedTuple):
    gp: SparseGP
    noises: Noises
    initial: Gaussian


class Posterior(NamedTuple):
    """A_t, b_t and the Cholesky factor of S_t. The first b and S are the moments of q(x_1)."""

    a: Float[Array, "T N D D"]
    b: Float[Array, "T+1 N D"]
    chol_s: Float[Array, "T+1 N D D"]


class Batch(NamedTuple):
    """NaN marks what is missing; `moves` is false for the transitions into padding."""

    observations: Float[Array, "T+1 N P"]
    inputs: Float[Array, "T N U"]
    moves: Bool[Array, "T N"]


class Draws(NamedTuple):
    """Standard normal noise."""

    x: Float[Array, "T+1 B D"]
    f: Float[Array, "T B D"]
    u: Float[Array, "D M B"]


class Terms(NamedTuple):
    """Sums over steps and sequences, in nats."""

    expected_log_lik: Float[Array, ""]
    transition_kl: Float[Array, ""]
    kl_x1: Float[Array, ""]
    kl_u: Float[Array, ""]

    def elbo(self, weight: float = 1.0) -> Float[Array, ""]:
        """The bound, where the batch stands for `weight` times as much data."""
        return weight * (self.expected_log_lik - self.transition_kl - self.kl_x1) - self.kl_u


def evidence(
    noises: Noises, observations: Float[Array, "T N P"]
) -> tuple[Potentials, Float[Array, " N"]]:
    """The likelihood as a function of the state, so that no trajectory pays for P outputs."""
    noise = jnp.exp(noises.log_observation)
    return emission_potentials(noises.matrix, noises.offset, noise, Observed.of(observations))


def for_each(samples: int, a: Float[Array, "T N ..."]) -> Float[Array, "T B ..."]:
    """Each sequence's values, repeated for each of its trajectories."""
    return jnp.tile(a, (1, samples) + (1,) * (a.ndim - 2))


def bound(
    family: Family, model: Model, q: Posterior, batch: Batch, draws: Draws
) -> tuple[Terms, Path]:
    """An unbiased estimate of each term of the bound, and the trajectories behind it."""
    samples = draws.x.shape[1] // batch.moves.shape[1]
    each = functools.partial(for_each, samples)
    pushes = each(q.b) + matvec(each(q.chol_s), draws.x)
    drive = Drive(pushes[0], each(batch.inputs), each(q.a), pushes[1:], draws.f)
    path, squares = family.draw(model.gp, drive, each(q.b[1:]), draws.u)

    (precision, shift), constant = evidence(model.noises, batch.observations)
    exponents = path.states * (each(shift) - matvec(each(precision), path.states) / 2)
    expected_log_lik = constant.sum() + exponents.sum() / samples

    s = matmul(q.chol_s, q.chol_s.mT)
    s_log_det = 2 * jnp.log(jnp.abs(jnp.linalg.diagonal(q.chol_s))).sum(axis=-1)
    squares, log_det = squares + each(jnp.linalg.diagonal(s[1:])), each(s_log_det[1:])
    if family.widens:
        widened = matmul(drive.gain * path.variance[..., None, :], drive.gain.mT)
        log_det = invert(each(s[1:]) + widened)[1]
    log_q = model.noises.log_process[None, None]
    steps_kl = (jnp.sum(squares * jnp.exp(-log_q) + log_q - 1, axis=-1) - log_det) / 2
    transition_kl = jnp.where(each(batch.moves), steps_kl, 0).sum() / samples

    p_root = inverse_cholesky(model.initial.cov)
    p_precision, p_log_det = (p_root.T @ p_root)[None], -2 * jnp.log(jnp.diag(p_root)).sum()
    gap = q.b[0] - model.initial.mean[None]
    traces = inner(p_precision, s[0] + outer(gap, gap)) - gap.shape[-1]
    kl_x1 = jnp.sum(traces + p_log_det - s_log_det[0]) / 2
    return Terms(expected_log_lik, transition_kl, kl_x1, model.gp.kl()), path


def antithetic_draws(model: Model, batch: Batch, samples: int, key: PRNGKeyArray) -> Draws:
    """The second half of the trajectories mirrors the first, which cancels all linear noise."""
    (steps, count), (size, inducing) = batch.moves.shape, model.gp.mean.shape
    half = jax.random.normal(key, (2 * steps + 1 + inducing, (samples + 1) // 2 * count, size))
    noise = jnp.concatenate([half, -half], axis=1)[:, : samples * count]
    x, f, u = jnp.split(noise, [steps + 1, 2 * steps + 1])
    return Draws(x, f, u.transpose(2, 0, 1))
