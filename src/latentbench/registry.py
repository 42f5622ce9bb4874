"""The registries of models and tasks, and the three ways into them: folder, entry point, plugin."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from latentbench import isolation
from latentbench.errors import UsageError

if TYPE_CHECKING:
    from latentbench.task import Task

Role = Literal["model", "floor", "ceiling"]


@dataclass(frozen=True)
class ModelEntry:
    name: str
    #: The frozen dataclass, whose fields are the settings.
    build: type
    role: Role


MODELS: dict[str, ModelEntry] = {}
TASKS: dict[str, type] = {}
#: What importing each module did to global settings. It is undone at once, and holds again only
#: for that module's own cells.
IMPORT_EFFECTS: dict[str, isolation.GlobalSettings] = {}


def register_model[Class: type](name: str, *, role: Role = "model") -> Callable[[Class], Class]:
    """Register a frozen dataclass with a `fit` method. Its fields are its settings."""
    _check_name("model", name)
    if role not in get_args(Role):
        raise UsageError(f"a model's role is one of {', '.join(get_args(Role))}, not {role!r}")

    def register(cls: Class) -> Class:
        if not dataclasses.is_dataclass(cls) or not hasattr(cls, "fit"):
            raise UsageError(
                f"model {name!r} must be a dataclass with a `fit` method: "
                "put @register_model above @dataclasses.dataclass(frozen=True)"
            )
        for field in dataclasses.fields(cls):
            if field.init and field.default is field.default_factory is dataclasses.MISSING:
                raise UsageError(f"the setting {field.name!r} of model {name!r} needs a default")
        _check_free("model", name, cls, MODELS[name].build if name in MODELS else None)
        MODELS[name] = ModelEntry(name, cls, role)
        return cls

    return register


def register_task[Class: type](name: str) -> Callable[[Class], Class]:
    """Register a subclass of `Task` whose constructor needs no arguments."""
    _check_name("task", name)

    def register(cls: Class) -> Class:
        from latentbench.task import Task

        if not (isinstance(cls, type) and issubclass(cls, Task)):
            raise UsageError(f"task {name!r} must be a subclass of latentbench.Task")
        _check_free("task", name, cls, TASKS.get(name))
        TASKS[name] = cls
        return cls

    return register


def models() -> dict[str, ModelEntry]:
    _discover()
    return dict(MODELS)


def tasks() -> dict[str, Callable[[], Task]]:
    _discover()
    return dict(TASKS)


@contextlib.contextmanager
def plugins(files: Iterable[str | Path]) -> Iterator[None]:
    """Register what these files define, for the length of the block.

    They and their siblings are forgotten afterwards, so that the next use sees any edits.
    """
    _discover()
    paths = sorted({Path(file).expanduser().resolve() for file in files})
    modules, search_path, no_bytecode = set(sys.modules), sys.path[:], sys.dont_write_bytecode
    if not paths:
        yield
        return
    from latentbench import sources

    # Cached bytecode misses an edit that keeps the file's size within the same second.
    sys.dont_write_bytecode = True
    try:
        sys.path[:0] = [str(path.parent) for path in paths]
        importlib.invalidate_caches()
        names = [_load_plugin(path) for path in paths]
        for name, path in zip(names, paths, strict=True):
            _check_siblings(path, sources.imported_by([name]))
        yield
    finally:
        added = {name for name in set(sys.modules) - modules if sources.is_users(name)}
        sys.path[:], sys.dont_write_bytecode = search_path, no_bytecode
        for name in added:
            del sys.modules[name]
            IMPORT_EFFECTS.pop(name, None)
        for name in [n for n, entry in MODELS.items() if entry.build.__module__ in added]:
            del MODELS[name]
        for name in [n for n, cls in TASKS.items() if cls.__module__ in added]:
            del TASKS[name]


def _check_name(kind: str, name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(
            f'{name!r} cannot name a {kind}: write @register_{kind}("my-{kind}"), '
            "with letters, digits and . _ + - only"
        )


def _check_free(kind: str, name: str, cls: type, old: type | None) -> None:
    if old is None or (old.__module__, old.__qualname__) == (cls.__module__, cls.__qualname__):
        return
    if old.__module__ == cls.__module__ == "__main__":  # A notebook's cell, run again.
        return
    raise UsageError(
        f"the {kind} name {name!r} is taken by {old.__module__}.{old.__qualname__}; "
        f"give {cls.__module__}.{cls.__qualname__} another"
    )


@functools.cache
def _discover() -> None:
    from importlib.metadata import entry_points

    for package in ("latentbench.models", "latentbench.benchmarks"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            with _importing(name := f"{package}.{module.name}", name):
                importlib.import_module(name)
    for entry in entry_points(group="latentbench"):
        with _importing(entry.module, f"the entry point {entry.name} ({entry.value})"):
            entry.load()


@contextlib.contextmanager
def _importing(module: str, label: str) -> Iterator[None]:
    try:
        with isolation.undone() as IMPORT_EFFECTS[module]:
            yield
    except UsageError as error:
        raise UsageError(f"{label}: {error}") from error
    except (Exception, SystemExit) as error:
        frames = [
            f" at {frame.filename}, line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.name == "<module>"
        ]
        where = frames[-1] if frames else ""
        raise UsageError(
            f"{label} failed to import{where}: {type(error).__name__}: {error}"
        ) from error


def _load_plugin(path: Path) -> str:
    if not path.is_file() or path.suffix != ".py":
        raise UsageError(f"the plugin {path} is not a Python file")
    name = path.stem
    if not name.isidentifier() or _origin(name) != path:
        name = re.sub(r"\W", "_", name) + "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with _importing(name, f"the plugin {path}"):
            spec.loader.exec_module(sys.modules[name])
    return name


def _origin(module: str) -> Path | None:
    spec = importlib.util.find_spec(module) if module != "__main__" else None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _check_siblings(plugin: Path, imported: Iterable[str]) -> None:
    """One process has one module of a name, so a plugin could silently get another's sibling."""
    for name in imported:
        for sibling in (plugin.parent / f"{name}.py", plugin.parent / name / "__init__.py"):
            if name != "latentbench" and sibling.is_file() and _origin(name) != sibling.resolve():
                raise UsageError(
                    f"the plugin {plugin} imports {name!r}, which could be {sibling} or "
                    f"{_origin(name)}; rename one, or run the plugins in separate commands"
                )
