"""Plain torch code that a migrated project may be given, kept as data in the `*.py.in` files here.

A helper is a top-level function or class. The first line of its docstring identifies it, so that a
copy is known again under any name: that line is unique, and stays as it is once released.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources


@dataclass(frozen=True)
class Helper:
    name: str
    code: str
    summary: str | None
    reads: frozenset[str]
    imports: Mapping[str, str]  # the dotted name behind each name that its file imports


@cache
def catalogue() -> dict[str, Helper]:
    """Every helper, in definition order."""
    return {helper.name: helper for text in _texts() for helper in _helpers_in(text)}


def helper_names() -> frozenset[str]:
    return frozenset(catalogue())


def closure(names: Iterable[str]) -> list[str]:
    """`names` and the helpers that they use, in definition order."""
    helpers = catalogue()
    needed: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in needed:
            needed.add(name)
            pending += helpers[name].reads & helpers.keys()
    return [name for name in helpers if name in needed]


def uses_current_gpu(name: str) -> bool:
    """NCCL puts a barrier and pickled objects there."""
    return _mentions(name, r"current_device|dist\.(barrier|\w+_object)")


def uses_group(name: str) -> bool:
    return _mentions(name, r"\bdist\.")


def _mentions(name: str, pattern: str) -> bool:
    return any(re.search(pattern, catalogue()[each].code) for each in closure([name]))


def recognise(definition: ast.FunctionDef | ast.ClassDef) -> str | None:
    """The helper that a definition in the user's code is a copy of."""
    summary = _summary(definition)
    # The first test spares most projects a parse of the helpers.
    return _by_summary().get(summary) if summary in _first_lines() else None


def imported_names(statement: ast.Import | ast.ImportFrom) -> Iterable[tuple[ast.alias, str, str]]:
    """Each alias of an import, with the name that it binds and the dotted name that this stands for."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            package = "." * statement.level + (f"{statement.module}." if statement.module else "")
            yield alias, alias.asname or alias.name, package + alias.name
        elif alias.asname:
            yield alias, alias.asname, alias.name
        else:
            root = alias.name.partition(".")[0]
            yield alias, root, root


@cache
def _texts() -> list[str]:
    files = sorted((file for file in resources.files(__name__).iterdir() if file.name.endswith(".py.in")), key=str)
    return [file.read_text(encoding="utf-8") for file in files]


@cache
def _first_lines() -> set[str]:
    return {line for text in _texts() for line in re.findall(r'"""(.+?)(?:"""|\n)', text)}


@cache
def _by_summary() -> dict[str | None, str]:
    return {helper.summary: helper.name for helper in catalogue().values() if helper.summary}


def _summary(definition: ast.FunctionDef | ast.ClassDef) -> str | None:
    docstring = ast.get_docstring(definition, clean=False)
    return docstring.strip().partition("\n")[0].rstrip() if docstring else None


def _helpers_in(text: str) -> Iterable[Helper]:
    body, lines = ast.parse(text).body, text.splitlines(keepends=True)
    imports = {
        name: dotted
        for statement in body
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for _, name, dotted in imported_names(statement)
    }
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            reads = frozenset(name.id for name in ast.walk(node) if isinstance(name, ast.Name))
            yield Helper(node.name, "".join(lines[first - 1 : node.end_lineno]), _summary(node), reads, imports)
