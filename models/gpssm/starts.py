"""Where a fit starts: states guessed from the data, and the model that goes with them.

All of it is on standardised data, and is the same for every family.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from latentbench.contract import Emission, Sequences, silent
from latentbench.models import subspace
from latentbench.models.gpssm.families import Noises
from latentbench.models.identification import identify
from latentbench.models.scaling import filled
from latentbench.models.training import steps_for

#: The pole of the filters that make hidden states.
_POLE = 0.85
#: The evaluations of the linear model's likelihood, at the full budget.
_LINEAR_STEPS = 400
#: Added to each variance, so that none starts where its gradient has vanished.
_MARGIN = 1e-4
#: Far below any noise that a model may have, and far above rounding.
_DITHER = 1e-8


class Start(NamedTuple):
    states: Float[np.ndarray, "N T D"]
    #: Those of the mean function.
    weights: Float[np.ndarray, "D E+1"]
    noises: Noises
    #: Whether the weights already describe the states' dynamics.
    linear: bool = False


def from_linear_model(
    data: Sequences, size: int, budget: float, mean_function: str, rng: np.random.Generator
) -> Start:
    """The `linear-ssm` fit, in the coordinates where the states are white and Q is diagonal.

    Where the likelihood is flat in Q, rounding decides those coordinates, and they matter to the
    fit. A dither lets the seed decide instead, so that the spread over seeds shows their effect.
    """
    noise = _DITHER * rng.standard_normal(data.observations.shape)
    dithered = Sequences(data.observations + noise, data.lengths, data.inputs)
    model, states, spread = identify(dithered, size, steps_for(_LINEAR_STEPS, budget), silent)
    dynamics, centre = model.dynamics, states[data.within].mean(axis=0)
    process, basis = scipy.linalg.eigh(dynamics.cov, spread)
    states, back = (states - centre) @ basis, np.linalg.inv(basis.T)
    bias = model.bias + model.loading @ centre
    emission = Emission(model.loading @ back, bias, model.noise + _MARGIN)
    if mean_function != "linear":
        return _regressed(states, data, emission, mean_function)
    offset = dynamics.offset + dynamics.matrix @ centre - centre
    weights = basis.T @ np.column_stack([dynamics.matrix @ back, dynamics.control, offset])
    return Start(states, weights, _noises(process + _MARGIN, emission), linear=True)


def from_outputs(data: Sequences, size: int, mean_function: str, known: Emission | None) -> Start:
    """The outputs as states, and where they are too few, filtered inputs (or else outputs).

    This start can find what no linear model sees, such as a rectified response to the input.
    """
    outputs = filled(data)
    if known is None:
        shown = subspace.leading_components(outputs, data.within, size)
        shown = shown / np.sqrt(np.mean(shown[data.within] ** 2, axis=0) + 1e-8)
        states, hidden = shown @ np.eye(shown.shape[-1], size), np.eye(size)[:, shown.shape[-1] :]
    else:
        states = (outputs - known.offset) @ np.linalg.pinv(known.matrix).T
        hidden = scipy.linalg.null_space(known.matrix)
    if count := hidden.shape[1]:
        source = data.inputs if data.inputs.size else outputs
        filtered = _cascade(subspace.leading_components(source, data.within, count), count)
        states = states + subspace.whitened(filtered, data.within) @ hidden.T
    return _regressed(states, data, known or _emission(states, outputs, data), mean_function)


def _cascade(source: Float[np.ndarray, "N T C"], count: int) -> np.ndarray:
    """The first `count` signals from low-passing the past of `source` again and again."""
    stages = []
    for _ in range(-(-count // source.shape[-1])):
        filtered = np.repeat(source[:, :1], source.shape[1], axis=1)
        for t in range(1, source.shape[1]):
            filtered[:, t] = _POLE * filtered[:, t - 1] + (1 - _POLE) * source[:, t - 1]
        stages.append(source := filtered)
    return np.concatenate(stages, axis=-1)[..., :count]


def _emission(states: np.ndarray, outputs: np.ndarray, data: Sequences) -> Emission:
    weights, errors = subspace.regress(states[data.within], outputs[data.within])
    # An output that is a state leaves no residual, so it gets half of its one-step surprise.
    before, after = subspace.transitions(states, data)[0], outputs[:, 1:][data.within[:, 1:]]
    surprise = np.mean(subspace.regress(before, after)[1] ** 2, axis=0)
    noise = np.maximum(np.mean(errors**2, axis=0), surprise / 2) + _MARGIN
    return Emission(weights[:, :-1], weights[:, -1], noise)


def _regressed(states: np.ndarray, data: Sequences, emission: Emission, mean: str) -> Start:
    weights, errors = subspace.regress(*subspace.transitions(states, data))
    if mean != "linear":
        weights = np.eye(*weights.shape) * (mean == "identity")
    return Start(states, weights, _noises(np.mean(errors**2, axis=0) / 2 + 10 * _MARGIN, emission))


def _noises(process: np.ndarray, emission: Emission) -> Noises:
    return Noises._make(
        (np.log(process), emission.matrix, emission.offset, np.log(emission.variance))
    )
