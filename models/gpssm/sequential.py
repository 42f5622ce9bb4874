"""Trajectories along which each f_t is drawn given the earlier draws of f, at a cost cubic in T.

Along one trajectory, a component of f has a mean m and a covariance Σ = G G', and f = m + G ε. Row
t of the Cholesky factor G needs only the states up to t, so a loop gains one row at each step.

Autodiff would keep a copy of every growing array for each step. But those copies are all corners
of the final arrays, so the gradient here is a second loop, backwards over the final rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentbench.models.gpssm.expansion import Tables, correlations, profile
from latentbench.models.gpssm.paths import Drive, Path, advance
from latentbench.models.gpssm.process import JITTER, Affine, Moments


class _Process(NamedTuple):
    tables: Tables
    #: One over the squared lengthscales.
    precision: Float[Array, "D E"]


class _Points(NamedTuple):
    """The points of each trajectory, and their correlations with the inducing points."""

    z: Float[Array, "E T B"]
    k: Float[Array, "T D B M"]


def conditioned(f: Moments, drive: Drive) -> Path:
    process = _Process(Tables.of(f), jnp.exp(-2 * f.prior.log_lengthscale))
    return _path(f.prior.kernel, process, drive)


def _at(
    kernel: str, process: _Process, z: Float[Array, "B E"], others: Float[Array, "E T B"]
) -> tuple[Float[Array, "D B"], Float[Array, "T D B"], Float[Array, "D B M"], Array]:
    """m(z), the prior's covariance with the other points, k, and k times the shrinkage."""
    tables, k = process.tables, correlations(kernel, process.tables, z)[0]
    mean = Affine(tables.affine)(z).T + jnp.sum(k * tables.weights, axis=-1)
    squared = jnp.tensordot(process.precision, (others - z.T[:, None]) ** 2, 1)
    prior = tables.variance[:, None, None] * profile(kernel, squared)[0]
    return mean, prior.swapaxes(0, 1), k, k @ tables.shrinkage


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _path(kernel: str, process: _Process, drive: Drive) -> Path:
    return _forward(kernel, process, drive)[0]


def _forward(kernel: str, process: _Process, drive: Drive) -> tuple[Path, tuple]:
    """The loop carries the inverse of G, because a product is cheaper than a triangular solve."""
    (steps, batch, size), noise = drive.push.shape, drive.f_noise.mT

    def step(carry: tuple, terms: tuple) -> tuple[tuple, tuple]:
        (x, points, inverse), (t, inputs, *others) = carry, terms
        z = jnp.concatenate([x, inputs], axis=1)
        visited = points.z.at[:, t].set(z.T)
        mean, prior, k, shrunk = _at(kernel, process, z, visited)
        points = _Points(visited, points.k.at[t].set(k))
        cross = prior - jnp.sum(points.k * shrunk[None], axis=-1)
        # The inverse is zero at this step and at those to come, which masks them.
        row = jnp.sum(inverse * cross[None], axis=1)
        mean, variance = mean + jnp.sum(row * noise, axis=0), cross[t] - jnp.sum(row**2, axis=0)
        new = (jnp.arange(steps) == t)[:, None, None] - jnp.sum(row[:, None] * inverse, axis=0)
        inverse = inverse.at[t].set(new / jnp.sqrt(jnp.abs(variance) + JITTER)[None])
        x = advance(mean.T, jnp.abs(variance).T, *others)
        return (x, points, inverse), (x, mean.T, variance.T, row)

    width, count = process.precision.shape[1], process.tables.shrinkage.shape[1]
    nowhere = _Points(jnp.zeros((width, steps, batch)), jnp.zeros((steps, size, batch, count)))
    start = drive.first, nowhere, jnp.zeros((steps, steps, size, batch))
    (_, points, inverse), (later, mean, variance, rows) = jax.lax.scan(
        step, start, (jnp.arange(steps), *drive[1:])
    )
    path = Path(jnp.concatenate([drive.first[None], later]), mean, jnp.abs(variance))
    return path, (process, drive, path, jnp.sign(variance), points, rows, inverse)


def _backward(kernel: str, kept: tuple, of_path: Path) -> tuple[_Process, Drive]:
    """`of_a` is the gradient of the loss in a."""
    process, drive, path, signs, points, rows, inverse = kept
    (steps, _, size), noise = drive.push.shape, drive.f_noise.mT

    def step(carry: tuple, terms: tuple) -> tuple[tuple, tuple]:
        (of_x, of_cross, of_process), (t, own, *arguments) = carry, terms
        of_mean, of_variance, *of_drive = jax.vjp(advance, *arguments)[1](of_x)
        of_mean, of_variance = (of_mean + own.mean).T, (of_variance + own.variance).T

        # Row t of G took part in each later row, which solves G row = cross.
        of_later, time = of_cross[:, t], jnp.arange(steps)[:, None, None]
        of_row = -jnp.sum(of_later[:, None] * rows, axis=0)
        of_root = jnp.sum(of_row * (time == t), axis=0)
        of_variance = signs[t].T * (of_variance + of_root * inverse[t, t] / 2)
        of_row = (time < t) * (of_row + of_mean[None] * noise - 2 * of_variance[None] * rows[t])
        of_earlier = jnp.sum(of_row[:, None] * inverse, axis=0)

        # The point at t is in both a row and a column of Σ.
        weights = of_earlier + of_later + 2 * (time == t) * of_variance[None]
        of_shrunk = -jnp.sum(weights[..., None] * points.k, axis=0)
        at = functools.partial(_at, kernel, others=points.z)
        pull_back = jax.vjp(at, process, points.z[:, t].T)[1]
        of_now, of_z = pull_back((of_mean, weights, jnp.zeros_like(of_shrunk), of_shrunk))
        of_process = jax.tree.map(jnp.add, of_process, of_now)
        carry = own.states + of_z[:, :size], of_cross.at[t].set(of_earlier), of_process
        return carry, (of_mean, of_z[:, size:], *of_drive)

    own = of_path._replace(states=of_path.states[:-1])
    start: tuple = (of_path.states[-1], *jax.tree.map(jnp.zeros_like, (inverse, process)))
    terms = jnp.arange(steps), own, path.mean, path.variance, *drive[2:]
    end, (of_mean, *of_drive, of_noise) = jax.lax.scan(step, start, terms, reverse=True)
    of_first, _, (of_tables, of_precision) = end
    # What belongs to a pair of points, and to neither alone, was counted at both.
    of_tables = of_tables._replace(
        variance=of_tables.variance / 2, shrinkage=of_tables.shrinkage / 2
    )
    of_noise += jnp.sum(of_mean[:, None] * rows, axis=0).mT
    return _Process(of_tables, of_precision / 2), Drive._make((of_first, *of_drive, of_noise))


_path.defvjp(_forward, _backward)
