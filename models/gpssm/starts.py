"""Where a fit starts: states guessed from the data, and the model that goes with them.

All of it is on standardised data, and is the same for every family.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from latentbench.contract import Emission, Sequences
from latentbench.models import subspace
from latentbench.models.gpssm.families import Noises
from latentbench.models.identification import identify

#: The poles of the filters that make hidden states: a short memory and a long one.
POLES = (0.5, 0.85)


class Start(NamedTuple):
    states: Float[np.ndarray, "N T D"]
    #: Those of the mean function.
    weights: Float[np.ndarray, "D E+1"]
    noises: Noises


def from_linear_model(data: Sequences, size: int, steps: int, mean_function: str) -> Start:
    """The `linear-ssm` fit, in the coordinates where the states are white and Q is diagonal."""
    model, states, spread = identify(data, size, steps, lambda *_, **__: None)
    dynamics, centre = model.dynamics, states[data.within].mean(axis=0)
    process, basis = scipy.linalg.eigh(dynamics.cov, spread)
    back = np.linalg.inv(basis.T)
    states = (states - centre) @ basis
    emission = Emission(
        model.loading @ back, model.bias + model.loading @ centre, model.noise + 1e-4
    )
    if mean_function != "linear":
        return _regressed(states, data, emission, mean_function)
    offset = dynamics.offset + dynamics.matrix @ centre - centre
    weights = basis.T @ np.column_stack([dynamics.matrix @ back, dynamics.control, offset])
    return Start(states, weights, _noises(process + 1e-4, emission))


def from_outputs(
    data: Sequences, size: int, pole: float, mean_function: str, known: Emission | None
) -> Start:
    """The outputs as states, and where they are too few, filtered inputs (or else outputs).

    This start can find what no linear model sees, such as a rectified response to the input.
    """
    outputs = subspace.filled(data)
    if known is None:
        shown = subspace.leading_components(outputs, data.within, size)
        shown = shown / np.sqrt(np.mean(shown[data.within] ** 2, axis=0) + 1e-8)
        hidden = np.eye(size)[:, shown.shape[-1] :]
        states = shown @ np.eye(shown.shape[-1], size)
    else:
        hidden = scipy.linalg.null_space(known.matrix)
        states = (outputs - known.offset) @ np.linalg.pinv(known.matrix).T
    if hidden.size:
        source = data.inputs if data.inputs.size else outputs
        source = subspace.leading_components(source, data.within, hidden.shape[1])
        states = (
            states
            + subspace.whitened(_cascade(source, hidden.shape[1], pole), data.within) @ hidden.T
        )
    if known is None:
        weights, errors = subspace.regress(states[data.within], outputs[data.within])
        # An output that is a state leaves no residual; give it half of what one step cannot predict.
        surprise = subspace.regress(
            subspace.transitions(states, data)[0], outputs[:, 1:][data.within[:, 1:]]
        )[1]
        noise = np.maximum(np.mean(errors**2, axis=0), np.mean(surprise**2, axis=0) / 2)
        known = Emission(weights[:, :-1], weights[:, -1], noise + 1e-4)
    return _regressed(states, data, known, mean_function)


def _cascade(source: Float[np.ndarray, "N T C"], count: int, pole: float) -> np.ndarray:
    """The first `count` signals from repeatedly low-passing the past of `source`."""
    stages = []
    for _ in range(-(-count // source.shape[-1])):
        filtered = np.repeat(source[:, :1], source.shape[1], axis=1)
        for t in range(1, source.shape[1]):
            filtered[:, t] = pole * filtered[:, t - 1] + (1 - pole) * source[:, t - 1]
        stages.append(source := filtered)
    return np.concatenate(stages, axis=-1)[..., :count]


def _regressed(
    states: np.ndarray, data: Sequences, emission: Emission, mean_function: str
) -> Start:
    weights, errors = subspace.regress(*subspace.transitions(states, data))
    if mean_function != "linear":
        weights = np.eye(*weights.shape) * (mean_function == "identity")
    return Start(states, weights, _noises(np.mean(errors**2, axis=0) / 2 + 1e-3, emission))


def _noises(process: np.ndarray, emission: Emission) -> Noises:
    return Noises(np.log(process), emission.matrix, emission.offset, np.log(emission.variance))
