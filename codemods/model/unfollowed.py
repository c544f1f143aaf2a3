"""Reads the syntax of methods that a library calls and we do not follow: `__getitem__`, `step`, `backward`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.index.names import canonical
from codemods.index.values import Class, Frame, Function, Lib, Object, Value, options
from codemods.source import Source


class WrittenCall(NamedTuple):
    """`name` is as an op's would be."""

    source: Source
    node: ast.Call
    name: str


def classes_of(*values: Value | None) -> list[Class]:
    instances = (each for value in values for each in options(value))
    return list(dict.fromkeys(each.cls for each in instances if type(each) is Object and each.cls))


def methods_run(cls: Class, first: str) -> Iterator[Function]:
    """A method, and those that it calls on its instance."""
    names = [first]
    for name in names:
        if type(method := cls.member(name)) is Function and method.node.args.args:
            yield method
            instance = method.node.args.args[0].arg
            members = (node for node in ast.walk(method.node) if type(node) is ast.Attribute)
            names += sorted({node.attr for node in members if getattr(node.value, "id", None) == instance} - {*names})


def calls_in(cls: Class, first: str) -> Iterator[WrittenCall]:
    for method in methods_run(cls, first):
        for node in ast.walk(method.node):
            if type(node) is ast.Call:
                name = _library_name(node.func, method.scope) or f".{getattr(node.func, 'attr', '')}"
                yield WrittenCall(method.scope.source, node, name)


def names_read(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if type(each) is ast.Name and type(each.ctx) is ast.Load}


def _library_name(node: ast.expr, scope: Frame | None) -> str | None:
    if type(node) is ast.Attribute:
        owner = _library_name(node.value, scope)
        return owner and canonical(f"{owner}.{node.attr}")
    if type(node) is not ast.Name:
        return None
    while scope is not None and node.id not in scope.slots:
        scope = scope.outer
    if scope is None:
        return f"builtins.{node.id}" if node.id in ("open", "next") else None
    return value.name if type(value := scope.slots[node.id]) is Lib else None
