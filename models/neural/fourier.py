"""Convolution over time by overlap-save: short Fourier transforms, all as real matrix products.

XLA's own convolution is thirty times slower on a CPU, and one product with all the shifted copies
of the input takes nearly twice the arithmetic.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def centre(kernel: int) -> int:
    """The tap that reads the present step."""
    return (kernel - 1) // 2


def convolve(x: Float[Array, "T N C"], weight: Float[Array, "kernel C O"]) -> Float[Array, "T N O"]:
    """y_t = Σ_k x_{t + k − centre} weight_k, with zeros beyond both ends."""
    (steps, count, channels), kernel = x.shape, len(weight)
    hop = 2 * kernel + 3
    size, blocks, lead = hop + kernel - 1, -(-steps // hop), centre(kernel)
    x = jnp.pad(x, ((lead, (blocks + 1) * hop - steps - lead), (0, 0), (0, 0)))
    x = x.reshape(blocks + 1, hop, count, channels).swapaxes(0, 1)
    x = jnp.concatenate([x[:, :-1], x[: kernel - 1, 1:]])

    waves = np.fft.rfft(np.eye(size), axis=0)
    forward = np.stack([waves.real, waves.imag], 1).astype(x.dtype)
    units = np.eye(len(waves))
    inverse = np.stack([np.fft.irfft(unit, size, axis=0)[:hop] for unit in (units, 1j * units)], -1)

    def spectrum(signal: Array, rows: int) -> Float[Array, "frequency 2 rows columns"]:
        flat = forward.reshape(-1, size)[:, : len(signal)] @ signal.reshape(len(signal), -1)
        return flat.reshape(len(waves), 2, rows, -1)

    # The input's spectrum times the conjugate of the weights', in real and imaginary parts.
    of_x = spectrum(x, blocks * count).reshape(len(waves), -1, channels)
    by_real, by_imaginary = (
        (of_x @ part).reshape(len(waves), 2, -1)
        for part in spectrum(weight, channels).swapaxes(0, 1)
    )
    product = by_real + by_imaginary[:, ::-1] * np.array([[[1], [-1]]], x.dtype)
    y = inverse.reshape(hop, -1).astype(x.dtype) @ product.reshape(2 * len(waves), -1)
    return y.reshape(hop, blocks, count, -1).swapaxes(0, 1).reshape(blocks * hop, count, -1)[:steps]
