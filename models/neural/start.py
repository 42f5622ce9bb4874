"""A start from the data, so that the prior and the encoder agree before the first step.

From A = cI, a direction that does not simply persist (a rotation, say) costs KL, and the encoder
drops it before A can learn it.
"""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from latentbench.models.neural.batches import Batches
from latentbench.models.neural.parts import Encoder

# Relative to the largest variance: directions in which the features hardly vary stay small.
_RIDGE = 1e-3
_LEAST_SCALE, _PERSISTENCE = 0.3, 0.5


def _with_last_layer(encoder: Encoder, weight: np.ndarray, bias: np.ndarray) -> Encoder:
    arrays = jax.device_put((weight.astype(np.float32), bias.astype(np.float32)))
    return eqx.tree_at(lambda e: (e.guess_layer().weight, e.guess_layer().bias), encoder, arrays)


@eqx.filter_jit
def _first_batch(
    encoder: Encoder, data: Batches
) -> tuple[Float[Array, "T N F"], Bool[Array, "T #N"]]:
    _, seen = data.draw(0, masking=False)
    return encoder.guess(seen), seen.shown


def align(encoder: Encoder, data: Batches, size: int) -> tuple[Encoder, Float[np.ndarray, "K K"]]:
    """The encoder, set to guess z as its most predictable features, and an A to match."""
    layer = encoder.guess_layer()
    weight, bias = np.array(layer.weight), np.array(layer.bias)
    exposed = _with_last_layer(encoder, np.eye(len(weight)), np.zeros(len(weight)))
    features, shown = map(np.asarray, _first_batch(exposed, data))
    shown = np.broadcast_to(shown, features.shape[:2])
    pairs = shown[:-1] & shown[1:]
    before, after = features[:-1][pairs].astype(float), features[1:][pairs].astype(float)
    if len(before) <= size or not np.ptp(before, axis=0).any():
        return encoder, _PERSISTENCE * np.eye(size)

    centre = before.mean(0)
    before, after = before - centre, after - centre
    directions = np.linalg.svd(before.T @ after)[0][:, :size]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(before @ directions, rowvar=False)))
    whiten = directions @ axes / np.sqrt(variances + _RIDGE * variances.max() + 1e-12)
    found = whiten.shape[1]  # Fewer than K only if there are fewer features.
    before, after, matrix = before @ whiten, after @ whiten, np.zeros((size, size))
    matrix[:found, :found] = np.linalg.solve(before.T @ before + np.eye(found), before.T @ after).T

    # Guesses that are mostly noise, as on video, start small and are expected to persist a little.
    # Otherwise the quickest gain is to silence the encoder for good.
    whiten *= np.clip(np.linalg.norm(matrix, 2), _LEAST_SCALE, 1)
    matrix += _PERSISTENCE * (np.eye(size) - matrix @ matrix.T)
    weight[:, :found], bias[:found] = whiten, -centre @ whiten
    return _with_last_layer(encoder, weight, bias), matrix
