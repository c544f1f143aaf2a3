"""Reads the syntax of methods that a library calls and we do not follow: `__getitem__`, `step`, `backward`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.index.names import canonical
from codemods.index.outline import assigned_slots
from codemods.index.values import Choice, Class, Frame, Function, Lib, Object, Op, Package, Value, options
from codemods.model import file_calls
from codemods.source import Source

_NAMING = frozenset({ast.Name, ast.Attribute, ast.Call})


class WrittenCall(NamedTuple):
    """`name` is as an op's would be."""

    source: Source
    node: ast.Call
    name: str


def classes_of(*values: Value | None) -> list[Class]:
    instances = (each for value in values for each in options(value))
    return list(dict.fromkeys(each.cls for each in instances if type(each) is Object and each.cls))


def code_run(cls: Class, *first: str) -> list[Function]:
    """Some methods, then the methods of their instance and the project's functions that they name, to any depth."""
    return _named_from([each for each in map(cls.member, first) if type(each) is Function], cls)


def _named_from(found: list[Function], cls: Class | None) -> list[Function]:
    for function in found:
        for node in (each for each in function.nodes if type(each) in _NAMING):
            if type(named := _named_by(node, function, cls)) is Function and named not in found:
                found.append(named)
    return found


def calls_in(cls: Class, first: str) -> Iterator[WrittenCall]:
    return calls_of(code_run(cls, first))


def functions_from(function: Function) -> list[Function]:
    return _named_from([function], function.owner)


def calls_from(function: Function) -> Iterator[WrittenCall]:
    return calls_of(functions_from(function))


def calls_of(functions: list[Function]) -> Iterator[WrittenCall]:
    for function in functions:
        for node in function.nodes:
            if type(node) is ast.Call:
                name = _library_name(node.func, function.scope) or f".{getattr(node.func, 'attr', '')}"
                yield WrittenCall(function.scope.source, node, name)


def writes_file(call: WrittenCall, modes: str) -> bool:
    """`modes` has the first letters of those of `open` that count."""
    if call.name not in file_calls.OPENS:
        return call.name in file_calls.WRITES and not call.name.startswith(".")
    given = (*call.node.args[1:2], *(each.value for each in call.node.keywords if each.arg == "mode"))
    return any(type(mode) is ast.Constant and str(mode.value).startswith(tuple(modes)) for mode in given)


def names_read(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if type(each) is ast.Name and type(each.ctx) is ast.Load}


def values_read(function: Function) -> list[Value]:
    """Its defaults, and what its free names stand for, each with as many attributes as follow it."""
    nodes = function.nodes
    own = {each.arg for each in nodes if type(each) is ast.arg}
    own |= {each.id for each in nodes if type(each) is ast.Name and type(each.ctx) is not ast.Load}
    owners = {each.value for each in nodes if type(each) is ast.Attribute}
    outermost = (each for each in nodes if isinstance(each, (ast.Name, ast.Attribute)) and each not in owners)
    found = (_value_of(each, function.scope, own) for each in outermost)
    return [*function.defaults.values(), *filter(None, found)]


def _value_of(node: ast.expr, scope: Frame, own: set[str]) -> Value | None:
    if type(node) is not ast.Attribute:
        return _variable(node.id, scope) if type(node) is ast.Name and node.id not in own else None
    owner = _value_of(node.value, scope, own)
    if type(owner) is Lib:
        return Lib(canonical(f"{owner.name}.{node.attr}"))
    holder = owner.frame if type(owner) is Package else owner
    if holder is None or node.attr in holder.slots:
        return holder and holder.slots[node.attr]
    return holder if type(holder) in (Op, Choice) and not assigned_slots(holder, {}) else None  # as for `loss.item`


def _named_by(node: ast.AST, function: Function, cls: Class | None) -> Value | None:
    """What an expression in `function` stands for, with `cls` in place of its instance."""
    lineage = cls.lineage if cls else []
    match node:
        case ast.Name(name, ast.Load()):
            is_instance = function.owner in lineage and any(each.arg == name for each in function.node.args.args[:1])
            return cls if is_instance else _variable(name, function.scope)
        case ast.Call(ast.Name("type"), [instance]) | ast.Attribute(instance, "__class__"):
            return _named_by(instance, function, cls)
        case ast.Attribute(ast.Call(ast.Name("super")), name) if function.owner in lineage:
            above = lineage[lineage.index(function.owner) + 1 :]
            return next((each.slots[name] for each in above if name in each.slots), None)
        case ast.Attribute(written, name):
            owner = _named_by(written, function, cls)
            if type(owner) is Package and owner.frame:
                return owner.frame.slots.get(name)
            return owner.member(name) if type(owner) is Class else None
    return None


def _variable(name: str, scope: Frame | None) -> Value | None:
    scope = scope and scope.scope_of(name)
    return scope and scope.slots[name]


def _library_name(node: ast.expr, scope: Frame) -> str | None:
    if type(node) is ast.Attribute:
        owner = _library_name(node.value, scope)
        return owner and canonical(f"{owner}.{node.attr}")
    if type(node) is not ast.Name:
        return None
    if (value := _variable(node.id, scope)) is None:
        return f"builtins.{node.id}" if node.id in ("open", "next", "hash") else None
    return value.name if type(value) is Lib else None
