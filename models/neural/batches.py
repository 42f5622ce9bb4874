"""Minibatches of windows, with masking and input noise."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from latentbench.contract import NotApplicable
from latentbench.models.neural.frames import Frames
from latentbench.models.windows import window_starts

#: Batches are drawn beforehand, this many, so that a step's cost does not grow with the data.
PLANNED = 8192
# Input noise is a stretch of one long draw, at a random offset: fresh Gaussians for every pixel
# would cost as much as the rest of the step.
_SPARE_NOISE = 1 << 20


class Batches(eqx.Module):
    frames: Frames
    #: Each window's sequence and first step.
    rows: Int[Array, "planned batch"]
    starts: Int[Array, "planned batch"]
    #: Where each window's hidden stretch begins.
    mask_starts: Int[Array, "planned batch"]
    noise: Float[Array, " pool"] | None
    #: One more than `PLANNED`, so that a batch that comes round again has other noise.
    noise_starts: Int[Array, " planned+1"]
    window: int
    mask: int
    #: Whether no frame is missing, so that a batch's sequences can share their covariances.
    complete: bool

    @classmethod
    def plan(
        cls,
        frames: Frames,
        rng: np.random.Generator,
        *,
        batch: int,
        window: int,
        mask: int = 0,
        input_noise: float = 0.0,
    ) -> Batches:
        """Distinct windows in each batch. One or a few series are cut shorter, to give several."""
        lengths = np.asarray(frames.within).sum(0)
        window = int(min(window, lengths.max(), max(lengths.sum() // 4, 2)))
        if mask >= window:
            raise NotApplicable(f"a mask of {mask} frames hides the whole window of {window}")
        # Only as many overlaps as variety needs: they would drown out the short sequences.
        stride = np.maximum(lengths - window, 0).sum() // (8 * batch)
        rows, starts = window_starts(lengths, window, np.clip(stride, 1, max(window // 2, 1)))
        batch = min(batch, len(rows))
        per_epoch = len(rows) // batch
        epochs = [
            rng.permutation(len(rows))[: per_epoch * batch] for _ in range(-(-PLANNED // per_epoch))
        ]
        chosen = np.concatenate(epochs).reshape(-1, batch)[:PLANNED]
        room = np.maximum(np.minimum(lengths, window)[rows[chosen]] - mask, 0)
        complete, noise = bool(frames.shown.all()), None
        if input_noise:
            count = _SPARE_NOISE + window * batch * frames.values.shape[-1]
            noise = rng.standard_normal(count, np.float32) * np.float32(input_noise)
        masks, offsets = rng.integers(room + 1), rng.integers(_SPARE_NOISE, size=PLANNED + 1)
        arrays = jax.device_put((frames, rows[chosen], starts[chosen], masks, noise, offsets))
        return cls(*arrays, window, mask, complete)  # type: ignore[call-arg]

    def take(self, index: Int[Array, ""] | int, series: PyTree) -> PyTree:
        """Batch `index` of any arrays whose first axes are time and sequence."""
        steps = self.starts[index % PLANNED][None] + np.arange(self.window)[:, None]
        rows = self.rows[index % PLANNED][None]
        return jax.tree.map(lambda a: a[steps, rows], series)

    def first(self) -> Frames:
        """Batch 0 as it is, in NumPy."""
        host = jax.device_get(self)
        return host.take(0, host.frames)

    def draw(
        self, index: Int[Array, ""] | int, masking: Bool[Array, ""] | bool
    ) -> tuple[Frames, Frames]:
        """Batch `index` as it is, and as the encoder sees it."""
        clean = self.take(index, self.frames)
        if self.complete:
            always = jnp.ones((self.window, 1), bool)
            clean = clean._replace(shown=always, within=always)
        values, shown = clean.values, clean.shown
        if self.noise is not None:
            start = self.noise_starts[index % (PLANNED + 1)]
            noise = jax.lax.dynamic_slice_in_dim(self.noise, start, math.prod(values.shape))
            values = values + noise.reshape(values.shape)
        if self.mask:
            since = jnp.arange(self.window)[:, None] - self.mask_starts[index % PLANNED][None]
            shown = shown & ~(masking & (since >= 0) & (since < self.mask))
        return clean, clean._replace(values=values, shown=shown)
