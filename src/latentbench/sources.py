"""The source files behind a module: finding them, digesting them, and importing them elsewhere.

Workers import from the very text that was digested. A cell's code therefore matches its
fingerprint even if a file is edited during the run, and workers need no shared disk.
"""

import ast
import functools
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

#: Code that a model or task may import, but on which no score depends.
_BYSTANDERS = tuple(
    f"latentbench.{name}."
    for name in (
        "cli",
        "declarations",
        "errors",
        "options",
        "records",
        "registry",
        "report",
        "runner",
    )
)
#: The attributes by which a task speaks to the report.
_FOR_THE_REPORT = ("claims", "figures", "published")


@dataclass(frozen=True)
class Source:
    text: str
    file: str
    #: Where a package's submodules are; None for a plain module.
    folders: tuple[str, ...] | None


def imported_by(roots: Iterable[str]) -> dict[str, Source]:
    """These modules and all that they import, at any depth, apart from installed libraries."""
    queue = list(roots)
    own = {"latentbench", *(root.partition(".")[0] for root in queue if _registers(root))}
    found: dict[str, Source] = {}
    seen = set()
    while queue:
        name = queue.pop()
        if name in seen or f"{name}.".startswith(_BYSTANDERS):
            continue
        seen.add(name)
        parent, top = name.rpartition(".")[0], name.partition(".")[0]
        if name == "latentbench":
            queue.append("latentbench.contract")
        elif (top in own or is_users(top)) and (source := read(name)):
            found[name] = source
            queue += [parent] if parent else []
            package = parent if source.folders is None else name
            for relative in _analyse(source.text, source.file)[1]:
                if package or not relative.startswith("."):
                    queue.append(importlib.util.resolve_name(relative, package))
    return found


def digest(source: Source) -> str:
    """A digest that comments, docstrings, layout and the version of Python do not change."""
    return _analyse(source.text, source.file)[0]


def manifest(code: Mapping[str, Source]) -> dict[str, str]:
    """Short digests, by module for the package's own code and by file for anyone else's."""
    return {
        name if name.startswith("latentbench.") else source.file: digest(source)[:12]
        for name, source in sorted(code.items())
        if source.text
    }


def digest_now(entry: str) -> str | None:
    """What `manifest` would hold for one of its keys today; None if that code is not here."""
    source = _from_file(entry, None) if entry.endswith(".py") else read(entry)
    return None if source is None else digest(source)[:12]


def is_users(module: str) -> bool:
    """Whether a module is neither ours, nor Python's, nor that of an installed library."""
    top = module.partition(".")[0]
    spec = _spec(top) if top != "latentbench" else None
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return any(not is_installed(str(place)) for place in places)


def is_importable(module: str) -> bool:
    """False for a notebook, a script, and any other module with no source file to import."""
    return _spec(module) is not None


@functools.cache
def is_installed(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(
        path.is_relative_to(Path(library).resolve()) for library in libraries
    )


def _registers(module: str) -> bool:
    """Whether a model or task comes from this module, which makes even an installed one count."""
    from latentbench import registry

    classes = [*registry.TASKS.values(), *(entry.build for entry in registry.MODELS.values())]
    return any(cls.__module__ == module for cls in classes)


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    if name == "__main__":
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    # Asking importlib about a submodule would run its package, which may be slow on purpose.
    package = _spec(parent)
    if package is None or package.submodule_search_locations is None:
        return None
    if parent in sys.modules:
        return importlib.util.find_spec(name)
    last = name.rpartition(".")[2]
    return importlib.machinery.PathFinder.find_spec(last, list(package.submodule_search_locations))


def read(name: str) -> Source | None:
    spec = _spec(name)
    if spec is None:
        return None
    locations = spec.submodule_search_locations
    folders = None if locations is None else tuple(locations)
    if spec.origin is None:
        return Source("", name, folders)
    return _from_file(spec.origin, folders)


def _from_file(file: str, folders: tuple[str, ...] | None) -> Source | None:
    if not file.endswith(".py") or not Path(file).is_file():
        return None
    return Source(importlib.util.decode_source(Path(file).read_bytes()), file, folders)


@functools.cache
def _analyse(text: str, file: str) -> tuple[str, tuple[str, ...]]:
    """A file's digest, and every name that it may import as a module."""
    imports: list[str] = []
    declares = "latentbench.declarations" in text

    def tokens(node: Any) -> Iterator[str]:
        match node:
            case ast.Module() | ast.ClassDef() if declares:
                node.body = [part for part in node.body if not _for_the_report(part)]
            case ast.Expr(value=ast.Constant(value=str())):
                return
            case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                yield from tokens(node.orelse)
                return
            case ast.Constant():
                yield repr(node.value)
                return
            case ast.Import():
                imports.extend(alias.name for alias in node.names)
            case ast.ImportFrom():
                base = "." * node.level + (node.module or "")
                prefix = f"{base}." if node.module else base
                imports.extend([base, *(prefix + alias.name for alias in node.names)])
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                imports.append(name)
        if isinstance(node, ast.AST):
            yield type(node).__name__
            for field, value in ast.iter_fields(node):
                if inner := " ".join(tokens(value)) if value is not None else "":
                    yield f"{field}({inner})"
        elif isinstance(node, list):
            for item in node:
                yield from tokens(item)
        else:
            yield repr(node)

    try:
        text = " ".join(tokens(ast.parse(text, file)))
    except SyntaxError:
        # A file that is imported late; the cell that reaches it fails with the traceback.
        imports.clear()
    return hashlib.sha256(text.encode()).hexdigest(), tuple(imports)


def _for_the_report(node: Any) -> bool:
    """Whether this is a task's declaration of claims or figures, or a function that draws one."""
    match node:
        case ast.ImportFrom(module="latentbench.declarations"):
            return True
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in _FOR_THE_REPORT
        case ast.FunctionDef(args=ast.arguments(args=arguments)):
            return any(getattr(each.annotation, "id", "") == "Canvas" for each in arguments)
    return False


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports modules from the text that a worker was sent."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def add(self, sources: Mapping[str, Source]) -> None:
        self.sources.update(sources)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (source := self.sources.get(fullname)) is None:
            return None
        folders = None if source.folders is None else list(source.folders)
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=source.file)
        spec.submodule_search_locations, spec.has_location = folders, True
        return spec

    def get_source(self, fullname: str) -> str:
        return self.sources[fullname].text

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        exec(compile(source.text, source.file, "exec", dont_inherit=True), vars(module))
