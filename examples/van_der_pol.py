"""A task: the Van der Pol oscillator, of which only the position is seen."""

import numpy as np

import latentbench as lb


@lb.register_task("van-der-pol")
class VanDerPol(lb.Task):
    """A relaxation oscillator, seen through its noisy position."""

    horizon = 15
    output_names = ("position",)
    state_names = ("position", "velocity")

    def make(self, seed: int) -> lb.Dataset:
        rng = np.random.default_rng(seed)
        train, validation, test = (simulate(count, rng) for count in (30, 10, 20))
        return lb.Dataset(train, validation, test, latent_dim=2)


def simulate(count: int, rng: np.random.Generator, steps: int = 60) -> lb.Split:
    """Frames 0.2 s apart, each of twenty semi-implicit Euler steps."""
    position, velocity = rng.normal(size=(2, count))
    states = np.empty((count, steps, 2))
    for step in range(steps):
        states[:, step] = np.stack([position, velocity], axis=-1)
        for _ in range(20):
            velocity = velocity + 0.01 * ((1 - position**2) * velocity - position)
            position = position + 0.01 * velocity
    observations = states[..., :1] + rng.normal(scale=0.1, size=(count, steps, 1))
    return lb.Split(lb.Sequences(observations), truth=states)
