"""Functions that a library calls, unfollowed, for one rank alone: to load a sample, or in a step or a backward pass.

The script may call them too, but nothing in them may wait for the other ranks, or ask which rank it is.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.index.libraries import is_third_party
from codemods.index.syntax import enclosing
from codemods.index.values import Bound, Class, Function, Object, Op, Value, inputs, options, reached
from codemods.model.program import Program
from codemods.model.unfollowed import classes_of, code_run, functions_from
from codemods.source import Source

_LOADING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MAY_HOLD = ("torch.utils.data.", "torchvision.", "copy.", ".", "item", "+")


def is_called_aside(program: Program, source: Source, node: ast.AST) -> bool:
    """In any program that runs on several ranks."""
    around = [each for each in enclosing(source, node) if type(each) in (ast.FunctionDef, ast.Lambda)]
    others = (each for each in program.programs if around and source.path in each.trace.modules)
    return any(not each.derive(_nodes).isdisjoint(around) for each in others if each.runs_on_ranks)


def _nodes(program: Program) -> set[ast.AST]:
    return {each.node for each in program.derive(functions_called_aside)}


def functions_called_aside(program: Program) -> list[Function]:
    applied = (op.args[0] for op in program.trace.named("autograd"))
    stepping = classes_of(*(optimizer.value for optimizer in program.optimizers))
    found = [each for cls in applied if type(cls) is Class for each in code_run(cls, "backward")]
    found += [each for cls in stepping for each in code_run(cls, "step")]
    # A dataset may hold its trainer, and have an attribute of the same name as the training method.
    training = {place.frame.function for each in program.backwards for place in each.op.place.stack()}
    return [each for each in dict.fromkeys((*found, *_loading(program))) if each not in training]


def _loading(program: Program) -> list[Function]:
    """With the transforms and readers that a dataset holds, and those methods of theirs that it names."""
    given = (each.argument(name) for each in program.loaders for name in ("dataset", "sampler", "batch_sampler"))
    held = reached(filter(None, given), _held_by)
    classes = classes_of(*held)
    found = [each for value in held if type(value) is Function for each in functions_from(value)]
    found += [each for cls in classes for each in code_run(cls, *_LOADING)]
    nodes = (node for function in found for node in function.nodes) if len(classes) > 1 else ()
    named = {node.attr for node in nodes if type(node) is ast.Attribute} - {"__init__"}
    return found + [each for cls in classes for each in code_run(cls, *named)]


def _held_by(value: Value) -> Iterable[Value]:
    if type(value) is Object:
        return [*value.contents(), *options(value.init)]
    if type(value) is Bound:
        return [value.callee]
    if type(value) is Op:
        may_hold = value.name.startswith(_MAY_HOLD) or is_third_party(value.name)
        return [*inputs(value), *value.slots.values()] if may_hold else ()
    return inputs(value)
