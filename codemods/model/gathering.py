"""Where the tensors of all ranks could be gathered, so that an operation sees the whole batch."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from codemods.index.syntax import enclosing, has_unpacking, last_name
from codemods.index.trace import Trace
from codemods.index.values import (
    Arguments,
    Const,
    Frame,
    Keywords,
    Object,
    Op,
    Place,
    Value,
    is_op,
    key_of,
    options,
    reached,
)
from codemods.model.batch_flow import BatchFlow, Gathering, unchanged_flow
from codemods.model.data import Data
from codemods.model.escapes import Copies, changed
from codemods.model.facts import module_calls, wrapper_call
from codemods.model.mutations import changes_in_place
from codemods.model.noise import outer_noise
from codemods.model.own_gradients import weight_gradients
from codemods.model.program import Program
from codemods.model.shares import Kind, Problem, Share, operand_node
from codemods.model.stores import STORING
from codemods.model.tensor_ops import random_library
from codemods.model.timeline import Timeline


def gatherings_for(
    program: Program, flow: BatchFlow, problem: Problem
) -> tuple[Iterator[Gathering], Iterator[Gathering]]:
    """Ways to gather the arguments of a call around the problem, and the variables at a statement before it."""
    data = program.derive(Data)
    if not all(data.collating(each).stacks for each in data.training_loaders):
        return iter(()), iter(())
    return _at_calls(program, flow, problem), _at_statements(program, problem)


def _can_join(share: Share) -> bool:
    """Whether the ranks' rows, one rank after another, are the old tensor."""
    return (
        share.kind is Kind.ROWS
        and (share.clean or (share.stacked > 0 and share.axis == 0 and not share.ragged))
        and not (share.problem or share.positions or share.scaled or share.optional)
    )


def _is_closed(program: Program, start: int, end: int) -> bool:
    """Whether code can run on the whole batch in every rank alike: it splits nothing, and draws nothing."""
    barred = {*program.forwards, *program.hidden_forwards, *(each.op for each in program.passes)}
    barred.update(program.derive(_gradients_of_samples), program.derive(outer_noise))
    return not any(op in barred or random_library(op) for op in program.trace.between(start, end))


def _gradients_of_samples(program: Program) -> set[Op]:
    """Where they are taken or read. A gathered copy of a tensor has none."""
    flow, trace = program.derive(unchanged_flow), program.trace
    reads = (op for op in trace.named("attr") if key_of(op) == "grad" and flow.of(op.args[0]).is_local)
    return {*reads, *trace.named("torch.autograd.grad")}.difference(program.derive(weight_gradients))


def _inside(value: Value) -> list[Value]:
    if type(value) is Object and value.cls is None:
        return value.contents()
    return [*options(value), *(slot for slot in value.slots.values() if is_op(slot, "item", "attr"))]


def _holds_more(program: Program, flow: BatchFlow, value: Value) -> bool:
    """Whether a container holds more than rows, such as weights of classes. A gather would repeat those."""
    for part in reached([value], partial(_held_by, program, flow)):
        if type(part) is Object and part.cls is None:
            if part.kind != "dict" and part.items and all(map(_is_text, part.items)):
                return True
        elif type(part) is Op and part not in options(value):
            share = flow.of(part)
            if not _can_join(share) or share.stacked != flow.of(value).stacked:
                return True
    return False


def _held_by(program: Program, flow: BatchFlow, value: Value) -> Iterable[Value]:
    """With what the script has stored into a loader's batch."""
    if type(value) is not Op:
        return value.contents() if type(value) is Object and value.cls is None else options(value)
    stored = _stored_into(value)
    for op in program.trace.named(*STORING, "setitem") if flow.of(value).field else ():
        stored += [*op.args[1:][-1:], *op.kwargs.values()] if value in options(op.args[0]) else ()
    is_merged = value.name == "|" and Object in map(type, value.args)
    return [*stored, *(value.args if is_merged else ())]


def _stored_into(batch: Op) -> list[Value]:
    """Its slots also keep what has been read from it."""
    held = (each for each in batch.slots.values() if type(each) is not Const)
    return [each for each in held if not (type(each) is Op and batch in each.args[:1])]


def _is_text(value: Value) -> bool:
    return type(value) is Const and isinstance(value.value, (str, bytes))


class _Call(NamedTuple):
    start: int
    end: int
    node: ast.AST | None
    place: Place | None
    args: Arguments
    kwargs: Keywords
    result: Value | None
    op: Op | None = None


def _call_of(program: Program, made: Frame | Op) -> _Call:
    if isinstance(made, Frame):
        return _Call(made.start, made.end, made.call, made.caller, *made.given, made.result)
    later = program.trace.between(made.time, program.trace.end_of(made.place))
    end = max((op.time for op in later if made in module_calls(op.place)), default=made.time)
    return _Call(made.time - 1, end, made.node, made.place, made.args, made.kwargs, made.result, made)


def _at_calls(program: Program, flow: BatchFlow, problem: Problem) -> Iterator[Gathering]:
    at = problem.at
    around: list[Frame | Op] = [place.frame for place in at.place.stack() if place.frame.function]
    around += [*module_calls(at.place), *([at] if isinstance(at, Op) else [])]
    calls = sorted((_call_of(program, each) for each in around), key=lambda call: call.start)
    return filter(None, (_at_call(program, flow, call) for call in calls))


def _at_call(program: Program, flow: BatchFlow, call: _Call) -> Gathering | None:
    start, end, node, place, args, kwargs, result, op = call
    if not isinstance(node, ast.Call) or place is None or has_unpacking(node) or len(args) < len(node.args):
        return None
    written = _with_receiver(node, len(args))
    if op is not None and op.result is None and op.name != "call":  # what it works on may be passed by name
        written = [operand_node(op, at) for at in range(len(args))]
    keywords = {each.arg: each.value for each in node.keywords}
    given = [*zip(args, written, strict=True), *((value, keywords.get(name)) for name, value in kwargs.items())]
    user = Op("sink", (), {}, node, place, start + 1)
    shares = [(value, at_node, flow.seen_from(user, value)) for value, at_node in given]
    local = [(value, at_node, share) for value, at_node, share in shares if share.may_differ]
    has_step = any(start <= op.time <= end for op in program.trace.named(".backward", ".step"))
    is_fit = all(node and _can_join(share) and not _holds_more(program, flow, value) for value, node, share in local)
    if not local or not is_fit or has_step or not _is_closed(program, start, end):
        return None
    values = frozenset(reached((value for value, _, _ in local), _inside))
    copies, in_place = Copies(program.trace, place.frame, values, start, end), program.derive(changes_in_place)
    if copies.lose_a_change(in_place, place.time) or copies.meet_originals([*args, *kwargs.values()]):
        return None
    arguments, stacks = tuple(each for _, each, _ in local if each), tuple(share.stacked for _, _, share in local)
    return Gathering(place, start, end, values, copies.escapes(result), node, arguments, stacks=stacks)


def _with_receiver(call: ast.Call, count: int) -> list[ast.expr | None]:
    """Where each of a function's `count` arguments is written. A method or a `partial` has more than its call."""
    written: list[ast.expr | None] = [*[None] * (count - len(call.args)), *call.args]
    if written and written[0] is None and isinstance(call.func, ast.Attribute):
        written[0] = call.func.value
    return written


def _at_statements(program: Program, problem: Problem) -> Iterator[Gathering]:
    """In the step that has the problem, or else in the last pass before it, which may have collected the rows."""
    batch_loops, time = program.derive(Timeline).batch_loops, problem.at.time
    around = [loop for loop in problem.place.loops if loop in batch_loops]
    loops = around or sorted((loop for loop in batch_loops if loop.end < time), key=lambda loop: loop.end)
    earlier = [op for op in program.forwards if loops and loops[-1].start < op.time < min(time, loops[-1].end)]
    for place in reversed(earlier[-1].place.stack()) if earlier else ():
        own = [guard for guard in place.guards if guard.place.time > loops[-1].start and not guard.early]
        for gathering in _after(program, place) if all(guard in problem.place.guards for guard in own) else ():
            if gathering.start < time and (time <= gathering.end or not around):
                yield gathering


def _after(program: Program, place: Place) -> Iterator[Gathering]:
    """Gather the per-sample variables that the rest of the step reads: first without those that it only measures."""
    trace, flow = program.trace, program.derive(unchanged_flow)
    loops = [loop for loop in place.loops if loop in program.derive(Timeline).batch_loops]
    if not loops or wrapper_call(place):
        return
    start, end = trace.end_of(place), min(place.frame.end or loops[-1].end, loops[-1].end)
    variables, later = trace.slots_at(place.frame, start), _names_after(place, loops[-1].node)
    read = {name: variables[name] for name in _read_first(later) if name in variables}
    read = {name: value for name, value in read.items() if value is not loops[-1].over}  # such as a progress bar
    rows = {name: v for name, v in read.items() if flow.of(v).kind is Kind.ROWS and _is_fresh(trace, v, place, end)}
    # As in `if n_gpu > 1: loss = loss.mean()`, which a script's own DDP branch skips.
    losses = {op.args[0] for op in trace.named(".mean", ".sum", dormant=True) if op.place.dormant}
    rows = {name: value for name, value in rows.items() if value not in losses}
    used = {each.id for each in later if not _is_measured(place.source.parents[each])}
    needed = {name: value for name, value in rows.items() if name in used or value in map(rows.get, used)}
    for chosen in [needed, rows] if len(needed) < len(rows) else [rows]:
        if gathering := _of_variables(program, place, end, chosen, read.values()):
            yield gathering


def _of_variables(
    program: Program, place: Place, end: int, rows: dict[str, Value], read: Iterable[Value]
) -> Gathering | None:
    trace, flow, start = program.trace, program.derive(unchanged_flow), program.trace.end_of(place)
    is_fit = all(_can_join(flow.of(value)) and not _holds_more(program, flow, value) for value in rows.values())
    if not rows or not is_fit or not _is_closed(program, start, end):
        return None
    values = frozenset(reached(rows.values(), _inside))
    copies = Copies(trace, place.frame, values, start, end)
    is_named_twice = len(set(rows.values())) < len(rows)
    if copies.lose_a_change(program.derive(changes_in_place), end if is_named_twice else place.frame.start):
        return None
    if copies.meet_originals(read, rows):
        return None
    escapes = copies.escapes(place.frame.result) if end == place.frame.end else copies.escapes(*values)
    stacks = tuple(flow.of(value).stacked for value in rows.values())
    return Gathering(place, start, end, values, escapes, place.statement, names=tuple(rows), stacks=stacks)


def in_every_run(program: Program, flow: BatchFlow, first: Gathering, runs: list[Place]) -> list[Gathering]:
    """One edit serves all these runs, and every function that the call may stand for. Empty if it cannot."""
    trace = program.trace
    if first.names:
        found = [next((each for each in _after(program, run) if each.names == first.names), None) for run in runs]
    else:
        made: list[Frame | Op] = [frame for frame in trace.frames if frame.call is first.node]
        made += [op for op in trace.by_node.get(first.node, ()) if op.name not in ("unknown", "attr")]
        times = {run.time for run in runs}
        calls = [call for each in made if (call := _call_of(program, each)).place and call.place.time in times]
        outermost = [call for call in calls if not any(other.start < call.start < other.end for other in calls)]
        found = [_at_call(program, flow, call) for call in outermost]
    shape = (first.arguments, first.names, first.stacks)
    alike = [each for each in found if each and (each.arguments, each.names, each.stacks) == shape]
    return alike if len(alike) == len(found) else []


def _is_fresh(trace: Trace, value: Value, place: Place, end: int) -> bool:
    """Whether a copy can take a variable's place after a statement.

    What an earlier round left there has been gathered already, and others would miss a change to a container's copy.
    """
    start, own_loops = trace.end_of(place), [loop for loop in place.loops if loop.place.frame is place.frame]
    since = own_loops[-1].start if own_loops else 0
    made = [each for each in options(value) if type(each) is not Const]
    filled = changed(trace, start, end).intersection(made)
    return all(since < each.time <= start for each in made) and all(each.time > place.frame.start for each in filled)


def _names_after(place: Place, loop: ast.AST) -> list[ast.Name]:
    """In the rest of the step."""
    scope = next(
        node
        for node in enclosing(place.source, place.statement)
        if node is loop or isinstance(node, (ast.FunctionDef, ast.Module))
    )
    return [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Name) and node.lineno > (place.statement.end_lineno or 0)
    ]


def _is_measured(around: ast.AST) -> bool:
    is_length = type(around) is ast.Call and last_name(around.func) == "len"
    return is_length or (type(around) is ast.Attribute and around.attr in ("size", "shape"))


def _read_first(later: list[ast.Name]) -> list[str]:
    """The names that are read before they are assigned."""
    first_use: dict[str, bool] = {}
    for node in sorted(later, key=lambda each: (each.lineno, isinstance(each.ctx, ast.Store), each.col_offset)):
        first_use.setdefault(node.id, isinstance(node.ctx, ast.Load))
    return [name for name, is_read in first_use.items() if is_read]
