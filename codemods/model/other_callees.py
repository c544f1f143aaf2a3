"""One edit at a call serves all that it may call, as when an option picks the criterion."""

from __future__ import annotations

import ast
from collections.abc import Container
from typing import NamedTuple, cast

from codemods.index.memory import NONE
from codemods.index.names import MODULE
from codemods.index.settings import entries_of
from codemods.index.syntax import is_repeatable
from codemods.index.values import Object, Op, Place, Value
from codemods.model.batch_flow import BatchFlow, Reduction
from codemods.model.facts import library_name
from codemods.model.fix_sites import HARMLESS, can_be_weighed
from codemods.model.shares import WEIGHING, Fix, Kind
from codemods.model.tensor_ops import CLASS_LOSSES


class _Call(NamedTuple):
    callee: Value
    result: Value
    place: Place


def spoils_another(flow: BatchFlow, fix: Reduction, runs: Container[int]) -> bool:
    """Whether a fix for a library's result would change another callee's. `runs` are the times of those that get it."""
    trace = flow.program.trace
    ops = trace.by_node.get(fix.node, ())
    own = [_Call(op.args[0], op.result, op.place) for op in ops if op.name == "call" and op.result]
    frames = (each for each in trace.frames if each.call is fix.node) if type(fix.node) is ast.Call else ()
    own += (_Call(each.receiver or NONE, each.result or NONE, each.caller) for each in frames if each.caller)
    if fix.fix in WEIGHING:
        libraries = (op for op in ops if op.name == "call" and not op.result and not _is_class_loss(op.args[0]))
        calls = (*own, *(_Call(op.args[0], op, op.place) for op in libraries))
        needy = (op for op, is_needed in flow.needed_at.get(fix.node, {}).items() if is_needed)
        is_hidden = not all(can_be_weighed(op, fix.fix) for op in needy)
        return is_hidden or any(_is_misread(flow, fix, each) for each in calls)
    if not any(use.node is fix.node for use in flow.needed_at.get(fix.node, ())):
        return False  # the flow has put it on whatever the call gives
    if fix.fix in HARMLESS:
        return any(flow.of(each.result).kind in (Kind.ROWS, Kind.SUM) for each in own)
    return any(each.place.time in runs for each in own)


def only_for_own_criteria(flow: BatchFlow, fix: Reduction) -> str | None:
    """A test of the callee, `$a0`, that only the criteria which need a helper that weighs will pass."""
    uses = flow.needed_at.get(fix.node, {})
    ops = (op for op in flow.program.trace.by_node[fix.node] if op in uses or op.name == "call")
    callees = {op: library_name(op.args[0]) if op.name == "call" else "" for op in ops}
    names = {name for op, name in callees.items() if uses.get(op)}
    others = {name for op, name in callees.items() if not uses.get(op)}
    if fix.fix not in WEIGHING or len(names) != 1 or not names.isdisjoint({"", *others}):
        return None
    return f"isinstance($a0, @{names.pop()})" if is_repeatable(cast("ast.Call", fix.node).func) else None


def _is_misread(flow: BatchFlow, fix: Reduction, call: _Call) -> bool:
    """The helper leaves a loss as it is if all ranks have it, or count as many terms."""
    share = flow.of(call.result)
    is_counted_apart = fix.fix is Fix.WEIGH_CLASSES and (flow.data.ignores_targets or _has_weights(call.callee))
    return share.kind is Kind.ROWS or (share.is_local and is_counted_apart)


def _is_class_loss(criterion: Value) -> bool:
    return type(criterion) is Op and criterion.name.removeprefix("torch.nn.") in CLASS_LOSSES


def _has_weights(criterion: Value) -> bool:
    """Under the names that the helper reads."""
    if type(criterion) is Op:
        return bool(criterion.args) or "weight" in criterion.kwargs
    is_inherited = type(criterion) is Object and criterion.kind not in ("", MODULE)
    return is_inherited or not entries_of(criterion).keys().isdisjoint(("weight", "ignore_index"))
