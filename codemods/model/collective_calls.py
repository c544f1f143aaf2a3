"""Calls of collectives that are sure to hang, or to give a wrong result, in a program that already uses DDP."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.syntax import argument_node
from codemods.index.values import (
    Choice,
    Const,
    Made,
    Object,
    Op,
    Value,
    as_number,
    inputs,
    is_op,
    members,
    options,
    origins,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import is_statement
from codemods.model.launch import is_rank
from codemods.model.placement import Placement
from codemods.model.program import Program
from codemods.model.ranks import Ranks, setting
from codemods.model.tensor_ops import LIKE, is_cast, short_name
from codemods.model.transfer.lookups import keys_of

_MEETINGS = ("torch.distributed.new_group", ".consolidate_state_dict")
_WAITS = ("torch.cuda.synchronize", ".synchronize", "torch.distributed.monitored_barrier")
_IN_PLACE = {
    **{f"torch.distributed.{name}": "tensor" for name in ("all_reduce", "reduce", "broadcast")},
    "torch.distributed.broadcast_object_list": "object_list",
}
_ROOTS = {
    **{f"torch.distributed.{name}": (1, "src") for name in ("broadcast", "broadcast_object_list")},
    **{f"torch.distributed.{name}": (2, "dst") for name in ("gather", "gather_object")},
    "torch.distributed.reduce": (1, "dst"),
    "torch.distributed.scatter": (2, "src"),
}
_PICKING = ("masked_select", "nonzero", "unique")
_ARITHMETIC = ("+", "-", "*", "/")
_COPIES = ("torch.tensor", "torch.clone", ".clone", ".sum", ".mean", "torch.stack", "torch.cat", *_ARITHMETIC)
_NEED_A_NUMBER = (*_ARITHMETIC, ".item", ".cpu", ".mean", ".div", ".div_", "builtins.float")


def lone_meetings(program: Program) -> Iterator[tuple[Op, str]]:
    """Calls that hold a collective, each with the side that alone makes it."""
    ranks, trace = program.derive(Ranks), program.trace
    kinds = [[op for op in trace.named(name) if not setting(op, "use_local_synchronization")] for name in _MEETINGS]
    if ranks.wraps and not trace.named("torch.distributed.new_*"):
        kinds += [[wrap.init for wrap in ranks.wraps], [each.op for each in program.backwards if each.forwards]]
    for calls in kinds if ranks.are_several else ():
        sides = {op: ranks.side(op.place) for op in calls if ranks.run(op.place)}
        if {*sides.values()} in ({"first"}, {"others"}):
            yield from sides.items()


def gathers_into_one_tensor(program: Program) -> Iterator[Op]:
    """The list that is to take the ranks' parts is `[tensor] * n`."""
    for op in program.trace.named("torch.distributed.all_gather"):
        parts = op.argument(0, "tensor_list")
        is_repeated = type(parts) is Object and isinstance(parts.node, ast.BinOp) and type(parts.node.op) is ast.Mult
        if is_repeated and parts not in program.trace.containers_changed(0, op.time):
            yield op


def gathers_of_picked_rows(program: Program) -> Iterator[Op]:
    """The data decide how long the tensor is, and each rank makes room for parts as long as its own."""
    for op in program.trace.named("torch.distributed.all_gather"):
        parts, sent = op.argument(0, "tensor_list"), op.argument(1, "tensor")
        rooms = members(options(parts), depth=1)[1:]
        is_like_own = all(type(each) is Op and short_name(each) in LIKE and each.argument(0) is sent for each in rooms)
        if sent is not None and rooms and is_like_own and _is_picked(program, sent):
            yield op


def _is_picked(program: Program, tensor: Value) -> bool:
    while type(tensor) is Op and is_cast(tensor) and tensor.args:
        tensor = tensor.args[0]
    if type(tensor) is not Op or not (flow := program.derive(unchanged_flow)).of(tensor).may_differ:
        return False
    rows = keys_of(tensor.args[1])[:1] if tensor.name == "item" else []
    return short_name(tensor) in _PICKING or any(flow.of(key).is_local and flow.fields.is_mask(key) for key in rows)


def totals_reduced_again(program: Program) -> Iterator[Op]:
    """Sums over the ranks of a tensor that a loop adds to, and keeps for its next round."""
    for op in program.trace.named("torch.distributed.all_reduce"):
        total = op.argument(0, "tensor")
        sums = [each for each in options(total) if type(each) is Op and each.name == "+"]
        if is_sum(op) and op.place.loops and any(_is_kept(program, each, op) for each in sums):
            yield op


def is_sum(reduction: Op) -> bool:
    how = reduction.argument(1, "op")
    return how is None or getattr(how, "name", "").endswith(".SUM")


def _is_kept(program: Program, total: Op, reduction: Op) -> bool:
    """Whether the reduction's loop carries it on, and nothing clears, replaces or divides it."""
    earlier, loop = total.args[0], reduction.place.loops[-1]
    carriers = (each for each in origins(earlier, stop=lambda each: type(each) is not Choice) if type(each) is Choice)
    if not any(each.node is loop.node and total in options(each) for each in carriers) or len(options(earlier)) > 2:
        return False
    later = program.trace.between(loop.start, reduction.place.loops[0].end)
    names = {op.name for op in later if op.args and total in options(op.args[0])}
    return not any(name.endswith("_") or name in ("setitem", "/", "*") for name in names)


def results_not_awaited(program: Program) -> Iterator[tuple[Op, Op]]:
    """Collectives whose handle is dropped, each with a use of its tensor that comes before anything waits."""
    ranks, trace = program.derive(Ranks), program.trace
    waits = [*trace.named(*_WAITS, ".wait"), *(op for op in ranks.collectives if not setting(op, "async_op"))]
    for op in ranks.exchanges:
        if setting(op, "async_op") is True and is_statement(op) and op.args and not isinstance(op.args[0], Object):
            end = min((each.time for each in waits if each.time > op.time), default=trace.ops[-1].time + 1)
            users = (each for each in trace.between(op.time, end) if _reads(each, op.args[0]) and each is not op)
            if user := next(users, None):
                yield op, user


def _reads(op: Op, tensor: Value) -> bool:
    return tensor in inputs(op) and not is_op(op, "attr", "torch.distributed.all_reduce", ".append")


def results_lost(program: Program) -> Iterator[tuple[Op, str]]:
    """Each with how. A tensor of constants may be sent only to make the ranks wait."""
    ranks = program.derive(Ranks)
    for op in (each for each in ranks.exchanges if each.name in _IN_PLACE and not setting(each, "async_op")):
        written, given = argument_node(op.node, 0, _IN_PLACE[op.name]), op.argument(0, _IN_PLACE[op.name])
        moves = program.derive(Placement).moves_from_cpu(given) or []
        is_moved_here = [each.node for each in moves] == [written]
        if given and (is_moved_here or _is_copy(given, written)) and _may_vary(given) and ranks.side(op.place) == "all":
            yield op, "the result goes into a copy that nothing reads"
        elif not is_statement(op) and any(op in each.args for each in program.trace.named(*_NEED_A_NUMBER)):
            yield op, "this gives None, which the program then computes with"


def _is_copy(given: Value, written: ast.expr | None) -> bool:
    """Whether the call's own argument makes it. Moves and casts are passed through."""
    while isinstance(written, ast.Call) and isinstance(written.func, ast.Attribute) and written is not _node(given):
        written = written.func.value
    is_new = is_op(given, *_COPIES) or (type(given) is Object and isinstance(written, ast.List))
    return is_new and _node(given) is written


def _node(value: Value) -> ast.AST | None:
    return value.node if isinstance(value, Made) else None


def _may_vary(given: Value) -> bool:
    return any(type(each) not in (Const, Object) for each in members(list(inputs(given))[:1], depth=1))


def own_roots(program: Program) -> Iterator[Op]:
    """Collectives of all ranks, whose `src` or `dst` is the caller's own rank."""
    ranks = program.derive(Ranks)
    for op in (each for each in ranks.exchanges if each.name in _ROOTS and "group" not in each.kwargs):
        root = op.argument(*_ROOTS[op.name])
        is_own = root is not None and all(is_rank(as_number(each)) for each in options(root))
        if is_own and ranks.side(op.place) == "all" and not program.trace.named("torch.distributed.new_*"):
            yield op
