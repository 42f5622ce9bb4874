"""Digests of the code and the data behind a cell, which tell a current record from a stale one."""

from __future__ import annotations

import dataclasses
import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from latentbench import sources

if TYPE_CHECKING:
    from latentbench.task import Dataset

#: What Python and dataclasses put into a class, which is no part of a fit.
_BOOKKEEPING = frozenset(
    """__annotate_func__ __annotations__ __annotations_cache__ __dataclass_fields__
    __dataclass_params__ __dict__ __doc__ __firstlineno__ __module__ __repr__ __slotnames__
    __static_attributes__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)


def combine(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def describe(value: Any) -> tuple[str, frozenset[str]]:
    """A digest of an object's state, and the modules that hold its code.

    Code that has no module to import, as in a notebook, is part of the state.
    """
    walk = _Walk()
    digest = hashlib.sha256()
    for token in walk.tokens(value):
        digest.update(token.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest(), frozenset(walk.modules)


def of_data(dataset: Dataset) -> str:
    """A digest of a data set that survives the last-bit differences between machines.

    Hashing rounded values would not: among millions, some value falls on a rounding boundary.
    Each channel is therefore reduced to a randomly weighted sum, and only the sums are rounded.
    """
    arrays: list[Any] = []
    for split in (dataset.train, dataset.validation, dataset.test):
        if split is not None:
            arrays += [split.data.observations, split.data.inputs, split.data.lengths, split.truth]
    if dataset.emission is not None:
        arrays += dataclasses.astuple(dataset.emission)
    return combine(dataset.latent_dim, [_sketch(array) for array in arrays if array is not None])


def _sketch(array: Any) -> tuple[object, ...]:
    values = np.asarray(array, dtype=float)
    if values.size == 0:
        return values.shape
    rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    present = np.isfinite(rows)
    # Centring on a value of the data keeps a large offset from drowning a small change.
    first = np.nan_to_num(rows[present.argmax(axis=0), np.arange(rows.shape[1])])
    draws = np.random.default_rng(0).uniform(-1, 1, len(rows))
    sums = (draws + np.sign(draws)) @ np.where(present, rows - first, 0.0)
    gaps = hashlib.sha256(np.packbits(present).data).hexdigest()
    return values.shape, gaps, [f"{number + 0.0:.7e}" for number in (*first, *sums)]


class _Walk:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        # Holding each open object keeps its id from being reused.
        self.open: dict[int, Any] = {}

    def tokens(self, value: Any) -> Iterator[str]:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            yield repr(value)
        elif id(value) in self.open:
            yield "<cycle>"
        else:
            self.open[id(value)] = value
            yield "("
            for part in self.parts(value):
                yield from self.tokens(part)
            yield ")"
            # Code stays marked as met, since functions refer to one another many times over.
            if not isinstance(value, type | types.FunctionType):
                del self.open[id(value)]

    def parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            yield value.__name__
        elif isinstance(value, type | types.FunctionType):
            yield from self.definition(value)
        elif isinstance(value, types.CodeType):
            # A docstring is a constant that no instruction loads.
            yield value.co_varnames
            for step in dis.get_instructions(value):
                yield step.opname, step.argval
                if step.opname == "IMPORT_NAME":
                    self.modules.add(step.argval)
                    self.modules.update(f"{step.argval}.{name}" for name in value.co_names)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, set | frozenset):
            yield sorted(" ".join(self.tokens(item)) for item in value)
        elif type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif callable(value) and hasattr(value, "__wrapped__"):
            yield type(value).__name__, value.__wrapped__
        elif isinstance(value, classmethod):
            yield value.__func__
        else:
            yield from self.state(value)

    def state(self, value: Any) -> Iterator[Any]:
        yield type(value)
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:  # No state that could reach a worker.
            return
        for part in [reduced] if isinstance(reduced, str) else reduced:
            yield list(part) if isinstance(part, Iterator) else part

    def definition(self, value: type | types.FunctionType) -> Iterator[Any]:
        yield value.__name__
        module = value.__module__ or "__main__"
        if sources.is_importable(module):
            self.modules.add(module)
            local = "<" in value.__qualname__
            if not local or not (sources.is_users(module) or module.startswith("latentbench.")):
                if isinstance(value, type):
                    self.modules.update(base.__module__ for base in value.__mro__)
                return
        if isinstance(value, type):
            yield value.__bases__
            yield {k: v for k, v in sorted(vars(value).items()) if k not in _BOOKKEEPING}
        else:
            yield value.__code__, value.__defaults__, value.__kwdefaults__
            yield inspect.getclosurevars(value).nonlocals
            yield _globals(value.__code__, value.__globals__)


def _globals(code: types.CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    used = {
        step.argval: namespace[step.argval]
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace
    }
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            used |= _globals(constant, namespace)
    return used
