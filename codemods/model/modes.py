"""Whether a model is in training mode when it is called."""

from __future__ import annotations

import ast

from codemods.index.gradients import is_layer
from codemods.index.names import READS
from codemods.index.syntax import slot_of
from codemods.index.values import (
    Made,
    Object,
    Op,
    Value,
    constant,
    is_op,
    is_wrapper,
    key_of,
    options,
    root_of,
    slot_name,
)
from codemods.model.facts import module_calls
from codemods.model.order import Order
from codemods.model.parameters import is_opaque, parts_of, weights_of
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.unfollowed import classes_of
from codemods.model.wholes import wholes_of

# A BatchNorm with no running statistics takes the batch's in either mode.
_WAKING = ("training", "running_mean", "running_var")


def modes(program: Program, forward: Op) -> set[bool]:
    """What `training` may be: as the last switch left it, or one at the end of a loop that has none before the call."""
    weights = weights_of(forward.args[0])
    switches = [op for op in program.trace.named(".eval", ".train") if not weights.isdisjoint(weights_of(op.args[0]))]
    earlier = [op for op in switches if op.time < forward.time]
    found = _sets(earlier[-1]) if earlier else {True}
    for loop in (each for each in forward.place.loops if not earlier or each.start > earlier[-1].time):
        found = found.union(*map(_sets, [op for op in switches if loop.start < op.time < loop.end][-1:]))
    return found


def rests(program: Program, call: Op) -> bool:
    """Whether a layer is part of a model that has been put in evaluation mode by then, and never leaves it."""
    callee = call.args[0]
    if not (is_layer(callee) or is_opaque(callee) or is_op(callee, "attr")) or is_wrapper(callee):
        return False
    outer = [each.args[0] for each in module_calls(call.place)]
    roots = {callee, *outer}
    if not roots.isdisjoint(program.derive(_woken)) or any(map(_switches_in_its_own_way, outer)):
        return False
    reaching = {callee} if is_layer(callee) else roots
    switches = (op for op in program.trace.named(".eval") if min(each.time for each in reaching) < op.time < call.time)
    earlier = [op.place for op in switches if not reaching.isdisjoint(_surely_switched(program, op))]
    made = [each.place for each in roots if isinstance(each, Op | Object)]
    return program.derive(Order).surely(earlier, call.place, *made)


def _switches_in_its_own_way(module: Value) -> bool:
    return any(cls.member("train") or cls.member("eval") for cls in classes_of(module))


def _woken(program: Program) -> set[Value]:
    """All modules of which some part may be in training mode, as after a walk that switches each BatchNorm."""
    trace = program.trace
    switched = [op.args[0] for op in trace.named(".train", "torch.nn.Module.train") if op.args]
    switched += (op.args[0] for op in trace.named("attr") if key_of(op) == "train")
    switched += (write.owner for key in _WAKING for write in trace.writes_to(key) if write.node)
    return {part for each in switched for whole in wholes_of(each) for part in parts_of(whole)}


def _surely_switched(program: Program, switch: Op) -> set[Value]:
    """Not one of several that exist side by side, nor a library's model of which this has a part."""
    written = operand_node(switch, 0)
    if type(written) is ast.Subscript and slot_name(slot_of(written)) is None:
        return set()  # those that one line has built are one value
    runs = (op for op in program.trace.named(".eval") if op.node is switch.node)
    twins = (op for op in runs if op.place.time == switch.place.time)
    meant = {each for op in twins for each in options(op.args[0]) if isinstance(each, Made)}
    beside = {each for each in meant if {*each.place.guards} <= {*switch.place.guards}}
    many = {each for each in meant if len(each.place.loops) > len(switch.place.loops)}
    sure = [each for each in options(switch.args[0]) if each not in many and (each not in beside or len(beside) == 1)]
    lenders = (whole for each in sure if is_op(each, *READS) for whole in options(root_of(each)))
    return {part for each in sure for part in parts_of(each)}.difference(lenders)


def _sets(switch: Op) -> set[bool]:
    if (given := switch.argument(1, "mode")) is None:
        return {switch.name == ".train"}
    return {bool(known.value)} if (known := constant(given)) else {True, False}
