"""Algebra on many small matrices at once.

On a CPU a library call for each 3 x 3 matrix costs far more than its arithmetic, so small sizes
are written as elementwise code that XLA fuses and vectorises. Leading axes broadcast, and both
operands must have as many. Derivatives are in closed form: autodiff never sees a loop over pivots.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Matrices = Float[Array, "... rows columns"]
Vectors = Float[Array, "... rows"]
Scalars = Float[Array, "..."]

# Sizes up to which each elementwise form beats the alternative, as measured on one core.
_FUSED_PRODUCT = 6
_UNROLLED_SWEEP = 4
_SWEEP = 20


def symmetric(a: Matrices) -> Matrices:
    return (a + a.mT) / 2


def identity_like(a: Matrices) -> Matrices:
    """An identity matrix that broadcasts against `a`."""
    return jnp.expand_dims(jnp.eye(a.shape[-1], dtype=a.dtype), range(a.ndim - 2))


def matmul(a: Matrices, b: Matrices) -> Matrices:
    if a.shape[-1] > _FUSED_PRODUCT:
        return a @ b
    return jnp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)


def matvec(a: Matrices, x: Vectors) -> Vectors:
    return jnp.sum(a * x[..., None, :], axis=-1)


def outer(x: Vectors, y: Vectors) -> Matrices:
    return x[..., :, None] * y[..., None, :]


def dot(x: Vectors, y: Vectors) -> Scalars:
    return jnp.sum(x * y, axis=-1)


def inner(a: Matrices, b: Matrices) -> Scalars:
    """tr(a' b)."""
    return jnp.sum(a * b, axis=(-2, -1))


def sandwich(a: Matrices, middle: Matrices) -> Matrices:
    """a middle a'."""
    return matmul(matmul(a, middle), a.mT)


def stepwise[Result](function: Callable[..., Result], *series: PyTree) -> Result:
    """`function(*series)`, for a function that treats each index of the first axis alone.

    XLA compiles a loop of tiny products into one kernel, but hands the same products, taken all at
    once, to a library that is several times slower on such short rows.
    """
    return jax.lax.map(lambda now: function(*now), series)


def sweep(
    a: Float[Array, "n n batch"], count: int
) -> tuple[Float[Array, "n n batch"], Float[Array, "count n batch"], Float[Array, "count 1 batch"]]:
    """Goodnight's (1979) sweep of the first `count` pivots, with the batch last to vectorise it.

    It turns the symmetric [[J, h], [h', c]] into [[−J⁻¹, J⁻¹h], [h'J⁻¹, c − h'J⁻¹h]]. Also returned
    are each pivot, and its row when it was reached: regression weights before the diagonal, −1 on
    it, and a Schur complement after it.
    """
    index = jnp.arange(len(a))[:, None]

    def eliminate(a: Array, k: Any) -> tuple[Array, tuple[Array, Array]]:
        pivot = a[k, k][None]
        row = jnp.where(index == k, -1, a[k])
        kept = jnp.where((index == k)[None] | (index == k)[:, None], 0, a)
        return kept - row[:, None] * (row / pivot)[None], (row, pivot)

    order = jnp.arange(count, dtype="uint32")
    reached: tuple[Array, Array]
    swept, reached = jax.lax.scan(eliminate, a, order, unroll=count <= _UNROLLED_SWEEP)
    return swept, *reached


class _Factors(NamedTuple):
    inverse: Matrices
    log_det: Scalars
    chol: Matrices
    chol_inverse: Matrices


def _factorise(a: Matrices) -> _Factors:
    """All that one elimination yields; XLA drops what the caller does not use."""
    size = a.shape[-1]
    if size > _SWEEP:
        chol = jnp.linalg.cholesky(a)
        eye = jnp.broadcast_to(identity_like(a), a.shape)
        root = jax.scipy.linalg.solve_triangular(chol, eye, lower=True)
        log_det = 2 * jnp.log(jnp.linalg.diagonal(chol)).sum(-1)
        return _Factors(root.mT @ root, log_det, chol, root)

    def batch_first(x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(a.shape[:-2] + x.shape[:-1])

    swept, rows, pivots = sweep(jnp.moveaxis(a.reshape(-1, size, size), 0, -1), size)
    scaled = batch_first(rows * jax.lax.rsqrt(pivots))
    chol = jnp.triu(scaled, 1).mT + identity_like(a) * batch_first(jnp.sqrt(pivots))
    log_det = batch_first(jnp.log(pivots).sum((0, 1)))
    return _Factors(-batch_first(swept), log_det, chol, -jnp.tril(scaled))


@jax.custom_jvp
def invert(a: Matrices) -> tuple[Matrices, Scalars]:
    """The inverse and the log determinant of positive definite matrices."""
    factors = _factorise(a)
    return factors.inverse, factors.log_det


@invert.defjvp
def _invert_jvp(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[tuple, tuple]:
    inverse, log_det = invert(*primals)
    (change,) = tangents
    return (inverse, log_det), (-matmul(matmul(inverse, change), inverse), inner(inverse, change))


@jax.custom_jvp
def cholesky(a: Matrices) -> Matrices:
    """The lower Cholesky factor of positive definite matrices."""
    return _factorise(a).chol


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple[Matrices, Matrices]:
    # Murray (2016): dL = L Φ(L⁻¹ dA L⁻ᵀ), where Φ takes the lower triangle and halves the diagonal.
    factors = _factorise(*primals)
    whitened = sandwich(factors.chol_inverse, *tangents)
    return factors.chol, matmul(
        factors.chol, jnp.tril(whitened) * (1 - identity_like(whitened) / 2)
    )


@jax.custom_jvp
def log_partition(precision: Matrices, shift: Vectors) -> Scalars:
    """Φ = (h' J⁻¹ h − log det J) / 2: the log of ∫ exp(h'z − z'Jz/2) dz, less K log(2π) / 2."""
    cov, log_det = invert(precision)
    return (dot(shift, matvec(cov, shift)) - log_det) / 2


@log_partition.defjvp
def _log_partition_jvp(
    primals: tuple[Matrices, Vectors], tangents: tuple[Matrices, Vectors]
) -> tuple[Scalars, Scalars]:
    (precision, shift), (d_precision, d_shift) = primals, tangents
    cov, log_det = invert(precision)
    mean = matvec(cov, shift)
    change = dot(mean, d_shift - matvec(d_precision, mean) / 2) - inner(cov, d_precision) / 2
    return (dot(shift, mean) - log_det) / 2, change
