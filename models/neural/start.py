"""A start from the data, so that the prior and the networks agree before the first step.

From A = cI, a direction that does not simply persist (a rotation, say) costs KL, and the encoder
drops it before A can learn it. So does one that a random decoder makes no use of.
"""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from latentbench.models import subspace
from latentbench.models.neural.batches import Batches
from latentbench.models.neural.carrying import with_columns
from latentbench.models.neural.frames import Frames
from latentbench.models.neural.layers import MLP
from latentbench.models.neural.parts import Decoder, Encoder

# Relative to the largest variance: directions in which the features hardly vary stay small.
_RIDGE = 1e-3
_LEAST_SCALE, _PERSISTENCE = 0.3, 0.5
#: The variance that a decoder allows for in each guess, since training gives it samples.
_BLUR = 0.02


def _guessing(encoder: Encoder, weight: np.ndarray, bias: np.ndarray) -> Encoder:
    arrays = jax.device_put((weight.astype(np.float32), bias.astype(np.float32)))
    return eqx.tree_at(lambda e: (e.guess_layer().weight, e.guess_layer().bias), encoder, arrays)


@eqx.filter_jit
def _first_guesses(encoder: Encoder, data: Batches) -> Float[Array, "T N F"]:
    return encoder.guess(data.draw(0, masking=False)[1])


def _successive(
    features: Float[Array | np.ndarray, "T N F"], frames: Frames
) -> tuple[np.ndarray, np.ndarray]:
    """The features before and after each step between two frames."""
    shown = np.broadcast_to(frames.shown, features.shape[:2])
    pairs = shown[:-1] & shown[1:]
    values = np.asarray(features, float)
    return values[:-1][pairs], values[1:][pairs]


def _predictable(
    before: Float[np.ndarray, "n F"], after: Float[np.ndarray, "n F"], size: int
) -> Float[np.ndarray, "F found"] | None:
    """The map to the most predictable directions, whitened; fewer than K only if F is."""
    if len(before) <= size or not np.ptp(before, axis=0).any():
        return None
    centre = before.mean(0)
    directions = np.linalg.svd((before - centre).T @ (after - centre))[0][:, :size]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(before @ directions, rowvar=False)))
    return directions @ axes / np.sqrt(variances + _RIDGE * variances.max() + 1e-12)


def carried(encoder: Encoder, batch: Frames, size: int) -> Encoder | None:
    """The encoder, guessing z as the frame's most predictable directions, if it has the room."""
    reading = _predictable(*_successive(batch.values, batch), size)
    return None if reading is None or len(reading) < size else encoder.carrying(reading)


def align(
    encoder: Encoder, data: Batches, size: int, *, keep_span: bool = False
) -> tuple[Encoder, Float[np.ndarray, "K K"], Float[np.ndarray, "T N K"]]:
    """The encoder, set to guess z as its most predictable features; an A to match; and its guesses.

    With `keep_span` the features are its present guesses, and otherwise its last hidden layer.
    """
    layer = encoder.guess_layer()
    weight, bias = np.array(layer.weight), np.array(layer.bias)
    exposed = _guessing(encoder, np.eye(len(weight)), np.zeros(len(weight)))
    basis = weight[:, :size].copy() if keep_span else np.eye(len(weight))
    hidden = np.asarray(_first_guesses(exposed, data))
    before, after = _successive(hidden @ basis, data.first())
    if (whiten := _predictable(before, after, size)) is None:
        return encoder, _PERSISTENCE * np.eye(size), hidden @ weight[:, :size] + bias[:size]

    centre, found, matrix = before.mean(0), whiten.shape[1], np.zeros((size, size))
    before, after = (before - centre) @ whiten, (after - centre) @ whiten
    matrix[:found, :found] = np.linalg.solve(before.T @ before + np.eye(found), before.T @ after).T

    # Guesses that are mostly noise, as on video, start small and are expected to persist a little.
    # Otherwise the quickest gain is to silence the encoder for good.
    whiten *= np.clip(np.linalg.norm(matrix, 2), _LEAST_SCALE, 1)
    matrix += _PERSISTENCE * (np.eye(size) - matrix @ matrix.T)
    weight[:, :found], bias[:found] = basis @ whiten, -centre @ whiten
    return _guessing(encoder, weight, bias), matrix, hidden @ weight[:, :size] + bias[:size]


def regressed(decoder: Decoder, guesses: Float[np.ndarray, "T N K"], batch: Frames) -> Decoder:
    """An affine decoder, with its weights and its noise fitted to the encoder's guesses."""
    assert isinstance(decoder.network, MLP)
    shown = np.broadcast_to(batch.shown, guesses.shape[:2])
    weights, errors = subspace.regress(
        guesses[shown], np.asarray(batch.values[shown], float), _BLUR
    )
    slopes, intercept = weights[:, :-1].T, weights[:, -1]
    variance = np.sum(errors**2, axis=0) / (len(errors) + 1)
    variance += _BLUR * np.sum(slopes**2, axis=0) + _RIDGE
    read_out = with_columns(decoder.network.read_out, np.s_[:], slopes, intercept)
    log_scale = jax.device_put(np.log(variance).astype(np.float32) / 2)
    return Decoder(eqx.tree_at(lambda old: old.layers, decoder.network, (read_out,)), log_scale)
