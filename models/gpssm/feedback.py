"""The best A_t, b_t and S_t for the current model, and the curvature of the bound in q(u).

The slides set S = (Q⁻¹ + C'R⁻¹C)⁻¹, A = S Q⁻¹ and b = S C'R⁻¹(y − d), which heeds the next
observation alone. Here a backward message (Λ, λ) stands for all the later ones too, so that
S = (Q⁻¹ + Λ)⁻¹, A = S Q⁻¹ and b = S λ. The messages pass through f as linearised at the states
that the last step drew: a Gauss-Newton step on q(X), exact where f is linear. Whatever comes out
is a member of the family, so the bound stays a bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentbench.models.algebra import identity_like, invert, symmetric
from latentbench.models.chain import Potentials
from latentbench.models.gpssm.expansion import Tables, correlations, expand_along
from latentbench.models.gpssm.families import Batch, Family, Model, Posterior, evidence
from latentbench.models.gpssm.products import matmul, matvec

#: The most of Q that S_t gives up to make room for the variance of f.
_ROOM = 0.9


class Visited(NamedTuple):
    """R trajectories of each sequence, and the mean variance of f along them."""

    states: Float[Array, "T+1 R N D"]
    variance: Float[Array, "T N D"]


class ClosedLoop(NamedTuple):
    """How a small change e of f moves the states, d' = gain (jacobian d + e), and its cost."""

    jacobian: Float[Array, "T N D D"]
    gain: Float[Array, "T N D D"]
    #: (Q + Λ⁻¹)⁻¹, the precision with which later observations pin down f_t.
    stiffness: Float[Array, "T N D D"]


def posterior(
    family: Family, model: Model, batch: Batch, visited: Visited
) -> tuple[Posterior, ClosedLoop]:
    x = visited.states[:-1]
    inputs = jnp.tile(batch.inputs[:, None], (1, x.shape[1], 1, 1))
    f, _, slopes, _ = expand_along(model.gp.marginal(), x, inputs)
    centre, slope = x.mean(axis=1), slopes.mean(axis=1)
    intercept = f.mean(axis=1) - matvec(slope, centre)
    misfit = f - matvec(slope[:, None], x) - intercept[:, None]
    seen, _ = evidence(model.noises, batch.observations)
    q_precision = jnp.exp(-model.noises.log_process)[None, None]

    def backward(later: Potentials, step: tuple) -> tuple[Potentials, tuple]:
        own, centre, f, slopes, misfit = step
        s = invert(later.precision + identity_like(later.precision) * q_precision)[0]
        gain = s * q_precision
        stiffness = symmetric(matmul(gain.mT, later.precision))
        pull = matvec(gain.mT, later.shift)[None] - matvec(stiffness[None], f)
        force, precision = matvec(slopes.mT, pull), _congruence(slopes, stiffness)
        if not family.nonlinear:
            # A linear q cannot follow the bends of f, and pays for them at the full price Q⁻¹.
            bends, price = slopes - slopes.mean(axis=0, keepdims=True), gain.mT * q_precision
            force -= matvec(bends.mT, matvec(price[None], misfit))
            precision += _congruence(bends, price)
        shift = force.mean(axis=0) + matvec(precision, centre)
        message = Potentials(own.precision + precision, own.shift + shift)
        return message, (s, matvec(s, later.shift), stiffness)

    last, earlier = (jax.tree.map(lambda a, i=i: a[i], seen) for i in (-1, slice(-1)))
    first, (s, b, stiffness) = jax.lax.scan(
        backward, last, (earlier, centre, f, slopes, misfit), reverse=True
    )
    # Padding has no observations to hold an unstable f in check, so its states stay near zero.
    gain = a = jnp.where(batch.moves[..., None, None], s * q_precision[None], 0)
    if not family.nonlinear:
        a, b = matmul(gain, slope), b + matvec(gain, intercept)
    if family.widens:
        room = jnp.minimum(visited.variance, _ROOM / q_precision)
        s -= matmul(gain * room[..., None, :], gain.mT)
    p_precision = jnp.linalg.inv(model.initial.cov)[None]
    first_cov = jnp.linalg.inv(first.precision + p_precision)
    first_mean = matvec(first_cov, first.shift + matvec(p_precision, model.initial.mean[None]))
    b, s = jnp.concatenate([first_mean[None], b]), jnp.concatenate([first_cov[None], s])
    return Posterior(a, b, jnp.linalg.cholesky(s)), ClosedLoop(slope, gain, stiffness)


def _congruence(outer: Float[Array, "R N D D"], middle: Float[Array, "N D D"]) -> Array:
    """The mean over R of outer' middle outer."""
    return matmul(outer.mT, matmul(middle[None], outer)).mean(axis=0)


class Curvature(NamedTuple):
    """Gauss-Newton Hessians of minus the bound's data terms, in the F weights of each f_j.

    The weights are w_j, then those of the mean function.
    """

    #: Where the states respond to the weights, as they do when q(X | u) depends on u.
    closed: Float[Array, "D F D F"]
    #: Where the states are held.
    held: Float[Array, "D F F"]


def curvature(
    model: Model, batch: Batch, states: Float[Array, "T+1 N D"], loop: ClosedLoop
) -> Curvature:
    gp, (steps, count), size = model.gp, batch.moves.shape, states.shape[-1]
    z = jnp.concatenate([states[:-1], batch.inputs], axis=-1).reshape(steps * count, -1)
    tables = Tables.of(gp.marginal())
    k = tables.variance[:, None, None] * correlations(gp.prior.kernel, tables, z)[0].mT
    affine = jnp.concatenate([z, jnp.ones_like(z[:, :1])], axis=1).T
    features = jnp.concatenate([gp.whitener @ k, jnp.tile(affine, (size, 1, 1))], axis=1)
    features *= batch.moves.reshape(1, 1, -1)
    width = features.shape[1]

    def forward(response: Float[Array, "N D DF"], step: tuple) -> tuple[Array, Array]:
        features, (jacobian, gain, stiffness) = step
        direct = (jnp.eye(size)[None, :, :, None] * features[:, None]).reshape(response.shape)
        carried = jacobian @ response
        return gain @ (carried + direct), stiffness @ (carried + direct / 2)

    by_step = features.transpose(2, 0, 1).reshape(steps, count, size, width)
    forces = jax.lax.scan(forward, jnp.zeros((count, size, size * width)), (by_step, loop))[1]
    half = jnp.einsum("jfn,njg->jfg", features, forces.reshape(steps * count, size, -1))
    half = half.reshape(size, width, size, width)
    held = features @ features.mT * jnp.exp(-model.noises.log_process)[:, None, None]
    return Curvature(half + half.transpose(2, 3, 0, 1), held)
