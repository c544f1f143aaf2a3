"""What the project's datasets do as they load a sample."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.libraries import is_third_party
from codemods.index.values import Class, Const, Function, Op, Value, members, options, reached
from codemods.model import file_calls
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.tensor_ops import generator_of
from codemods.model.unfollowed import WrittenCall, calls_in, classes_of, code_run, writes_file

_READS = (*file_calls.READS, *file_calls.LOADS, *file_calls.OPENS)


def cache_writes(program: Program) -> Iterator[WrittenCall]:
    for cls in classes_of(*(loader.argument("dataset") for loader in program.loaders)):
        yield from (each for each in calls_in(cls, "__getitem__") if writes_file(each, modes="wx"))


def paths_read(loader: Loader) -> list[Value]:
    """If its datasets read files as they load, the texts, attributes and globals that they may find them by."""
    found: list[Value] = []
    for dataset in reached(options(loader.argument("dataset")), _datasets_in):
        for cls in filter(_reads_files, classes_of(dataset)):
            for function in code_run(cls, "__getitem__"):
                for node in function.nodes:
                    found += options(_named(node, dataset, function))
    return list(dict.fromkeys(members(found, depth=2)))


def _named(node: ast.AST, dataset: Value, function: Function) -> Value | None:
    match node:
        case ast.Constant(str() as text):
            return Const(text)
        case ast.Attribute(ast.Name(), name):
            return dataset.slots.get(name)
        case ast.Name(name):
            return function.scope.slots.get(name)
    return None


def _datasets_in(value: Value) -> list[Value]:
    return members(value.args[:1], depth=1) if type(value) is Op and value.name.startswith("torch.utils.data.") else []


def _reads_files(cls: Class) -> bool:
    return any(each.name in _READS or is_third_party(each.name) for each in calls_in(cls, "__getitem__"))


def keeps_own_order(loader: Loader) -> bool:
    """Whether the dataset gives its next sample whatever the index, and so the same ones on every rank."""
    classes = classes_of(loader.argument("dataset"))
    return any(_ignores_index(cls) and (_moves_on(cls) or not _draws(cls)) for cls in classes)


def _ignores_index(cls: Class) -> bool:
    method = cls.member("__getitem__")
    if type(method) is not Function or len(method.node.args.args) != 2 or not isinstance(method.node, ast.FunctionDef):
        return False
    index = method.node.args.args[1].arg
    for statement in method.node.body:
        if uses := {type(node.ctx) for node in ast.walk(statement) if type(node) is ast.Name and node.id == index}:
            return ast.Load not in uses and isinstance(statement, (ast.Assign, ast.AnnAssign))
    return True


def _moves_on(cls: Class) -> bool:
    nodes = (node for method in code_run(cls, "__getitem__") for node in method.nodes)
    counts = any(type(node) is ast.AugAssign and type(node.target) is ast.Attribute for node in nodes)
    return counts or any(
        call.name in ("builtins.next", ".__next__", ".readline") for call in calls_in(cls, "__getitem__")
    )


def _draws(cls: Class) -> bool:
    """The ranks' global generators are seeded apart. One of the dataset's own is not."""
    return any(generator_of(call.name) and call.name != ".sample" for call in calls_in(cls, "__getitem__"))
