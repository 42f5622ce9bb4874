"""Fitting one model by name, outside any benchmark."""

from typing import Any

import jax

from latentbench.contract import Problem, Sequences
from latentbench.errors import UsageError
from latentbench.settings import parse_row


def fit(
    model: str,
    train: Sequences,
    *,
    latent_dim: int,
    validation: Sequences | None = None,
    budget: float = 1.0,
    seed: int = 0,
    **settings: Any,
) -> Any:
    """Fit a model, or a variant such as "svae[mask=40]", in this process.

    `budget` is the share of its full training to spend. Further keywords are its settings.
    """
    for data in (train, validation):
        if not isinstance(data, Sequences | None):
            raise UsageError(
                f"the data must be Sequences, not {type(data).__name__}: use "
                "latentbench.read(...).data, or latentbench.Sequences(array)"
            )
    if latent_dim < 1 or not budget > 0:
        raise UsageError(f"latent_dim and budget must be positive, not {latent_dim} and {budget}")
    problem = Problem(train, validation, latent_dim, budget)
    return parse_row(model).build(None, settings).fit(problem, key=jax.random.key(seed))
