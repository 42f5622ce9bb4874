"""The pendulum, its frames and their backgrounds."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latentbench.data.systems import runge_kutta

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

SIDE = 24


def swing(count: int, steps: int, rng: np.random.Generator) -> Float[np.ndarray, "N T 2"]:
    """The angle in (-pi, pi], 0 hanging down, and the angular velocity, every 0.02 s."""

    def slope(state: np.ndarray) -> np.ndarray:
        angle, velocity = state
        return np.stack([velocity, -29.43 * np.sin(angle) - 0.1 * velocity])

    state = np.stack([rng.uniform(-np.pi, np.pi, count), np.zeros(count)])
    path = np.empty((count, steps, 2))
    for t in range(steps):
        path[:, t] = state.T
        for _ in range(2):
            state = runge_kutta(slope, state, 0.01, 2)
            state[1] += rng.normal(0, 0.1, count)
    path[..., 0] = np.pi - (np.pi - path[..., 0]) % (2 * np.pi)
    return path


def rod(angles: Float[np.ndarray, " T"]) -> Float[np.ndarray, "T 24 24"]:
    """How much of each pixel is covered by a rod from the centre, 10.3 pixels by 1.5."""
    length, width = 10.3, 1.5
    centres = np.arange(SIDE) - (SIDE - 1) / 2
    down, right = centres[:, None], centres[None, :]
    sin, cos = np.sin(angles)[:, None, None], np.cos(angles)[:, None, None]
    along, across = down * cos + right * sin, right * cos - down * sin

    def overlap(offset: np.ndarray, extent: float) -> np.ndarray:
        return (extent / 2 + 0.5 - np.abs(offset)).clip(0, 1)

    return overlap(along - length / 2, length) * overlap(across, width)


def clutter(count: int, rng: np.random.Generator) -> Float[np.ndarray, "n 24 24"]:
    """Images whose amplitude falls as 1/f, with the brightness and contrast of grey CIFAR-10."""
    mean, sd_between, sd_within = 0.48, 0.12, 0.21
    frequencies = np.fft.fftfreq(SIDE)
    radius = np.hypot(frequencies[:, None], frequencies[None, :])
    gain = np.divide(1, radius, out=np.zeros_like(radius), where=radius > 0)
    gain *= sd_within / np.sqrt(np.mean(gain**2))
    gain[0, 0] = sd_between * SIDE
    white = np.fft.rfft2(rng.standard_normal((count, SIDE, SIDE)))
    return (mean + np.fft.irfft2(white * gain[:, : SIDE // 2 + 1])).clip(0, 1)


def read_cifar(path: Path) -> UInt8[np.ndarray, "n 3 32 32"]:
    """The images of one binary batch, without their labels."""
    return np.fromfile(path, np.uint8).reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32)


def grey(images: UInt8[np.ndarray, "n 3 32 32"]) -> Float[np.ndarray, "n 24 24"]:
    """Luma from 0 to 1, shrunk by averaging over each new pixel's area."""
    # Whole-number weights keep every sum exact, so the result is the same under any BLAS.
    luma = np.einsum("nchw,c->nhw", images, np.array([299.0, 587.0, 114.0]))
    area = np.eye(32).repeat(3, axis=0).reshape(SIDE, 4, 32).sum(axis=1)
    return area @ luma @ area.T / (16 * 1000 * 255)
