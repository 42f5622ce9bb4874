"""A task or a model, packed with the code behind it so that it can travel to any worker."""

import functools
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle

from latentbench import fingerprints, registry, sources
from latentbench.errors import UsageError
from latentbench.isolation import GlobalSettings


@dataclass(frozen=True, eq=False)
class Parcel:
    pickled: bytes
    sources: dict[str, sources.Source]
    #: Of the object's state and of its code.
    fingerprint: str
    #: Names code from outside the package, and is empty for our own.
    outsider: str

    def open(self) -> Any:
        return pickle.loads(self.pickled)

    def import_effects(self) -> list[GlobalSettings]:
        """The global settings that this code made when it was imported here."""
        return [effect for name, effect in registry.IMPORT_EFFECTS.items() if name in self.sources]


class Packer:
    """Reads each file once, so that all cells of a run get the same code."""

    def __init__(self) -> None:
        self._imported_by = functools.cache(sources.imported_by)

    def pack(self, name: str, value: Any) -> Parcel:
        try:
            pickled = cloudpickle.dumps(value)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"{name} cannot be sent to a worker: {error}") from error
        state, modules = fingerprints.describe(value)
        code = self._imported_by(modules)
        home = type(value).__module__
        return Parcel(
            pickled,
            code,
            fingerprints.combine(state, sorted(map(sources.digest, code.values()))),
            "" if home.startswith("latentbench.") else f"{home}.{type(value).__qualname__}",
        )
