"""Fitted models as files: a NumPy archive of arrays, with the tree that holds them as JSON.

Loading calls nothing that the file names. It finds classes among modules that are ours, are in
`LIBRARIES`, or were already imported, and fills in their fields without running their methods.
A class is known by its package and its name, so modules may move.
"""

import dataclasses
import functools
import importlib
import io
import json
import pkgutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from latentbench import files, registry, sources
from latentbench.errors import UsageError

FORMAT = 1
#: For each earlier format, the function that rewrites its tree as the next format's.
MIGRATIONS: dict[int, Callable[[Any], Any]] = {}
#: The libraries that loading may import to find a class.
LIBRARIES = ("equinox", "gpjax", "optax", "paramax")

_MANIFEST, _FORMAT_KEY = "manifest", "latentbench_model"
_CONTRACT = ("smooth", "forecast", "transition")
_ACTIVATIONS = "celu elu gelu leaky_relu relu selu sigmoid silu softmax softplus tanh identity"


def save(fitted: Any, path: str | Path) -> None:
    """Write a fitted model, or leave any file already there as it was."""
    files.write_atomically(Path(path).expanduser(), dumps(fitted))


def dumps(fitted: Any) -> bytes:
    arrays: dict[str, Any] = {}
    manifest = {
        _FORMAT_KEY: FORMAT,
        "version": version("latentbench"),
        "tree": _flatten(fitted, "fitted", arrays),
    }
    arrays[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def load(path: str | Path, *, plugins: Iterable[str | Path] = ()) -> Any:
    """Read a fitted model. The classes of your own models must be imported, or be in `plugins`."""
    try:
        with (
            Path(path).expanduser().open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            manifest = json.loads(archive[_MANIFEST].tobytes())
            if manifest[_FORMAT_KEY] > FORMAT:
                raise UsageError(
                    f"it has format {manifest[_FORMAT_KEY]}, and this latentbench reads formats up "
                    f"to {FORMAT}: upgrade it"
                )
            tree = manifest["tree"]
            for older in range(manifest[_FORMAT_KEY], FORMAT):
                tree = MIGRATIONS[older](tree)
            with registry.plugins(plugins), jax.enable_x64(True):
                return _rebuild(tree, archive)
    except UsageError as error:
        raise UsageError(f"cannot load {path}: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot load {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or is not a saved latentbench model") from error


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    """The only functions that a file may name: those that networks hold as fields."""
    import equinox

    layer = equinox.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))
    named = {name: getattr(jax.nn, name) for name in _ACTIVATIONS.split()}
    return named | {"no_activation": layer.final_activation}


def _is_data(cls: type) -> bool:
    """A dataclass (as Equinox modules are), a named tuple, or a plain class of fitted models."""
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_fitted = cls.__new__ is object.__new__ and any(hasattr(cls, name) for name in _CONTRACT)
    return (dataclasses.is_dataclass(cls) or is_named_tuple or is_fitted) and not hasattr(
        cls, "__del__"
    )


def _flatten(value: Any, where: str, arrays: dict[str, Any]) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is np.ndarray or isinstance(value, np.generic | jax.Array):
        return _flatten_array(value, where, arrays)
    if cls in (tuple, list):
        items = [_flatten(item, f"{where}[{n}]", arrays) for n, item in enumerate(value)]
        return {"kind": cls.__name__, "items": items}
    if cls is dict:
        pairs = [
            [_flatten(part, f"{where}[{pair[0]!r}]", arrays) for part in pair]
            for pair in value.items()
        ]
        return {"kind": "dict", "items": pairs}
    if _is_data(cls) and "<locals>" not in cls.__qualname__:
        fields = {n: _flatten(item, f"{where}.{n}", arrays) for n, item in _state(value).items()}
        return {
            "kind": "object",
            "module": cls.__module__,
            "class": cls.__qualname__,
            "fields": fields,
        }
    for name, function in _functions().items():
        if value is function:
            return {"kind": "function", "name": name}
    raise UsageError(
        f"{where} is a {cls.__qualname__}, which cannot be saved without pickle; a fitted model "
        "may hold arrays, numbers, text, tuples, lists, dicts and module-level dataclasses"
    )


def _flatten_array(value: Any, where: str, arrays: dict[str, Any]) -> Any:
    node = {
        "kind": "scalar" if isinstance(value, np.generic) else "numpy",
        "name": str(len(arrays)),
    }
    if isinstance(value, jax.Array):
        node["kind"] = "jax"
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            node |= {"kind": "key", "generator": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
    if value.dtype.kind not in "biufcU":
        raise UsageError(f"{where} is an array of {value.dtype}, which cannot be saved")
    arrays[node["name"]] = np.asarray(value)
    return node


def _state(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    state = {field.name: getattr(value, field.name) for field in declared}
    return state | {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _rebuild(node: Any, archive: Any) -> Any:
    if not isinstance(node, dict):
        return node
    match node["kind"]:
        case "numpy":
            return archive[node["name"]]
        case "scalar":
            return archive[node["name"]][()]
        case "jax":
            return jax.numpy.asarray(archive[node["name"]])
        case "key":
            return jax.random.wrap_key_data(archive[node["name"]], impl=node["generator"])
        case "list":
            return [_rebuild(item, archive) for item in node["items"]]
        case "tuple":
            return tuple(_rebuild(item, archive) for item in node["items"])
        case "dict":
            return {_rebuild(k, archive): _rebuild(v, archive) for k, v in node["items"]}
        case "function":
            return _functions()[node["name"]]
    cls = _find_class(node["module"], node["class"])
    return _instance(cls, {name: _rebuild(item, archive) for name, item in node["fields"].items()})


def _instance(cls: Any, state: dict[str, Any]) -> Any:
    """Made without its constructor. A field that was added since takes its default."""
    if issubclass(cls, tuple):
        needed, defaults = list(cls._fields), cls._field_defaults
    else:
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        needed = [field.name for field in declared]
        defaults = {f.name: f.default for f in declared if f.default is not dataclasses.MISSING}
    gained, lost = set(needed) - set(state), set(state) - set(needed)
    if gained - set(defaults) or (lost and (gained or issubclass(cls, tuple))):
        raise UsageError(
            f"the fields of {cls.__qualname__} have changed since it was saved: "
            f"{', '.join(sorted(gained | lost))}"
        )
    state = defaults | state
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [state[name] for name in needed])
    instance = object.__new__(cls)
    for name, value in state.items():
        if name.startswith("__") or isinstance(getattr(cls, name, None), property):
            raise UsageError(f"{name} is not a field of {cls.__qualname__}")
        object.__setattr__(instance, name, value)
    return instance


def _find_class(module: str, name: str) -> type:
    for modules in _places(module):
        found = {cls for each in modules if (cls := _defined_in(each, name)) is not None}
        if len(found) > 1:
            raise UsageError(f"several modules define a class {name}, and none is {module}")
        if found:
            return found.pop()
    raise UsageError(
        f"it needs the dataclass {name} of {module}; import that module first, or name its file "
        "in plugins="
    )


def _places(module: str) -> Iterator[list[str]]:
    """Where a class may be: in its module, and failing that anywhere in its package."""
    package = module.partition(".")[0]
    if package in LIBRARIES:
        importlib.import_module(package)
    yield [module]
    if package == "latentbench":
        models = importlib.import_module("latentbench.models")
        for ours in pkgutil.walk_packages(models.__path__, "latentbench.models."):
            importlib.import_module(ours.name)
    if package == "latentbench" or package in LIBRARIES:
        yield [name for name in list(sys.modules) if name.partition(".")[0] == package]
    else:  # A script's classes are in __main__ when it runs, and under its name when imported.
        yield [name for name in list(sys.modules) if name == "__main__" or sources.is_users(name)]


def _defined_in(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_own = isinstance(found, type) and found.__module__ == module
    return found if is_own and _is_data(found) else None
