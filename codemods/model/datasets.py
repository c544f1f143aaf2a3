"""What the project's datasets do as they load a sample."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.values import Class, Function
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.tensor_ops import generator_of
from codemods.model.unfollowed import WrittenCall, calls_in, classes_of, code_run, writes_file


def cache_writes(program: Program) -> Iterator[WrittenCall]:
    for cls in classes_of(*(loader.argument("dataset") for loader in program.loaders)):
        yield from (each for each in calls_in(cls, "__getitem__") if writes_file(each, modes="wx"))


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
            return ast.Load not in uses and isinstance(statement, ast.Assign)
    return True


def _moves_on(cls: Class) -> bool:
    nodes = (node for method in code_run(cls, "__getitem__") for node in ast.walk(method.node))
    counts = any(type(node) is ast.AugAssign and type(node.target) is ast.Attribute for node in nodes)
    return counts or any(
        call.name in ("builtins.next", ".__next__", ".readline") for call in calls_in(cls, "__getitem__")
    )


def _draws(cls: Class) -> bool:
    """The ranks' global generators are seeded apart. One of the dataset's own is not."""
    return any(generator_of(call.name) and call.name != ".sample" for call in calls_in(cls, "__getitem__"))
