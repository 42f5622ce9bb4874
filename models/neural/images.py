"""The papers' convolutional encoder and decoder of images."""

import equinox as eqx


class ConvEncoder(eqx.Module):
    def __init__(self, frame_shape, outputs, rng, gain=1.0): ...


class ConvDecoder(eqx.Module):
    def __init__(self, inputs, frame_shape, rng, gain=1.0): ...
