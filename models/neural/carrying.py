"""First weights under which a deep network is a linear map of the present frame.

From random weights, a stack of ReLUs and a GRU are very slow to learn to pass ten numbers
through intact, and the weaker latents are given up in the meantime. Since relu(x) − relu(−x) = x,
a pair of units carries one number. All other units keep their random weights.
"""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from latentbench.models.neural import fourier
from latentbench.models.neural.layers import MLP, BidirectionalGRU, Dense, TemporalConvolutions

#: The map from a layer's inputs to the K numbers that it carries.
Reading = Float[np.ndarray, "inputs K"]
OverTime = BidirectionalGRU | TemporalConvolutions

#: A GRU carries this share of each number, so that its tanh is nearly straight.
_SHARE = 0.25
#: The bias of the gate by which it would keep its last state.
_FORGETFUL = -3.0


def with_columns(layer: Dense, columns: slice, weight: np.ndarray, bias: np.ndarray) -> Dense:
    """The layer, with other weights into some of its outputs."""
    arrays = np.array(layer.weight), np.array(layer.bias)
    arrays[0][:, columns], arrays[1][columns] = weight, bias
    return eqx.tree_at(lambda old: (old.weight, old.bias), layer, jax.device_put(arrays))


def _into(layer: Dense, reading: Reading, first: int = 0) -> Dense:
    """The layer, with outputs from `first` on that are the reading of its first inputs."""
    weight = np.pad(reading, ((0, len(layer.weight) - len(reading)), (0, 0)))
    return with_columns(layer, np.s_[first : first + weight.shape[1]], weight, np.zeros(1))


def _paired(layer: Dense, reading: Reading) -> tuple[Dense, Reading]:
    eye = np.eye(reading.shape[1])
    return _into(layer, np.hstack([reading, -reading])), np.vstack([eye, -eye])


def through_mlp(network: MLP, reading: Reading) -> tuple[MLP, Reading]:
    """The network that carries the numbers, and how they are read from its output."""
    layers = []
    for layer in network.layers[:-1]:
        layer, reading = _paired(layer, reading)
        layers.append(layer)
    carrying = (*layers, _into(network.read_out, reading))
    return eqx.tree_at(lambda old: old.layers, network, carrying), np.eye(reading.shape[1])


def through_time(network: OverTime, reading: Reading) -> tuple[OverTime, Reading]:
    """The same for a network over the whole sequence."""
    if isinstance(network, BidirectionalGRU):
        return _through_gru(network, reading)
    layers, kernel = [], len(network.layers[1].weight) // len(network.layers[0].bias)
    for layer in network.layers:
        before_centre = fourier.centre(kernel) * len(layer.weight) // kernel
        layer, reading = _paired(layer, np.pad(reading, ((before_centre, 0), (0, 0))))
        layers.append(layer)
    carrying = tuple(layers), _into(network.read_out, reading)
    carried = eqx.tree_at(lambda old: (old.layers, old.read_out), network, carrying)
    return carried, np.eye(reading.shape[1])


def _through_gru(network: BidirectionalGRU, reading: Reading) -> tuple[BidirectionalGRU, Reading]:
    """In the first K units of both directions."""
    size, width = reading.shape[1], network.width
    project, recurrent = network.project, np.array(network.recurrent)
    for keep in (width, 4 * width):
        gates = np.s_[keep : keep + size]
        project = with_columns(project, gates, np.zeros(1), np.array(_FORGETFUL))
        project = _into(project, _SHARE * reading, first=keep + width)
    recurrent.reshape(2, width, 3, width)[..., :size] = 0
    arrays = project, jax.device_put(recurrent)
    carried = eqx.tree_at(lambda old: (old.project, old.recurrent), network, arrays)
    return carried, np.tile(np.eye(width, size), (2, 1)) / (2 * _SHARE)
