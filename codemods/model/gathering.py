"""Where the tensors of all ranks could be gathered, so that an operation sees the whole batch."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.syntax import enclosing, has_unpacking
from codemods.index.values import Arguments, Keywords, Object, Op, Place, Value, is_op, options
from codemods.model.batch_flow import BatchFlow, Gathering
from codemods.model.data import Data
from codemods.model.facts import module_calls, wrapper_call
from codemods.model.program import Program
from codemods.model.shares import Kind, Problem, Share
from codemods.model.tensor_ops import random_library
from codemods.model.timeline import Timeline


def gatherings_for(
    program: Program, flow: BatchFlow, problem: Problem
) -> tuple[Iterator[Gathering], Iterator[Gathering]]:
    """Ways to gather the arguments of a call around the problem, and the variables at a statement before it."""
    data = program.derive(Data)
    if not all(map(data.stacks, data.training_loaders)):
        return iter(()), iter(())
    return _at_calls(program, flow, problem), _at_statements(program, problem)


def _can_join(share: Share) -> bool:
    """Whether the ranks' rows, one rank after another, are the old tensor."""
    return (
        share.kind is Kind.ROWS
        and (share.clean or (share.stacked > 0 and share.axis == 0 and not share.ragged))
        and not (share.problem or share.positions or share.scaled)
    )


def _is_closed(program: Program, start: int, end: int) -> bool:
    """Whether code can run on the whole batch in every rank alike: it splits nothing, and draws nothing."""
    barred = {*program.forwards, *(each.op for each in program.passes)}
    for op in program.trace.between(start, end):
        is_dropout = "ropout" in (getattr(op.args[0], "name", "") if op.name == "call" else op.name)
        if op in barred or random_library(op) or is_dropout:
            return False
    return True


def _with_contents(value: Value) -> Iterator[Value]:
    for each in {value, *options(value)}:
        yield each
        fields = [slot for slot in each.slots.values() if is_op(slot, "item", "attr")]
        for inner in each.contents() if isinstance(each, Object) and each.cls is None else fields:
            yield from _with_contents(inner)


def _at_calls(program: Program, flow: BatchFlow, problem: Problem) -> Iterator[Gathering]:
    trace, at = program.trace, problem.at
    calls: list[tuple[int, int, ast.AST | None, Place | None, Arguments, Keywords]] = []
    for frame in (place.frame for place in at.place.stack() if place.frame.function):
        calls.append((frame.start, frame.end, frame.call, frame.caller, *frame.given))
    for op in [*module_calls(at.place), *([at] if isinstance(at, Op) else [])]:
        inside = [
            each.time for each in trace.between(op.time, trace.end_of(op.place)) if op in module_calls(each.place)
        ]
        calls.append((op.time - 1, max(inside, default=op.time), op.node, op.place, op.args, op.kwargs))
    for start, end, node, place, args, kwargs in sorted(calls, key=lambda call: call[0]):
        if not isinstance(node, ast.Call) or place is None or has_unpacking(node) or len(args) < len(node.args):
            continue
        written: list[ast.expr | None] = [None] * (len(args) - len(node.args)) + list(node.args)
        if written and written[0] is None and isinstance(node.func, ast.Attribute):
            written[0] = node.func.value
        keywords = {each.arg: each.value for each in node.keywords}
        given = [*zip(args, written, strict=True), *((value, keywords.get(name)) for name, value in kwargs.items())]
        user = Op("sink", (), {}, node, place, start + 1)
        local = [
            (value, at_node, share)
            for value, at_node in given
            if (share := flow.seen_from(user, value)).is_local or share.problem
        ]
        has_step = any(start <= op.time <= end for op in program.trace.named(".backward", ".step"))
        is_fit = all(at_node is not None and _can_join(share) for _, at_node, share in local)
        if local and is_fit and not has_step and _is_closed(program, start, end):
            values = frozenset(each for value, _, _ in local for each in _with_contents(value))
            yield Gathering(
                place,
                start,
                end,
                values,
                arguments=tuple(at_node for _, at_node, _ in local if at_node),
                stacks=tuple(share.stacked for _, _, share in local),
            )


def _at_statements(program: Program, problem: Problem) -> Iterator[Gathering]:
    trace, flow = program.trace, BatchFlow(program, {}, [])
    loops = [loop for loop in problem.place.loops if loop in program.derive(Timeline).batch_loops]
    earlier = [op for op in program.forwards if loops and loops[-1].start < op.time < problem.at.time]
    for place in reversed(earlier[-1].place.stack()) if earlier else ():
        start = trace.end_of(place)
        end = min(place.frame.end or loops[-1].end, loops[-1].end)
        if not start < problem.at.time <= end or not _is_closed(program, start, end) or wrapper_call(place):
            continue
        if any(
            guard.place.time > loops[-1].start and not guard.early and guard not in problem.place.guards
            for guard in place.guards
        ):
            continue
        local = {str(name): value for name, value in trace.slots_at(place.frame, start).items()}
        read = _read_after(place, loops[-1].node)
        rows = {
            name: value
            for name, value in local.items()
            if name in read and flow(value).kind is Kind.ROWS and not _is_carried(value, start)
        }
        if rows and all(_can_join(flow(value)) for value in rows.values()):
            values = frozenset(each for value in rows.values() for each in _with_contents(value))
            names = tuple(sorted(rows, key=read.index))
            yield Gathering(
                place, start, end, values, names=names, stacks=tuple(flow(rows[name]).stacked for name in names)
            )


def _is_carried(value: Value, start: int) -> bool:
    """What the previous step left after this point has been gathered already."""
    return any(each.time > start for each in options(value))


def _read_after(place: Place, loop: ast.AST) -> list[str]:
    """The names that the rest of the step reads before it assigns them."""
    scope = next(
        node
        for node in enclosing(place.source, place.statement)
        if node is loop or isinstance(node, (ast.FunctionDef, ast.Module))
    )
    later = [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Name) and node.lineno > (place.statement.end_lineno or 0)
    ]
    first_use: dict[str, bool] = {}
    for node in sorted(later, key=lambda each: (each.lineno, isinstance(each.ctx, ast.Store), each.col_offset)):
        first_use.setdefault(node.id, isinstance(node.ctx, ast.Load))
    return [name for name, is_read in first_use.items() if is_read]
