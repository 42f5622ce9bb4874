"""Gaussian-process state-space models: one model, four variational families."""
