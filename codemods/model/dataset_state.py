"""What a dataset, or a transform of its, carries from one sample to the next. Each rank now loads only a part."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.syntax import last_name, unannotated
from codemods.index.values import Function, Object, Op, Value, members, reached
from codemods.model.data import Data
from codemods.model.program import Program
from codemods.model.shaping import read_for_samples
from codemods.model.unfollowed import code_run
from codemods.source import Source

_HOLDERS = ("torch.utils.data.", "torchvision.")
_REORDERS = ("reverse", "rotate", "pop", "popleft")


def loading_code(program: Program) -> list[list[Function]]:
    """What runs for each sample: a list for each of the project's training datasets and transforms."""
    parts = reached(program.derive(Data).training_datasets, _parts)
    classes = dict.fromkeys(each.cls for each in parts if type(each) is Object and each.cls)
    return [code_run(cls, "__getitem__", "__call__") for cls in classes]


def carried_state(program: Program) -> Iterator[tuple[Source, ast.AST]]:
    for code in program.derive(loading_code):
        methods = [each for each in code if each.owner and each.node.args.args]
        nodes = [(each, node) for each in methods for node in each.nodes]
        fresh = {name for each, node in nodes if (name := _started_afresh(node, each))}
        for method, node in nodes:
            if (name := _advanced(node, method)) and name not in fresh:
                yield method.scope.source, node


def _parts(value: Value) -> list[Value]:
    if type(value) is Object and value.cls:
        return members([*read_for_samples(value), *(value.init.args if value.init else ())], depth=1)
    is_holder = type(value) is Op and value.name.startswith(_HOLDERS)
    return members([*value.args, *value.kwargs.values()], depth=1) if type(value) is Op and is_holder else []


def _own(node: ast.AST, method: Function) -> str | None:
    """The `order` of `self.order`."""
    match node:
        case ast.Attribute(ast.Name(owner), name) if owner == method.node.args.args[0].arg:
            return name
    return None


def _reads(node: ast.AST, name: str | None, method: Function) -> bool:
    return name is not None and any(_own(each, method) == name for each in ast.walk(node))


def _is_tested(statement: ast.AST, method: Function) -> bool:
    return method.scope.source.parents[statement] is not method.node


def _started_afresh(node: ast.AST, method: Function) -> str | None:
    """An attribute that serves one sample alone."""
    match unannotated(node):
        case ast.Assign([target], value) if (name := _own(target, method)) and not _is_tested(node, method):
            return None if _reads(value, name, method) else name
    return None


def _advanced(node: ast.AST, method: Function) -> str | None:
    """An attribute that this counts up, reorders or numbers new keys in. A cache gives the same on every rank."""
    match unannotated(node):
        case ast.AugAssign(ast.Subscript(target) | target):
            return _own(target, method)
        case ast.Assign([target], ast.Call(maker)) if last_name(maker) in ("permutation", "randperm"):
            return _own(target, method)
        case ast.Assign([ast.Attribute() as target], ast.BinOp() as value):
            return name if _reads(value, name := _own(target, method), method) else None
        case ast.Assign([ast.Subscript(table)], ast.Call(ast.Name("len"), [counted])) | ast.Call(
            ast.Attribute(table, "setdefault"), [_, ast.Call(ast.Name("len"), [counted])]
        ):
            return name if (name := _own(table, method)) == _own(counted, method) else None
        case ast.Call(shuffle, [target]) if last_name(shuffle) == "shuffle":
            return _own(target, method)
        case ast.Call(ast.Attribute(target, change), []) if change in _REORDERS:
            return _own(target, method)
    return None
