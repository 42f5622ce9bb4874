"""Products of tiny matrices along long batches of steps and trajectories.

Written out term by term, they fuse with their neighbours. As reductions, which is how `algebra`
has them, XLA hands batches this long to a library that is slow over so short an axis.
"""

import functools
import operator

from latentbench.models import algebra
from latentbench.models.algebra import Matrices, Vectors

_WRITTEN_OUT = 4


def matmul(a: Matrices, b: Matrices) -> Matrices:
    if a.shape[-1] > _WRITTEN_OUT:
        return algebra.matmul(a, b)
    terms = (a[..., :, k, None] * b[..., k, None, :] for k in range(a.shape[-1]))
    return functools.reduce(operator.add, terms)


def matvec(a: Matrices, x: Vectors) -> Vectors:
    if a.shape[-1] > _WRITTEN_OUT:
        return algebra.matvec(a, x)
    return matmul(a, x[..., None])[..., 0]
