"""Files that a dataset writes as it loads a sample. We do not follow that code, so this reads its syntax."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.names import canonical
from codemods.index.values import Class, Frame, Function, Lib, Object, options
from codemods.model import file_calls as calls
from codemods.model.program import Program
from codemods.source import Source


def cache_writes(program: Program) -> Iterator[tuple[Source, ast.Call]]:
    datasets = (each for loader in program.loaders for each in options(loader.argument("dataset")))
    for cls in dict.fromkeys(each.cls for each in datasets if type(each) is Object and each.cls):
        for method, call in _calls_for_a_sample(cls):
            if _writes(call, _library_name(call.func, method.scope)):
                yield method.scope.source, call


def _calls_for_a_sample(cls: Class) -> Iterator[tuple[Function, ast.Call]]:
    names = ["__getitem__"]
    for name in names:
        if type(method := cls.member(name)) is not Function or not method.node.args.args:
            continue
        instance = method.node.args.args[0].arg
        for call in (node for node in ast.walk(method.node) if type(node) is ast.Call):
            yield method, call
            if type(call.func) is ast.Attribute and getattr(call.func.value, "id", None) == instance:
                names += {call.func.attr}.difference(names)


def _library_name(node: ast.expr, scope: Frame | None) -> str:
    if type(node) is ast.Attribute:
        return canonical(f"{_library_name(node.value, scope)}.{node.attr}")
    if type(node) is not ast.Name:
        return "?"
    while scope is not None and node.id not in scope.slots:
        scope = scope.outer
    value = scope.slots[node.id] if scope else Lib(f"builtins.{node.id}")
    return value.name if type(value) is Lib else "?"


def _writes(call: ast.Call, name: str) -> bool:
    modes = (*call.args[1:2], *(each.value for each in call.keywords if each.arg == "mode"))
    is_for_writing = any(type(mode) is ast.Constant and str(mode.value)[:1] in "wx" for mode in modes)
    return name in calls.WRITES or (name in calls.OPENS and is_for_writing)
