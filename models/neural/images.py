"""The papers' image networks: 3 x 3 convolutions of 32, 64 and 32 channels, and their mirror image.

XLA's own convolutions have gradients that run far below matrix-product speed on a CPU. Here each
is a matrix product, with `weight[(row, column, fine channel), coarse channel]`. A convolution and
its transpose are adjoint, so each is the other's gradient.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from latentbench.contract import NotApplicable
from latentbench.models.neural.layers import Dense

Images = Float[Array, "frames height width channels"]
Weight = Float[Array, "9*fine coarse"]

# So few frames at a time keep their patches in the cache.
_FRAMES = 4


def _patches(x: Images, stride: int) -> Images:
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (2 - stride, 1), (2 - stride, 1), (0, 0)))
    taps = [x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(3, 3)]
    return jnp.concatenate(taps, axis=-1)


def _rows(x: Images) -> Float[Array, "pixels channels"]:
    return x.reshape(-1, x.shape[-1])


def _product(x: Images, matrix: Float[Array, "channels outputs"]) -> Images:
    return (_rows(x) @ matrix).reshape(*x.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve(stride: int, fine: Images, weight: Weight) -> Images:
    """With "same" padding, and a stride of 1 or 2."""
    return _product(_patches(fine, stride), weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def convolve_transposed(stride: int, coarse: Images, weight: Weight) -> Images:
    frames, height, width, _ = coarse.shape
    if stride == 1:
        spread = jnp.pad(_product(coarse, weight.T), ((0, 0), (1, 1), (1, 1), (0, 0)))
        taps = spread.reshape(frames, height + 2, width + 2, 3, 3, -1)[..., ::-1, ::-1, :]
        shifted = [taps[:, i : i + height, j : j + width, i, j] for i, j in np.ndindex(3, 3)]
        return functools.reduce(jnp.add, shifted)

    # Even pixels hear taps 0 and 2, of this coarse pixel and the one before; odd ones hear tap 1.
    phases = [(0, 1), (2, 0)], [(1, 1)]
    taps = weight.reshape(3, 3, -1, weight.shape[-1])
    coarse = jnp.pad(coarse, ((0, 0), (1, 0), (1, 0), (0, 0)))

    def phase(down: list[tuple[int, int]], across: list[tuple[int, int]]) -> Images:
        heard = [coarse[:, y : y + height, x : x + width] for _, y in down for _, x in across]
        matrix = [taps[i, j].T for i, _ in down for j, _ in across]
        return _product(jnp.concatenate(heard, axis=-1), jnp.concatenate(matrix))

    lines = [jnp.concatenate([phase(down, across) for across in phases], -1) for down in phases]
    return jnp.stack(lines, axis=2).reshape(frames, 2 * height, 2 * width, -1)


def _convolve_backward(stride: int, saved: tuple[Images, Weight], coarse: Images) -> tuple:
    fine, weight = saved
    return convolve_transposed(stride, coarse, weight), _rows(_patches(fine, stride)).T @ _rows(
        coarse
    )


def _transposed_backward(stride: int, saved: tuple[Images, Weight], fine: Images) -> tuple:
    (coarse, weight), patches = saved, _patches(fine, stride)
    return _product(patches, weight), _rows(patches).T @ _rows(coarse)


convolve.defvjp(lambda s, x, w: (convolve(s, x, w), (x, w)), _convolve_backward)
convolve_transposed.defvjp(
    lambda s, x, w: (convolve_transposed(s, x, w), (x, w)), _transposed_backward
)


def _in_chunks(
    network: Callable[[Array], Array], x: Float[Array, "... n"]
) -> Float[Array, "... m"]:
    """Apply a network to a few frames at a time, keeping only named layers for the gradient."""
    rows = x.reshape(-1, x.shape[-1])
    chunks = jnp.pad(rows, ((0, -len(rows) % _FRAMES), (0, 0))).reshape(-1, _FRAMES, x.shape[-1])
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    outputs = jax.lax.map(jax.checkpoint(network, prevent_cse=False, policy=policy), chunks)
    return outputs.reshape(-1, outputs.shape[-1])[: len(rows)].reshape(*x.shape[:-1], -1)


def _rectify(x: Images, bias: Float[Array, " channels"], keep: bool = True) -> Images:
    x = x + bias[None, None, None]
    return jax.nn.relu(checkpoint_name(x, "kept") if keep else x)


def _image_shape(frame_shape: tuple[int, ...]) -> tuple[int, int, int]:
    if len(frame_shape) not in (2, 3) or frame_shape[0] % 4 or frame_shape[1] % 4:
        raise NotApplicable(
            f"the conv network needs images whose sides are multiples of 4, not {frame_shape}"
        )
    return frame_shape[0], frame_shape[1], frame_shape[2] if len(frame_shape) == 3 else 1


def _kernels(channels: int, rng: np.random.Generator) -> tuple[Dense, ...]:
    return tuple(Dense(9 * a, b, rng, 2**0.5) for a, b in ((channels, 32), (32, 64), (64, 32)))


class ConvEncoder(eqx.Module):
    shape: tuple[int, int, int]
    layers: tuple[Dense, ...]
    read_out: Dense

    def __init__(
        self, frame_shape: tuple[int, ...], outputs: int, rng: np.random.Generator, gain: float
    ):
        self.shape = height, width, channels = _image_shape(frame_shape)
        self.layers = _kernels(channels, rng)
        self.read_out = Dense(height * width * 2, outputs, rng, gain)

    def __call__(self, frames: Float[Array, "... P"]) -> Float[Array, "... outputs"]:
        def network(x: Array) -> Array:
            x = x.reshape(len(x), *self.shape)
            for layer, stride in zip(self.layers, (1, 2, 2), strict=True):
                x = _rectify(convolve(stride, x, layer.weight), layer.bias, keep=stride > 1)
            return self.read_out(x.reshape(len(x), -1))

        return _in_chunks(network, frames)


class ConvDecoder(eqx.Module):
    shape: tuple[int, int, int]
    expand: Dense
    weights: tuple[Weight, ...]
    biases: tuple[Float[Array, " _"], ...]

    def __init__(
        self, inputs: int, frame_shape: tuple[int, ...], rng: np.random.Generator, gain: float
    ):
        self.shape = height, width, channels = _image_shape(frame_shape)
        self.expand = Dense(inputs, height * width * 2, rng, 2**0.5)
        last, middle, first = (layer.weight for layer in _kernels(channels, rng))
        self.weights = first, middle, last * (gain / 8)
        self.biases = tuple(jax.device_put(np.zeros(n, np.float32)) for n in (64, 32, channels))

    def __call__(self, latents: Float[Array, "... K"]) -> Float[Array, "... P"]:
        def network(x: Array) -> Array:
            x = jax.nn.relu(self.expand(x)).reshape(len(x), self.shape[0] // 4, -1, 32)
            for weight, bias in zip(self.weights[:2], self.biases, strict=False):
                x = _rectify(convolve_transposed(2, x, weight), bias)
            x = convolve_transposed(1, x, self.weights[2]) + self.biases[2][None, None, None]
            return x.reshape(len(x), -1)

        return _in_chunks(network, latents)
