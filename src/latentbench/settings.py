"""A row's settings: defaults < tuned choices < the task's protocol < the variant's own."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import json
import math
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import numpy as np

from latentbench import files, registry
from latentbench.errors import UsageError, unknown

if TYPE_CHECKING:
    from latentbench.task import Task


@dataclass(frozen=True)
class Row:
    """A model, or a variant of it such as `svae[mask=40]`."""

    entry: registry.ModelEntry
    variant: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The same however the settings were ordered or spelt."""
        parts = ",".join(f"{key}={spell(self.variant[key])}" for key in sorted(self.variant))
        return f"{self.entry.name}[{parts}]" if parts else self.entry.name

    def fixed(self, task: Task | None) -> dict[str, Any]:
        """The settings that `tune` may not change."""
        protocol = {} if task is None else task.protocol.get(self.entry.name, {})
        return typed(self.entry, protocol) | dict(self.variant)

    def build(self, task: Task | None, choice: Mapping[str, Any]) -> Any:
        try:
            return self.entry.build(**typed(self.entry, choice) | self.fixed(task))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name}: {error}") from error


def parse_row(text: str) -> Row:
    match = re.fullmatch(r"([^\[]*)(?:\[(.*)\])?", text.strip())
    if match is None:
        raise UsageError(f"write a variant as MODEL[KEY=VALUE,...], not {text!r}")
    models = registry.models()
    if match[1] not in models:
        raise unknown("model", match[1], models)
    # Only a comma before "key=" ends a value, so that tuples and quoted text keep theirs.
    parts = re.findall(r"""(?:"(?:\\.|[^"\\])*"|(?!,\s*\w+\s*=).)+""", match[2] or "")
    variant = dict(_assignment(models[match[1]], part) for part in parts)
    if len(variant) < len(parts):
        raise UsageError(f"{text} names a setting twice")
    return Row(models[match[1]], variant)


def apply_sets(rows: Sequence[Row], sets: Iterable[str]) -> list[Row]:
    """Turn rows into variants by `--set`. Several values of one setting give a row each."""
    values: dict[str, dict[str, list[Any]]] = {}
    for text in sets:
        target, equals, value = text.partition("=")
        model, dot, key = target.rpartition(".")
        if not (dot and equals):
            raise UsageError(f"--set takes MODEL.KEY=VALUE, not {text!r}")
        entry = parse_row(model).entry
        key, parsed = _assignment(entry, f"{key}={value}")
        values.setdefault(entry.name, {}).setdefault(key, []).append(parsed)
    varied = {}
    for row in rows:
        axes = values.get(row.entry.name, {})
        for choice in itertools.product(*axes.values()):
            new = Row(row.entry, {**row.variant, **dict(zip(axes, choice, strict=True))})
            varied[new.name] = new
    return list(varied.values())


def defaults(entry: registry.ModelEntry) -> dict[str, Any]:
    return of(entry.build())


def of(model: Any) -> dict[str, Any]:
    return {f.name: getattr(model, f.name) for f in dataclasses.fields(model) if f.init}


def typed(entry: registry.ModelEntry, values: Mapping[str, Any]) -> dict[str, Any]:
    """Values converted to their settings' types. Text is read as on the command line."""
    converted = {}
    for key, value in values.items():
        annotation = _annotation(entry, key)
        try:
            converted[key] = _convert(value, annotation)
        except ValueError:
            wanted = annotation.__name__ if type(annotation) is type else str(annotation)
            raise UsageError(
                f"{entry.name}.{key} takes {wanted.replace('typing.', '')}, not {value!r}"
            ) from None
    return converted


def spell(value: Any) -> str:
    """A value as the command line reads it."""
    if isinstance(value, str):
        return value if re.fullmatch(r"[\w.+/-]+", value) else json.dumps(value, ensure_ascii=False)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0").replace(", ", ",")


def _assignment(entry: registry.ModelEntry, text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UsageError(f"write a setting of {entry.name} as KEY=VALUE, not {text!r}")
    return key, typed(entry, {key: value})[key]


def _annotation(entry: registry.ModelEntry, key: str) -> Any:
    known = {field.name for field in dataclasses.fields(entry.build) if field.init}
    if key not in known:
        raise unknown(f"{entry.name} setting", key, known)
    try:
        return typing.get_type_hints(entry.build)[key]
    except NameError:  # Annotations that only a type checker can resolve.
        default = defaults(entry)[key]
        return Any if default is None else type(default)


def _literal(value: Any) -> Any:
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    words = {"true": True, "false": False, "none": None, "inf": math.inf}
    try:
        return words[value.lower()] if value.lower() in words else ast.literal_eval(value)
    except SyntaxError, ValueError:
        return value


def _convert(given: Any, annotation: Any) -> Any:
    annotation = getattr(annotation, "__value__", annotation)
    value, origin, options = _literal(given), get_origin(annotation), get_args(annotation)
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if origin in (types.UnionType, typing.Union):
        for option in sorted(options, key=lambda option: option is str):
            try:
                return _convert(given, option)
            except ValueError:
                continue
    elif origin is Literal:
        for option in options:
            if option == given or (option == value and type(option) is type(value)):
                return option
    elif (origin or annotation) in (tuple, list, Sequence):
        items = list(value) if isinstance(value, tuple | list) else [value]
        each = origin is not tuple or options[-1:] == (...,)
        kinds = [options[0] if options else Any] * len(items) if each else options
        converted = [_convert(item, kind) for item, kind in zip(items, kinds, strict=True)]
        return converted if (origin or annotation) is list else tuple(converted)
    elif annotation is float:
        if number and not math.isnan(value):
            return float(value)
    elif annotation is int:
        if number and float(value).is_integer():
            return int(value)
    elif annotation is str:
        if isinstance(given, str):
            return value if isinstance(value, str) else given
    elif annotation is Any or isinstance(value, origin or annotation):
        return value
    raise ValueError


def shipped_folder() -> Path:
    return files.package_folder("latentbench.benchmarks") / "settings"


def choices_file(folder: Path, task: str) -> Path:
    return folder / f"{files.safe_name(task)}.toml"


def read_choices(path: Path) -> dict[str, Any]:
    """A task's tuned choices: a table for each row, with its `settings` and its `search`."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the tuned settings in {path}: {error}") from error
    for name, table in tables.items():
        if not isinstance(table, dict) or not isinstance(table.get("settings"), dict):
            raise UsageError(f"{path} needs a table [{name}.settings]")
    return tables


def tuned_choice(row: Row, task: str, folder: Path) -> dict[str, Any] | None:
    """The user's choice before the shipped one; a variant's own before its base model's."""
    for name in (row.name, row.entry.name):
        for path in (choices_file(folder, task), choices_file(shipped_folder(), task)):
            if table := read_choices(path).get(name):
                try:
                    return typed(row.entry, table["settings"])
                except UsageError as error:
                    raise UsageError(f"{path}: {error}. Tune {name} again") from error
    return None
