"""A loop's body is followed once, so a call or a look into a variable misses what the body puts there later."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator

from codemods.index.objects import is_loader, is_module
from codemods.index.outline import assigned_slots
from codemods.index.settings import entries_of
from codemods.index.syntax import slot_of
from codemods.index.trace import Look, Trace
from codemods.index.values import (
    Bound,
    Choice,
    Const,
    Frame,
    Function,
    Object,
    Op,
    Value,
    is_op,
    is_wrapper,
    members,
    options,
    root_of,
    slot_name,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def _missed(program: Program) -> list[tuple[Look, Value]]:
    timeline = program.derive(Timeline)
    every = (*program.trace.looks, *_replaced_instances(program.trace))
    outside = (look for look in every if not look.place.dormant and wrapper_call(look.place) is None)
    looks = (look for look in outside if timeline.in_training_loop(look.place))
    return [(look, each) for look in looks for each in options(look.choice) if each not in look.seen]


def _replaced_instances(trace: Trace) -> Iterator[Look]:
    """A round finds an instance in a slot, as in `self.criterion`, and later stores another there."""
    for (owner, key, found), place in trace.instance_reads.items():
        history = owner.history if type(owner) is Frame and owner.outer else trace.writes_to(key)
        writes = [each for each in history if each.owner is owner and each.key == key and each.node and each.new]
        stored = max((each.time for each in writes if each.time < place.time), default=owner.time)
        loop = next((each for each in place.loops if each.start > stored), None)
        if loop and (later := [each.new or found for each in writes if stored < each.time < loop.end]):
            yield Look(Choice(later, (), place, place.time), [found], place, is_call=False)


def _figures_in(value: Value) -> list[Value]:
    if type(value) is Op and not is_module(value) and not is_loader(value):
        return members(assigned_slots(value, {}).values(), depth=2)
    if type(value) is not Object or is_module(value) or value.kind == "iterator":
        return []
    return members(value.contents(), depth=2)


def _has_other_code(late: Value, look: Look) -> bool:
    if look.is_call:
        return type(late) in (Function, Bound) or is_module(late)
    classes = {each.cls for each in look.seen if type(each) is Object and each.cls}
    return bool(classes) and type(late) is Object and late.cls not in classes


def _has_other_switch(late: Value, look: Look) -> bool:
    """Whether it has another flag or text than one that we may have chosen a branch by."""
    read = slot_name(slot_of(look.node)) if isinstance(look.node, (ast.Attribute, ast.Subscript)) else None
    now = _entries(late)
    for name, old in (entry for each in look.seen for entry in _entries(each).items()):
        if read in (None, name) and type(old) is Const and type(old.value) in (bool, str, type(None)):
            new = now.get(name, late if type(late) is Op else old)
            if type(new) is not Const or new.value != old.value:
                return True
    return False


def _entries(record: Value) -> dict[Hashable, Value]:
    listed = enumerate(record.items) if type(record) is Object and record.kind == "tuple" else ()
    return dict(listed) | {slot_name(key): each for key, each in entries_of(record).items()}


def late_wrappers(program: Program) -> list[Object | Op]:
    """Those, made or loaded, that take the place of a trained one, and whose own training we have not followed."""
    trained = {op.args[0] for op in program.training_forwards}
    found = (late for look, late in program.derive(_missed) if not trained.isdisjoint(look.seen))
    others = [each for each in dict.fromkeys(found) if isinstance(each, (Object, Op)) and each not in trained]
    return [each for each in others if is_wrapper(each) or is_op(root_of(each), "torch.load")]


def late_use_of_batch(program: Program) -> Look | None:
    """Where training may run code that we have not followed there, or read a rank's own figures."""
    flow = program.derive(unchanged_flow)
    for look, late in program.derive(_missed):
        is_remade = type(late) is Op and Object in map(type, look.seen)  # as by `dataclasses.replace`
        held = _figures_in(late) + [look.choice] * look.is_call + [late] * is_remade
        flow.settle(held)
        if _has_other_code(late, look) or _has_other_switch(late, look):
            return look
        if any(share.may_differ for share in map(flow.of, held)):
            return look
    return None
