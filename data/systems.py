"""The simulated state-space systems, in NumPy float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from latentbench.contract import Emission, LinearSystem, NonlinearSystem, Sequences

if TYPE_CHECKING:
    from jaxtyping import Float


def simulate(
    system: LinearSystem | NonlinearSystem,
    inputs: Float[np.ndarray, "N T U"],
    rng: np.random.Generator,
) -> tuple[Sequences, Float[np.ndarray, "N T K"]]:
    """Sequences driven by `inputs`, and the states behind them."""
    general = as_nonlinear(system) if isinstance(system, LinearSystem) else system
    count, steps = inputs.shape[:2]
    states = np.empty((count, steps, len(general.initial_mean)))
    states[:, 0] = general.initial_mean + _normal(general.initial_cov, (count,), rng)
    shocks = _normal(general.process_cov, (steps - 1, count), rng)
    for t, shock in enumerate(shocks):
        states[:, t + 1] = general.transition(states[:, t], inputs[:, t]) + shock
    observations = rng.normal(general.emit(states), np.sqrt(general.noise))
    return Sequences(observations, inputs=inputs), states


def _normal(
    cov: Float[np.ndarray, "K K"], shape: tuple[int, ...], rng: np.random.Generator
) -> Float[np.ndarray, "*shape K"]:
    # The symmetric root is unique, so draws don't depend on LAPACK's choice of eigenvectors.
    values, vectors = np.linalg.eigh(cov)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    return rng.standard_normal((*shape, len(cov))) @ root


def as_nonlinear(system: LinearSystem) -> NonlinearSystem:
    emission = system.emission
    return NonlinearSystem(
        system.initial_mean,
        system.initial_cov,
        lambda states, _: states @ system.matrix.T,
        system.process_cov,
        lambda states: states @ emission.matrix.T + emission.offset,
        emission.variance,
    )


def runge_kutta(
    slope: Callable[[np.ndarray], np.ndarray], state: np.ndarray, duration: float, substeps: int
) -> np.ndarray:
    """The state `duration` later, by the classical fourth-order rule."""
    h = duration / substeps
    for _ in range(substeps):
        k1 = slope(state)
        k2 = slope(state + h / 2 * k1)
        k3 = slope(state + h / 2 * k2)
        k4 = slope(state + h * k3)
        state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state


def rotating(latents: int, outputs: int, rng: np.random.Generator) -> LinearSystem:
    """RP-LDS eqs. 8 to 10: one random plane turns by pi/20 a step; the rest is a random walk."""
    u, v = rng.standard_normal((2, latents))
    u /= np.linalg.norm(u)
    v -= (v @ u) * u
    v /= np.linalg.norm(v)
    angle = np.pi / 20
    matrix = (
        np.eye(latents)
        + np.sin(angle) * (np.outer(v, u) - np.outer(u, v))
        + (np.cos(angle) - 1) * (np.outer(u, u) + np.outer(v, v))
    )
    emission = Emission(
        rng.standard_normal((outputs, latents)), rng.standard_normal(outputs), np.full(outputs, 0.1)
    )
    cov = 0.1 * np.eye(latents)
    return LinearSystem(rng.standard_normal(latents), cov, matrix, cov, emission)


def roll(states: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 3"]:
    """The Swiss roll function of RP-LDS appendix B.2."""
    u, height = np.moveaxis((np.tanh(states / 10) + 1) / 2, -1, 0)
    return np.stack([u * np.sin(4 * np.pi * u), u * np.cos(4 * np.pi * u), height], axis=-1)


def swiss_roll(rng: np.random.Generator) -> NonlinearSystem:
    """Rotating dynamics in two dimensions, seen through the roll."""
    plane = as_nonlinear(rotating(2, 3, rng))
    return NonlinearSystem(
        plane.initial_mean,
        plane.initial_cov,
        plane.transition,
        plane.process_cov,
        roll,
        np.full(3, 0.03**2),
    )


def kink(x: np.ndarray) -> np.ndarray:
    """0.8 + (x + 0.2)(1 - 5 / (1 + exp(-2x))), through tanh so that it never overflows."""
    return 0.8 + (x + 0.2) * (1 - 2.5 * (1 + np.tanh(x)))


KINK = NonlinearSystem(
    initial_mean=np.array([0.5]),
    initial_cov=np.zeros((1, 1)),
    transition=lambda states, _: kink(states),
    process_cov=np.array([[0.05**2]]),
    emit=lambda states: states,
    noise=np.array([0.8]),
)


def cartpole_step(
    states: Float[np.ndarray, "*batch 4"], force: Float[np.ndarray, "*batch 1"]
) -> Float[np.ndarray, "*batch 4"]:
    """Position, angle from upright and their velocities, 0.075 s later."""
    cart, pole, length, friction, gravity = 0.5, 0.5, 0.5, 0.1, 9.82

    def slope(state: np.ndarray) -> np.ndarray:
        _, angle, v, omega = state
        sin, cos = np.sin(angle), np.cos(angle)
        push = force[..., 0] - friction * v
        swing = pole * length * omega**2 * sin
        n = 4 * (cart + pole) - 3 * pole * cos**2
        dv = (-2 * swing + 3 * pole * gravity * sin * cos + 4 * push) / n
        dw = (-3 * swing * cos + 6 * (cart + pole) * gravity * sin + 6 * push * cos) / (length * n)
        return np.stack([v, omega, dv, dw])

    return np.moveaxis(runge_kutta(slope, np.moveaxis(states, -1, 0), 0.075, 50), 0, -1)


CARTPOLE = NonlinearSystem(
    initial_mean=np.zeros(4),
    initial_cov=np.zeros((4, 4)),
    transition=cartpole_step,
    process_cov=np.zeros((4, 4)),
    emit=lambda states: states,
    noise=np.array([0.03, 0.1047, 0.4, 1.396]) ** 2,
)
