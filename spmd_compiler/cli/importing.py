"""Runs the user's file or module, with the imports that it has in its own project."""

import ast
import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from spmd_compiler import package
from spmd_compiler.errors import SpmdError
from spmd_compiler.torch_private import dynamo

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_runs = itertools.count()
_imported: list[str] = []  # the user's modules that the last run has imported


def split_source(text: str, expression: str | None) -> tuple[str, str | None]:
    """Part `file.py:Net(3)` into the file or module, and the expression that builds the model."""
    match = re.fullmatch(r"(.*?\.py):+(.*)", text, re.DOTALL) or re.fullmatch(r"([^:]+):+(.*)", text, re.DOTALL)
    if not match or os.path.exists(text):
        return text, expression
    if expression and match[2]:
        raise SpmdError(f"The model is both {match[2]!r} and --model {expression!r}. Give only one of them.")
    return match[1], match[2].strip() or expression


def run(source: str) -> ModuleType:
    """Import a file or a dotted name afresh, with the user's modules that it imports. Its main guard holds."""
    # An earlier run may have left them with tensors that have no values.
    dynamo.forget_modules(_imported)
    while _imported:
        sys.modules.pop(_imported.pop(), None)
    importlib.invalidate_caches()
    path, before = Path(source).expanduser(), set(sys.modules)
    path = path / "__init__.py" if (path / "__init__.py").is_file() else path
    arguments, sys.argv = sys.argv, [source]
    folders = _folders_of(path.resolve()) if path.is_file() else _projects(Path.cwd())
    try:
        return _run_file(path.resolve(), folders) if path.is_file() else _run_module(source, folders)
    finally:
        sys.argv = arguments
        _imported.extend(name for name in sys.modules.keys() - before if _lies_in(name, folders))


def _run_module(name: str, folders: Sequence[Path]) -> ModuleType:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise SpmdError(f"There is no file {name!r}.")
    sys.path[:0] = map(str, folders)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        holder, _, last = name.rpartition(".")
        remedy = f"For a name in a module, write {holder}:{last}." if holder in sys.modules else "Give the file's path."
        raise SpmdError(f"There is no file or module {name!r}. {remedy}") from None


def _run_file(path: Path, folders: Sequence[Path]) -> ModuleType:
    """Import a file as a part of its package if it needs that, and otherwise as a script beside its siblings."""
    top = _top_package(path)
    sys.path.insert(0, str((top or path).parent))
    sys.path.extend(map(str, folders))  # last, where a `types.py` or `random.py` of the package hides nothing
    parts = (_package_name(top), *path.relative_to(top).with_suffix("").parts) if top else ()
    if top and path.suffix == ".py" and "." not in "".join(parts):
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # A script's name may be that of another module.
    name = ".".join([*parts[:-1], f"_spmd_model_file_{next(_runs)}"])
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _package_name(top: Path) -> str:
    """Return a name that imports this folder: its own, unless that is taken or has a dot."""
    name = top.name
    if "." not in name:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        places = getattr(sys.modules.get(name), "__path__", None) or (spec and spec.submodule_search_locations) or ()
        if any(Path(each).resolve() == top for each in places):
            return name
    # Without an `__init__.py`, the folder also loses to an installed package.
    if "." in name or name in sys.modules or name in sys.stdlib_module_names:
        name = f"_spmd_package_{next(_runs)}"
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(top)]
    if (initializer := top / "__init__.py").is_file():
        spec = importlib.util.spec_from_file_location(name, initializer)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    return name


def _top_package(path: Path) -> Path | None:
    """Return the outermost folder that the file's imports treat as a package, or None if it is a plain script."""
    folders = [each for each in path.parents if each.name]
    depth = _depth(path, folders)
    if not depth:
        return None
    depth = max(depth, *(_depth(each, folders) for each in (path, *path.parent.glob("*.py"))))
    while depth < len(folders) and (folders[depth] / "__init__.py").is_file():
        depth += 1
    return folders[depth - 1]


def _depth(path: Path, folders: Sequence[Path]) -> int:
    """Count the folders above a file that its own imports reach: by leading dots, or by name."""
    depths = [0]
    for level, name in _imports(path):
        head, inner, *_ = *name.split("."), ""
        named = [(at, each) for at, each in enumerate(folders, 1) if each.name == head]
        # A folder's name is not enough: a project's is often that of a module in it, or of a library that it uses.
        found = [at for at, each in named if inner and ((each / inner).is_dir() or (each / f"{inner}.py").is_file())]
        if not (path.parent / f"{head}.py").is_file():
            found += [at for at, each in named if (each / "__init__.py").is_file()]
        depths.append(level or min(found, default=0))
    return min(max(depths), len(folders))


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the leading dots and the dotted name of all that a file imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # an import of it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module}.{each.name}") for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((0, each.name) for each in node.names)


def _folders_of(path: Path) -> list[Path]:
    """List where a file's imports may lie: beside it, beside its package, in its project, or in the current folder."""
    top = _top_package(path)
    root = top.parent if top else next(each for each in path.parents if not (each / "__init__.py").is_file())
    return list(dict.fromkeys([path.parent, root, *_projects(path.parent)[1:], *_projects(Path.cwd())]))


def _projects(folder: Path) -> list[Path]:
    """List a folder, the project that it lies in, and their `src` folders."""
    marked = (each for each in (folder, *folder.parents) if any((each / name).exists() for name in PROJECT_FILES))
    return [each for root in (folder, *itertools.islice(marked, 1)) for each in (root, root / "src") if each.is_dir()]


def _lies_in(name: str, folders: Sequence[Path]) -> bool:
    """Tell whether a module was found in one of these folders, and so is neither installed nor ours."""
    head = name.partition(".")[0]
    known = getattr(sys.modules.get(head), "__dict__", {})
    places = [known["__file__"]] if known.get("__file__") else list(known.get("__path__", ()))
    is_python = str(getattr(sys.modules[name], "__dict__", {}).get("__file__") or ".py").endswith(".py")
    own = {folder / each for folder in folders for each in (head, f"{head}.py", f"{head}/__init__.py")}
    return is_python and any(Path(each) in own and not package.is_ours(each) for each in places)
