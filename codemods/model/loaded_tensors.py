"""Whether it matters where `torch.load` leaves its tensors. `load_state_dict` copies them to the right device."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache

from codemods.index.libraries import is_third_party
from codemods.index.memory import NONE
from codemods.index.names import READS
from codemods.index.objects import is_module
from codemods.index.settings import holds_settings
from codemods.index.syntax import argument_node
from codemods.index.values import Lib, Object, Op, Value, is_op, operands, options, origins, root_of
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.ranks import always_with

_TAKES_A_PART = READS | {"each", ".pop"}
_GIVES_NO_TENSOR = frozenset(
    {".item", ".numpy", ".tolist", ".size", ".keys", "format", ".format", "in", "not in", "is", "is not"}
    | {f"builtins.{name}" for name in ("int", "float", "str", "len", "range", "print", "isinstance")}
)
_TAKES_ANY_DEVICE = ("load_state_dict", ".copy_", ".update", ".add_scalar", "torch.save")


def lands_where_saved(load: Op) -> bool:
    """Whether its `map_location` may be absent, `None`, or a table that leaves GPU 0 out."""
    given = load.argument(1, "map_location")
    written = argument_node(load.node, 1, "map_location")
    if isinstance(written, ast.BoolOp) and isinstance(written.op, ast.Or):
        return False
    return given is None or any(
        each is NONE or (written is None and is_op(each, "unknown")) or leaves_gpu_0(each) for each in options(given)
    )


def unpickled_weights(program: Program) -> list[Op]:
    """Calls that give a state dict, and take no `map_location`."""
    loads = program.trace.named("pickle.load", "dill.load", "joblib.load")
    users = program.trace.named(".load_state_dict") if loads else ()
    states = {root_of(each) for op in users for each in options(op.argument(1, "state_dict"))}
    return [op for op in loads if op in states and not rank_guards(program, op.place)]


def leaves_gpu_0(table: Value) -> bool:
    return type(table) is Object and table.kind == "dict" and not table.items and ("[]", "cuda:0") not in table.slots


def is_moved_to_a_gpu(program: Program, load: Op) -> bool:
    """Whether the script says where a loaded model is to be, whichever device saved it."""
    moves = (op for op in program.trace.named(".cuda", ".to") if load in options(op.args[0]))
    placing = (op for op in moves if op.name == ".cuda" or type(op.argument(1, "device")) not in (Lib, type(None)))
    return any(always_with(op.place, load.place) for op in placing)


def used_in_place(program: Program) -> set[ast.AST]:
    """The calls of `torch.load` whose tensors may be used where they land."""
    loads = [op for op in program.trace.named("torch.load") if lands_where_saved(op)]
    return set(_used(program, loads)) if loads else set()


def _used(program: Program, loads: list[Op]) -> Iterator[ast.AST]:
    trace = program.trace
    yield from (op.node for op in loads if op in program.training_inputs)
    parts: dict[Value, set[ast.AST]] = {op: {op.node} for op in loads}
    for op in trace.between(loads[0].time, trace.ops[-1].time):
        given = options(op.argument(0)) if op.name in _TAKES_A_PART else operands(op, depth=1)
        if parts.keys().isdisjoint(given) or op.name in _GIVES_NO_TENSOR or op.name.endswith(_TAKES_ANY_DEVICE):
            continue
        parts[op] = {node for each in given for node in parts.get(each, ())}
        if _computes(op.name) or any(_may_be_tensor(each) for each in given if each not in parts):
            yield from parts[op]
    for write in trace.writes_between(loads[0].time, trace.ops[-1].time):
        if type(write.owner) is Op and write.node and not parts.keys().isdisjoint(options(write.new)):
            is_harmless = write.owner in parts or write.owner.name == ".state_dict" or _is_settings(write.owner)
            yield from (node for each in options(write.new) for node in parts.get(each, ()) if not is_harmless)


@cache
def _computes(name: str) -> bool:
    return name.startswith("torch.") or name in ("call", "output", "alike") or is_third_party(name)


def _may_be_tensor(value: Value) -> bool:
    behind = origins(value, ends=_GIVES_NO_TENSOR | {".state_dict"})
    return any(is_module(each) or (type(each) is Op and _computes(each.name)) for each in behind)


def _is_settings(owner: Op) -> bool:
    return holds_settings(owner) and not is_module(owner)
