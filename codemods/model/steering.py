"""The tests, counts and picks on which all ranks must agree."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import cast

from codemods.index.values import (
    Const,
    Function,
    Guard,
    Loop,
    Object,
    Op,
    Place,
    Value,
    inputs,
    is_attempted,
    is_op,
    members,
)
from codemods.model.batch_flow import can_be_fixed_in_place, unchanged_flow
from codemods.model.decisions import common_loops, decisions
from codemods.model.launch import asks_for_rank, rank_guards
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.sink import COUNTS, Sink, user_of
from codemods.model.state_changes import state_changes
from codemods.model.structure import tests_behind
from codemods.model.timeline import Timeline


def steering(program: Program) -> Iterator[Sink]:
    yield from _agreeing(program, program.derive(decisions), program.derive(_steered_loops))
    yield from _choices(program)
    yield from _lookups(program)


def ways_to(program: Program, exchanges: Iterable[Place]) -> Iterator[Sink]:
    """All ranks must come to an exchange that we add, if only for a report that a clock triggers."""
    runs = [run for each in exchanges for run in (each, *program.trace.runs[each.statement])]
    places = [each for each in runs if not each.dormant and not rank_guards(program, each)]
    known = {guard for guard, must_agree in program.derive(decisions).items() if must_agree}
    guards = {guard: True for each in places for guard in each.guards if guard not in known}
    loops = {loop for each in places for loop in each.loops if _may_vary(loop)} - program.derive(_steered_loops)
    return _agreeing(program, guards, loops)


def _agreeing(program: Program, decided: dict[Guard, bool], loops: set[Loop]) -> Iterator[Sink]:
    agreed = [guard for guard, must_agree in decided.items() if must_agree]
    asked = [*(guard.test for guard in agreed), *(each.over for each in loops if each.over)]
    known = {(guard.test, guard.node) for guard in agreed}
    behind = (each for each in tests_behind(program, asked) if (each.test, each.node) not in known)
    decided = decided | {each: True for each in behind if not rank_guards(program, each.place)}
    yield from (each for guard, must_agree in decided.items() for each in decision(program, guard, must_agree))
    yield from _loops(program, loops)


def _steered_loops(program: Program) -> set[Loop]:
    """Those that exchange something, and the counts and lists by which training changes a model or an optimizer."""
    timeline = program.derive(Timeline)
    changing = (loop for each in program.derive(state_changes) for loop in each.place.loops)
    inner = (each for each in changing if timeline.in_training_loop(each.place))
    return common_loops(program) | set(filter(_may_vary, inner))


def _may_vary(loop: Loop) -> bool:
    """A walk through what a library lists, such as a model's weights, is as long on every rank."""
    listing = loop.over.init if type(loop.over) is Object and loop.over.kind == "iterator" else loop.over
    return loop.element is None or type(listing) is not Op or listing.name in COUNTS


def _loops(program: Program, loops: set[Loop]) -> Iterator[Sink]:
    trace = program.trace
    batches = {each.op for each in program.passes}
    for loop in sorted(loops, key=lambda each: each.start):
        if loop.over is not None and isinstance(loop.node, ast.While):
            yield _test(loop, loop.over, True)
        elif loop.element is not None and not any(
            loop.start < op.time < loop.end and loop not in op.place.loops for op in batches
        ):
            sources = [
                op.args[0]
                for op in trace.between(loop.start, loop.end)
                if op.name == "each" and loop not in op.place.loops
            ]
            yield from (Sink("loop", user_of(loop.node, loop.place, each), each, None) for each in sources)
            yield from _rounds(program, loop)


def _rounds(program: Program, loop: Loop) -> Iterator[Sink]:
    """The numbers in a loop's `range`, or in the slice or product of a list that it walks."""
    count = loop.over.init if type(loop.over) is Object else loop.over
    if type(count) is not Op or not is_op(count, "builtins.range", "slice", "*"):
        return
    node = count.node
    bounds = [node.lower, node.upper, node.step] if type(node) is ast.Slice else []
    for at, each in enumerate(count.args if program.derive(Timeline).in_training_loop(count.place) else ()):
        if type(each) is not Object and (written := bounds[at] if bounds else operand_node(count, at)):
            yield Sink("exact", count, each, written, must_agree=True)


def _choices(program: Program) -> Iterator[Sink]:
    """All ranks must take the same model, loader or optimizer out of a list."""
    for op in program.trace.named("choose"):
        if program.derive(Timeline).is_training(op) and not rank_guards(program, op.place):
            written = op.node.slice if isinstance(op.node, ast.Subscript) else None
            yield Sink("exact", op, op.args[1], None if isinstance(written, ast.Slice) else written, must_agree=True)


def _lookups(program: Program) -> Iterator[Sink]:
    """The batch may say which entry of a table goes into the loss."""
    for op in (each for each in program.trace.named("lookup") if program.derive(Timeline).in_batch_loop(each.place)):
        entries = members(op.args[:1], depth=3)
        fields = (field for each in entries if type(each) is Object and each.cls for field in each.contents())
        is_called = any(type(each) is Function for each in entries)
        if program.derive(unchanged_flow).of(op.args[0]).may_differ:
            continue  # a list of this rank's own values
        if (
            is_called
            or is_attempted(op.place, since=op.place.loops[-1].start)
            or not program.training_inputs.isdisjoint(e for e in (*entries, *fields) if type(e) is not Const)
        ):
            yield from (Sink("exact", op, key, written) for key, written in _keys(op))


def _keys(lookup: Op) -> Iterable[tuple[Value, ast.expr | None]]:
    key, written = lookup.args[1], lookup.node.slice if isinstance(lookup.node, ast.Subscript) else None
    if type(key) is Op and type(written) is ast.Slice:
        return zip(key.args, (written.lower, written.upper, written.step), strict=True)
    return [(key, written)]


def decision(program: Program, guard: Guard, must_agree: bool) -> Iterator[Sink]:
    """The ranks are meant to part at a test of the rank, and only some of them evaluate the terms after it."""
    if guard.decided or not asks_for_rank(program, guard.test):
        yield _test(guard, guard.test, must_agree)
        yield from _unwritten_tests(guard) if must_agree else ()
    elif is_op(guard.test, "and", "or"):
        common = takewhile(lambda each: not asks_for_rank(program, each), inputs(guard.test))
        yield from (Sink("exact", user_of(guard.node, guard.place, each), each, None) for each in common)


def _test(entry: Guard | Loop, test: Value, must_agree: bool) -> Sink:
    node = getattr(entry.node, "test", None)
    return Sink("exact", user_of(entry.node, entry.place, test), test, node, must_agree)


def _unwritten_tests(guard: Guard) -> Iterator[Sink]:
    """What picks a callee, a `case` or the rest of an `and`. With no test to enclose, ranks agree where it is made."""
    if not hasattr(guard.node, "test"):
        terms = members(inputs(guard.test), depth=0) if is_op(guard.test, "unknown", "and", "or") else [guard.test]
        for op in (each for each in terms if type(each) is Op and can_be_fixed_in_place(each)):
            yield Sink("exact", user_of(op.node, op.place, op), op, cast("ast.expr", op.node), must_agree=True)
