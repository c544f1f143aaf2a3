"""A loop's body is followed once, so a call or a look into a variable misses what the body puts there later."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.objects import is_module
from codemods.index.trace import Look
from codemods.index.values import Function, Object, Value, is_wrapper, members, options
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def _missed(program: Program) -> Iterator[tuple[Look, Value]]:
    timeline = program.derive(Timeline)
    for look in program.trace.looks:
        if timeline.in_training_loop(look.place) and not look.place.dormant and wrapper_call(look.place) is None:
            yield from ((look, each) for each in options(look.choice) if each not in look.seen)


def late_wrappers(program: Program) -> list[Object]:
    """Those that take the place of a trained one, and whose own training we have not followed."""
    trained = {op.args[0] for op in program.training_forwards}
    found = (late for look, late in _missed(program) if not trained.isdisjoint(look.seen))
    return [each for each in dict.fromkeys(found) if type(each) is Object and is_wrapper(each) and each not in trained]


def late_use_of_batch(program: Program) -> Look | None:
    """Where training may run code that we have not followed there, or read a rank's own figures."""
    flow = program.derive(unchanged_flow)
    for look, late in _missed(program):
        holds_figures = type(late) is Object and not is_module(late) and late.kind != "iterator"
        held = members(late.contents(), depth=2) if type(late) is Object and holds_figures else []
        flow.settle(held)
        is_code = look.is_call and (type(late) is Function or is_module(late))
        if is_code or any(share.is_local or share.problem for share in map(flow.of, held)):
            return look
    return None
