"""A benchmark suite for latent dynamical models."""

from latentbench.contract import (
    Emission,
    Forecast,
    Latents,
    NotApplicable,
    Problem,
    Sequences,
    numpy_rng,
)
from latentbench.registry import register_model, register_task

__all__ = [
    "Emission",
    "Forecast",
    "Latents",
    "NotApplicable",
    "Problem",
    "Sequences",
    "numpy_rng",
    "register_model",
    "register_task",
]
