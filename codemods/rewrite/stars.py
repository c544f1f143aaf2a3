"""The names that `import *` may take from the code that we add, as `from math import *` takes `dist`."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator

from codemods.blocks import statements
from codemods.helpers import imported_names
from codemods.index.modules import Project
from codemods.index.syntax import assigned_names
from codemods.source import Source

_FROM_STANDARD = {"math": ["dist"], "random": ["random"], "copy": ["copy"], "shutil": ["copy"], "os": ["open"]}
# All that numpy and torch take between them. Any other library may pass those on.
_FROM_LIBRARIES = [
    *("all", "any", "bool", "copy", "dist", "divmod", "float"),
    *("int", "max", "min", "random", "range", "sum"),
]
_HARMLESS = ("apex", "torch.", "torchvision")


def starred_names(project: Project, source: Source, home: str) -> set[str]:
    """`home` is the folder of the entry script."""
    found: set[str] = set()
    importers = [source]
    for importer in importers:
        for star in (each for each in importer.imports if type(each) is ast.ImportFrom and each.names[0].name == "*"):
            name = star.module or ""
            chain = project.locate(name, star.level, importer.path, home)
            if not chain:
                found.update(_from_outside(name))
            elif chain[-1].file and (module := project.source(chain[-1].file)) and module not in importers:
                importers.append(module)
                found.update(_own_meanings(module))
    return found


def _from_outside(module: str) -> list[str]:
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_HARMLESS):
        return _FROM_STANDARD.get(module, [])
    return _FROM_LIBRARIES


def _own_meanings(module: Source) -> Iterator[str]:
    """Its global names, but for those that mean what they would in our code."""
    for statement in statements(module.tree.body, into_scopes=False):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            bound = ((name, dotted) for _, name, dotted in imported_names(statement))
            yield from (name for name, dotted in bound if not _is_usual(name, dotted))
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
    yield from assigned_names(module.tree.body)


def _is_usual(name: str, dotted: str) -> bool:
    is_class = name[0].isupper() and dotted.startswith("torch.") and dotted.endswith(name)
    return name == dotted or is_class or (name, dotted) in (("dist", "torch.distributed"), ("nn", "torch.nn"))
