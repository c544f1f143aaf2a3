"""Where set-up takes the order of a set, as for a vocabulary. Each process orders strings in its own way."""

from __future__ import annotations

import ast

from codemods.index.gradients import is_layer
from codemods.index.syntax import argument_node
from codemods.index.values import Choice, Const, Object, Op, Value, is_op, options, origins
from codemods.model.facts import module_calls
from codemods.model.launch import all_ranks_meet
from codemods.model.program import Program
from codemods.model.timeline import Timeline
from codemods.model.wholes import LISTINGS

LISTS = ("builtins.list", "builtins.tuple")
_COMBINING = ("-", "|", "&", "^", ".union", ".intersection", ".difference", ".symmetric_difference", ".copy")


def set_walks(program: Program) -> list[tuple[ast.expr, Op]]:
    """Each with the expression of its set."""
    found = []
    for op in program.trace.named("each", ".join", *LISTS):
        sets = [each for each in options(op.argument(int(op.name == ".join"))) if _is_set(each)]
        node = op.node if op.name == "each" else argument_node(op.node, 0)
        if not sets or not isinstance(node, ast.expr) or module_calls(op.place):
            continue
        is_in_setup = not program.derive(Timeline).is_training(op) and all_ranks_meet(program, op.place)
        holds_weights = any(is_op(each, *LISTINGS) or is_layer(each) for each in origins(*sets))
        if is_in_setup and not holds_weights and not _is_sorted(program, op, node):
            found.append((node, op))
    return found


def _is_set(value: Value) -> bool:
    def is_end(each: Value) -> bool:
        return type(each) is not Choice and not is_op(each, *_COMBINING)

    return any(_makes_set(each) or (each is not value and is_op(each, ".keys")) for each in origins(value, stop=is_end))


def _makes_set(value: Value) -> bool:
    if type(value) is not Object:
        return is_op(value, "builtins.set", "builtins.frozenset")
    is_numbers = all(type(each) is Const and type(each.value) is int for each in value.items)
    return isinstance(value.node, ast.SetComp) or (isinstance(value.node, ast.Set) and not is_numbers)


def _is_sorted(program: Program, walk: Op, node: ast.AST) -> bool:
    """As in `sorted(words)` or `sorted(list(words))`. A `key` may leave ties in the set's order."""
    outer = walk.place.source.parents[node]
    users = program.trace.by_node.get(outer, ())
    if any(op.name == "builtins.sorted" and "key" not in op.kwargs for op in users):
        return True
    return any(op.name in LISTS for op in users) and _is_sorted(program, walk, outer)
