"""Float32 layers that act on the last axis of a whole batch. NumPy draws their first weights."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentbench.models.neural.fourier import convolve

# A soft limit on the log of each scale of a Cholesky factor, within which the smoother is accurate.
_LIMIT = 8


class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, gain: float = 1.0):
        weight = rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs))
        self.weight = jax.device_put(weight.astype(np.float32))
        self.bias = jax.device_put(np.zeros(outputs, np.float32))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        rows = x.reshape(-1, x.shape[-1]) @ self.weight + self.bias[None]
        return rows.reshape(*x.shape[:-1], -1)


class MLP(eqx.Module):
    """Dense layers of the given sizes with ReLUs between them. `gain` scales the last one."""

    layers: tuple[Dense, ...]

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator, gain: float = 1.0):
        *hidden, last = itertools.pairwise(sizes)
        self.layers = (*(Dense(*pair, rng, 2**0.5) for pair in hidden), Dense(*last, rng, gain))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer(x))
        return self.read_out(x)

    @property
    def read_out(self) -> Dense:
        return self.layers[-1]


class Triangle(eqx.Module):
    """Reads K (K + 1) / 2 free numbers, or K for a diagonal matrix, as a Cholesky factor."""

    size: int
    diagonal: bool = False

    @property
    def count(self) -> int:
        return self.size if self.diagonal else self.size * (self.size + 1) // 2

    def free(self, cov: Float[np.ndarray, "K K"]) -> Float[np.ndarray, " count"]:
        """The numbers whose full factor L has L L' = `cov`."""
        chol = np.linalg.cholesky(cov)
        below = (chol / chol.diagonal())[np.tril_indices(self.size, -1)]
        return np.r_[_LIMIT * np.arctanh(np.log(chol.diagonal()) / _LIMIT), below]

    def __call__(
        self, free: Float[Array, "... count"]
    ) -> tuple[Float[Array, "... K K"], Float[Array, "..."]]:
        """The float64 factor L, and log det L L'. Zeros give the identity."""
        log_scale = _LIMIT * jnp.tanh(free[..., : self.size] / _LIMIT)
        rows, columns = np.tril_indices(0 if self.diagonal else self.size, -1)
        rows, columns = (np.r_[: self.size, index] for index in (rows, columns))
        # Products with 0/1 matrices move the entries: a scatter's gradient is far slower.
        scales = jnp.exp(log_scale) @ np.eye(self.size, dtype=free.dtype)[:, columns]
        entries = scales * jnp.where(
            jnp.expand_dims(rows == columns, range(free.ndim - 1)), 1, free
        )
        places = np.eye(self.size**2, dtype=free.dtype)[rows * self.size + columns]
        factor = (entries @ places).reshape(*log_scale.shape, self.size)
        return factor.astype(float), 2 * log_scale.astype(float).sum(-1)


class BidirectionalGRU(eqx.Module):
    """A forward and a backward GRU, run side by side in one loop."""

    project: Dense
    recurrent: Float[Array, "2 width 3*width"]

    def __init__(self, inputs: int, width: int, rng: np.random.Generator):
        self.project = Dense(inputs, 6 * width, rng)
        self.recurrent = Dense(width, 6 * width, rng).weight.reshape(2, width, 3 * width)

    @property
    def width(self) -> int:
        return self.recurrent.shape[1]

    def __call__(
        self, x: Float[Array, "T N inputs"], within: Bool[Array, "T #N"]
    ) -> Float[Array, "T N 2*width"]:
        def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, live = now
            reset, keep, fresh = jnp.split(drive, 3, axis=-1)
            reset_echo, keep_echo, fresh_echo = jnp.split(state @ self.recurrent, 3, axis=-1)
            fresh = jnp.tanh(fresh + jax.nn.sigmoid(reset + reset_echo) * fresh_echo)
            state = live * (fresh + jax.nn.sigmoid(keep + keep_echo) * (state - fresh))
            return state, state

        def both_ways(forward: Array, backward: Array) -> Array:
            return jnp.stack([forward, backward[::-1]], axis=1)

        drive = both_ways(*jnp.split(self.project(x), 2, axis=-1))
        start = jnp.zeros((2, x.shape[1], self.recurrent.shape[1]), x.dtype)
        _, states = jax.lax.scan(step, start, (drive, both_ways(within, within)[..., None]))
        return jnp.concatenate([states[:, 0], states[::-1, 1]], axis=-1)


class TemporalConvolutions(eqx.Module):
    """Three centred convolutions over time, of 32 channels, and a linear read-out."""

    layers: tuple[Dense, ...]
    read_out: Dense

    def __init__(self, inputs: int, outputs: int, kernel: int, rng: np.random.Generator):
        self.layers = tuple(Dense(kernel * size, 32, rng, 2**0.5) for size in (inputs, 32, 32))
        self.read_out = Dense(32, outputs, rng)

    @property
    def width(self) -> int:
        return len(self.read_out.bias)

    def __call__(
        self, x: Float[Array, "T N inputs"], within: Bool[Array, "T #N"]
    ) -> Float[Array, "T N outputs"]:
        for layer in self.layers:
            weight = layer.weight.reshape(-1, x.shape[-1], len(layer.bias))
            x = jax.nn.relu(convolve(x * within[..., None], weight) + layer.bias[None, None])
        return self.read_out(x)
