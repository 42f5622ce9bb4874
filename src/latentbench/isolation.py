"""The process-wide settings that a model or task could change, and so leak into other scores."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class GlobalSettings:
    """Values of JAX's options and of environment variables (None where one is unset)."""

    jax: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def now(cls) -> GlobalSettings:
        import jax

        return cls(dict(jax.config.values), dict(os.environ))

    def changes(self) -> GlobalSettings:
        """The present values of those settings that differ from this snapshot."""
        now = self.now()
        return GlobalSettings(
            {name: now.jax[name] for name, old in self.jax.items() if now.jax[name] != old},
            {
                name: now.environment.get(name)
                for name in self.environment.keys() | now.environment.keys()
                if now.environment.get(name) != self.environment.get(name)
            },
        )

    def apply(self) -> None:
        import jax

        for name, value in self.jax.items():
            jax.config.update(name, value)
        for name, text in self.environment.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text

    def __bool__(self) -> bool:
        return bool(self.jax or self.environment)


@contextlib.contextmanager
def undone(*first: GlobalSettings) -> Iterator[GlobalSettings]:
    """Run a block under the given settings, then undo them and any that the block changed.

    The object yielded is filled with those changes when the block ends.
    """
    before, changed = GlobalSettings.now(), GlobalSettings()
    try:
        for settings in first:
            settings.apply()
        yield changed
    finally:
        found = before.changes()
        changed.jax, changed.environment = found.jax, found.environment
        GlobalSettings(
            {name: before.jax[name] for name in found.jax},
            {name: before.environment.get(name) for name in found.environment},
        ).apply()
