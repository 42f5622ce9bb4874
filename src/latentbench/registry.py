"""The registries of models and tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Role = Literal["model", "floor", "ceiling"]
Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class ModelEntry:
    name: str
    build: Callable[..., Any]
    role: Role


MODELS: dict[str, ModelEntry] = {}
TASKS: dict[str, Callable[[], Any]] = {}


def register_model(name: str, *, role: Role = "model") -> Callable[[Class], Class]:
    def register(cls: Class) -> Class:
        MODELS[name] = ModelEntry(name, cls, role)
        return cls

    return register


def register_task(name: str) -> Callable[[Class], Class]:
    def register(cls: Class) -> Class:
        TASKS[name] = cls
        return cls

    return register
