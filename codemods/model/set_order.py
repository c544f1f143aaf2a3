"""Where set-up takes the order of a set, as for a vocabulary. Each process orders strings in its own way."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.names import SPAWNS
from codemods.index.values import Choice, Const, Made, Object, Op, Value, all_origins, is_op, options, origins
from codemods.model.facts import module_calls
from codemods.model.launch import all_ranks_meet
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.timeline import Timeline
from codemods.model.wholes import LISTINGS

LISTS = ("builtins.list", "builtins.tuple")
_ORDERLESS = ("builtins.any", "builtins.all")
_JOINING = ("union", "intersection", "difference", "symmetric_difference", "copy")
_COMBINING = (
    *("-", "|", "&", "^", "copy.copy", "copy.deepcopy"),
    *(f"{owner}.{name}" for owner in ("", "builtins.set") for name in _JOINING),
)
# The calls that walk a set with no `each`, and where they take it.
_WALKED_AT = {
    **dict.fromkeys((*LISTS, "builtins.dict.fromkeys", "numpy.fromiter", "pandas.Index"), (0,)),
    **{f"collections.{name}": (0,) for name in ("Counter", "deque", "OrderedDict.fromkeys")},
    **{f"itertools.{name}": (0,) for name in ("combinations", "permutations")},
    **dict.fromkeys((".join", "builtins.filter"), (1,)),
    "itertools.product": (0, 1, 2),
}
_HAND_ON = (*LISTS, *_COMBINING, "builtins.set", "builtins.frozenset", ".add", ".update", "each", "item", "+")
# Numbers have one order everywhere.
_GIVE_TEXTS = (
    *(".split", ".rsplit", ".splitlines", ".strip", ".rstrip", ".lower", ".read", ".readlines", "builtins.str"),
    *("os.listdir", "os.path.basename", "os.path.dirname", "os.path.join", "glob.glob"),
)


def set_walks(program: Program) -> list[tuple[ast.expr, Op]]:
    """Each with the expression of its set."""
    return [
        (node, op)
        for node, op, sets in program.derive(_walks)
        if not program.derive(Timeline).is_training(op)
        and all_ranks_meet(program, op.place)
        and not _holds_weights(program, sets)
    ]


def unsorted_texts(program: Program) -> Iterator[tuple[Op, list[Value]]]:
    """Those of `set_walks` over texts that are never sorted, each with the values that have their order."""
    trace, walks = program.trace, {op for _, op in program.derive(set_walks)}
    is_fixed = bool(trace.writes_to(("[]", "PYTHONHASHSEED")) and trace.named(*SPAWNS))  # for children alone
    for _, op, sets in (each for each in program.derive(_walks) if each[1] in walks and not is_fixed):
        sorting = (each.args[0] for each in trace.named(".sort", "builtins.sorted") if each.args)
        held = origins(*_filled(program, sets), stop=lambda each: type(each) is Op and each.name not in _HAND_ON)
        if any(is_op(each, *_GIVE_TEXTS) for each in held):
            yield from [(op, [*sets, *_positions(program, sets)])] * all_origins(sorting).isdisjoint(sets)


def _positions(program: Program, sets: list[Value]) -> Iterator[Op]:
    for op in program.trace.named("builtins.enumerate"):
        if not all_origins(op.args, ends=("builtins.len",)).isdisjoint(sets):
            yield from program.trace.by_node[op.node]


def weight_sets(program: Program) -> list[Made]:
    """The sets whose order a list of weights takes. Rank 0 cannot send that: the others would get copies."""
    walked = (sets for _, _, sets in program.derive(_walks) if _holds_weights(program, sets))
    return [each for each in _parts(*chain(*walked)) if isinstance(each, Made) and _makes_set(each)]


def _walks(program: Program) -> list[tuple[ast.expr, Op, list[Value]]]:
    found = []
    for op in (each for each in program.trace.named("each", *_WALKED_AT) if not module_calls(each.place)):
        for at in _WALKED_AT.get(op.name, (0,)):
            sets = [each for each in options(op.argument(at)) if _is_set(each)]
            node = op.node if op.name == "each" else operand_node(op, at) if sets else None
            if sets and isinstance(node, ast.expr) and not _ignores_order(program, op, node):
                found.append((node, op, sets))
    return found


def _filled(program: Program, sets: list[Value]) -> list[Value]:
    """The sets, and the calls that add to them."""
    parts = set(_parts(*sets))
    return [*sets, *(op for op in program.trace.named(".add", ".update") if not parts.isdisjoint(options(op.args[0])))]


def _holds_weights(program: Program, sets: list[Value]) -> bool:
    held = origins(*_filled(program, sets), ends=("output", "call", "alike"))  # a model's result is no weight
    return any(is_op(each, *LISTINGS) or is_layer(each) or is_parameter(each) for each in held)


def _parts(*sets: Value) -> Iterator[Value]:
    return origins(*sets, stop=lambda each: type(each) is not Choice and not is_op(each, *_COMBINING))


def _is_set(value: Value) -> bool:
    return any(_makes_set(each) or (each is not value and is_op(each, ".keys")) for each in _parts(value))


def _makes_set(value: Value) -> bool:
    if type(value) is not Object:
        return is_op(value, "builtins.set", "builtins.frozenset")
    is_numbers = all(type(each) is Const and type(each.value) is int for each in value.items)
    return isinstance(value.node, ast.SetComp) or (isinstance(value.node, ast.Set) and not is_numbers)


def _ignores_order(program: Program, walk: Op, node: ast.AST) -> bool:
    """As in `sorted(words)`, `sorted(list(words))` or `any(...)`. A `key` may leave ties in the set's order."""
    parents = walk.place.source.parents
    outer = parents[node]
    if isinstance(outer, ast.comprehension):
        return any(op.name in _ORDERLESS for op in program.trace.by_node.get(parents[parents[outer]], ()))
    users = program.trace.by_node.get(outer, ())
    if any(op.name == "builtins.sorted" and "key" not in op.kwargs for op in users):
        return True
    return any(op.name in LISTS for op in users) and _ignores_order(program, walk, outer)
