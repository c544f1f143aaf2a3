"""A loop's body is followed once, so a call or a look into a variable misses what the body puts there later."""

from __future__ import annotations

from codemods.index.objects import is_module
from codemods.index.trace import Look
from codemods.index.values import Function, Object, Op, Value, is_wrapper, members, options
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def _missed(program: Program) -> list[tuple[Look, Value]]:
    timeline = program.derive(Timeline)
    outside = (look for look in program.trace.looks if not look.place.dormant and wrapper_call(look.place) is None)
    looks = (look for look in outside if timeline.in_training_loop(look.place))
    return [(look, each) for look in looks for each in options(look.choice) if each not in look.seen]


def _figures_in(value: Value) -> list[Value]:
    if type(value) is not Object or is_module(value) or value.kind == "iterator":
        return []
    return members(value.contents(), depth=2)


def late_wrappers(program: Program) -> list[Object]:
    """Those that take the place of a trained one, and whose own training we have not followed."""
    trained = {op.args[0] for op in program.training_forwards}
    found = (late for look, late in program.derive(_missed) if not trained.isdisjoint(look.seen))
    return [each for each in dict.fromkeys(found) if type(each) is Object and is_wrapper(each) and each not in trained]


def late_use_of_batch(program: Program) -> Look | None:
    """Where training may run code that we have not followed there, or read a rank's own figures."""
    flow = program.derive(unchanged_flow)
    for look, late in program.derive(_missed):
        is_remade = type(late) is Op and Object in map(type, look.seen)  # as by `dataclasses.replace`
        held = _figures_in(late) + [look.choice] * look.is_call + [late] * is_remade
        flow.settle(held)
        is_code = look.is_call and (type(late) is Function or is_module(late))
        if is_code or any(share.may_differ for share in map(flow.of, held)):
            return look
    return None
