"""The uses of a value that must come out as they did: losses, decisions, schedules, and what is saved."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from codemods.index.names import STOPS
from codemods.index.syntax import goes_on
from codemods.index.trace import OptionalItems
from codemods.index.values import (
    Choice,
    Guard,
    Loop,
    Object,
    Op,
    Place,
    Value,
    all_origins,
    inputs,
    is_op,
    members,
    options,
    origins,
)
from codemods.model.batch_flow import BatchFlow, unchanged_flow
from codemods.model.effects import Effects
from codemods.model.facts import wrapper_call
from codemods.model.file_races import FileRaces
from codemods.model.launch import rank_guards
from codemods.model.own_gradients import weight_gradients
from codemods.model.program import Program
from codemods.model.shares import Fix, Kind, Problem, operand_node
from codemods.model.state_changes import state_changes
from codemods.model.timeline import Timeline


@dataclass(frozen=True)
class Sink:
    """`must_agree`: ranks that differ here, however slightly, hang or drift apart."""

    role: Literal["loss", "exact", "total", "saved", "loop", "path", "state"]
    user: Op
    value: Value
    node: ast.expr | None
    must_agree: bool = False

    def problem(self, flow: BatchFlow) -> Problem | None:
        share = flow.seen_from(self.user, self.value, self.node)
        if self.role == "total":
            return (
                flow.demand(self.user, self.value, self.node) if share.kind is Kind.SUM and not share.problem else None
            )
        if share.problem:
            return share.problem
        if self.role == "loss":
            if share.kind is Kind.SUM:
                return Problem(self.user, Fix.TIMES, self.value, self.node)
            # A backward pass from a wrapper's own loss ran on one GPU only, or with weights for the replicas.
            is_one_loss = share.direct and len(self.user.args) == 1 and "gradient" not in self.user.kwargs
            return (
                None if not share.is_local or share.kind is Kind.MEAN or is_one_loss else Problem(self.user, Fix.GATHER)
            )
        is_counted = self.role == "loop" and is_op(self.value, "builtins.range")
        if share.drawn and (is_counted or (self.role == "state" and not (self.must_agree and self.node))):
            return Problem(share.drawn, Fix.SHARE, share.drawn)
        if self.role == "loop":
            return Problem(self.user, Fix.GATHER) if share.is_local else None
        if share.direct and self.role in ("exact", "state"):
            return Problem(self.user, Fix.MEAN, self.value, self.node)
        return flow.demand(self.user, self.value, self.node)


def sinks_of(program: Program) -> list[Sink]:
    found = [
        *_losses(program),
        *_decisions(program),
        *_schedules(program),
        *_saved(program),
        *_totals(program),
        *_lasting(program),
        *_read_by_models(program),
        *_new_data(program),
        *_size_checks(program),
    ]
    found += _optional_terms(program, found)
    return [sink for sink in found if not sink.user.place.dormant and wrapper_call(sink.user.place) is None]


def _user(node: ast.AST, place: Place, value: Value) -> Op:
    return Op("sink", (value,), {}, node, place, max(place.time, getattr(value, "time", 0)) + 1)


def _losses(program: Program) -> Iterator[Sink]:
    for backward in program.backwards:
        call = backward.scaled_by or backward.op
        position = next((at for at, each in (*enumerate(call.args), *call.kwargs.items()) if each is backward.loss), 0)
        yield Sink("loss", backward.op, backward.loss, operand_node(call, position))  # type: ignore[arg-type]
    for op in program.derive(weight_gradients):
        position = 0 if op.args else "outputs"
        yield from (Sink("loss", op, each, operand_node(op, position)) for each in [op.argument(0, "outputs")] if each)


def _decisions(program: Program) -> Iterator[Sink]:
    trace, timeline, effects = program.trace, program.derive(Timeline), program.derive(Effects)
    together = [*program.lockstep, *program.derive(weight_gradients)]
    places = [op.place for op in (*together, *trace.named(".step", ".load_state_dict", ".requires_grad_"))]
    loops = {loop for op in together for loop in op.place.loops}
    places += [
        each.place for each in program.derive(state_changes) if timeline.in_training_loop(each.place) or each.sets_rate
    ]
    places += [each.user.place for each in _new_data(program)]
    places += [op.place for op in program.derive(FileRaces).meetings]
    places += [op.place for op in trace.named(*STOPS) if timeline.in_training_loop(op.place)]
    for leaving in trace.exits:
        own = [loop for loop in leaving.place.loops if loop.place.frame is leaving.place.frame]
        left = own if isinstance(leaving.node, ast.Return) else [] if isinstance(leaving.node, ast.Raise) else own[-1:]
        is_caught = isinstance(leaving.node, ast.Raise) and _is_caught(leaving.place, loops)
        places += [leaving.place] if is_caught or loops.intersection(left) else []
    deciding = {guard: True for place in places for guard in place.guards}
    recording = {guard: False for each in (*effects.writes, *effects.opened) for guard in each.place.guards}
    seen = set()
    for guard, must_agree in {**recording, **deciding}.items():
        if (guard.test, guard.node, must_agree) not in seen and not rank_guards(guard.place):
            seen.add((guard.test, guard.node, must_agree))
            yield _decision(guard, guard.test, must_agree)
    batches = {each.op for each in program.passes}
    for loop in sorted(loops, key=lambda each: each.start):
        if loop.over is not None and isinstance(loop.node, ast.While):
            yield _decision(loop, loop.over, True)
        elif loop.element is not None and not any(
            loop.start < op.time < loop.end and loop not in op.place.loops for op in batches
        ):
            sources = [
                op.args[0]
                for op in trace.between(loop.start, loop.end)
                if op.name == "each" and loop not in op.place.loops
            ]
            yield from (Sink("loop", _user(loop.node, loop.place, each), each, None) for each in sources)


def _is_caught(raising: Place, loops: set[Loop]) -> bool:
    """Whether an error is a way to leave a step or a loop, and does not end the job."""
    tries = [block.node for block in raising.context.blocks if isinstance(block.node, ast.Try)]
    return not loops.isdisjoint(raising.loops) and any(goes_on(each) for node in tries for each in node.handlers)


def _decision(entry: Guard | Loop, test: Value, must_agree: bool) -> Sink:
    node = getattr(entry.node, "test", None)
    is_instance = type(test) is Object and test.cls is not None and test.cls.member("__bool__")
    asked = Op("builtins.bool", (test,), {}, entry.node, entry.place, entry.place.time) if is_instance else test
    return Sink("exact", _user(entry.node, entry.place, asked), asked, node, must_agree)


def _optional_terms(program: Program, sinks: list[Sink]) -> list[Sink]:
    """The tests in `if mask.any(): losses.append(...)`, wherever the list matters."""
    trace, timeline = program.trace, program.derive(Timeline)
    loops = timeline.training_loops
    writes = trace.writes_between(loops[0].start, loops[-1].end) if loops else []
    added = trace.optional_items + [
        OptionalItems(owner, [new], [each for each in place.guards if each.place.time > owner.time])
        for owner, key, new, _, place, node in writes
        if node and new and type(key) is tuple and type(owner) is Object
    ]
    added = [each for each in added if any(timeline.in_batch_loop(guard.place) for guard in each.guards)]
    needed = all_origins((each.value for each in sinks), ends=("output",)) if added else set()
    deciding: dict[Guard, bool] = {}
    for container, items, guards in added:
        is_in_loss = not program.gradient_path.isdisjoint(items) and container.time > loops[0].start
        if is_in_loss or container in needed or any(each in needed and each.time > container.time for each in items):
            deciding.update({each: is_in_loss or deciding.get(each, False) for each in guards})
    return [_decision(guard, guard.test, agree) for guard, agree in deciding.items() if not rank_guards(guard.place)]


def _schedules(program: Program) -> Iterator[Sink]:
    stepping = {step.op for step in program.steps if step.scaler}
    yield from (Sink("exact", op, op.args[1], None) for op in program.trace.named("rate"))
    for op in program.trace.named(".step"):
        for position, value in [*list(enumerate(op.args))[1:], *op.kwargs.items()] if op not in stepping else ():
            yield Sink("exact", op, value, operand_node(op, position), must_agree=True)  # type: ignore[arg-type]
    for _, read in program.derive(FileRaces).rereads:
        if read.path is not None:
            yield Sink("path", read.op, read.path, read.written, must_agree=True)


def _lasting(program: Program) -> Iterator[Sink]:
    for change in program.derive(state_changes):
        for value, node in change.given:
            yield Sink("state", _user(change.node, change.place, value), value, node, must_agree=change.sets_rate)


def _read_by_models(program: Program) -> Iterator[Sink]:
    """Figures that the loop leaves in a global or in the options, and that a wrapped model reads from there."""
    loops, flow = program.derive(Timeline).training_loops, program.derive(unchanged_flow)
    ops = program.trace.between(loops[0].start, loops[-1].end) if loops else []
    outside = {op for op in ops if wrapper_call(op.place) is None}
    forwards = set(program.training_forwards)
    results = [op.args[0] for op in program.trace.named("output") if op.args[1] in forwards]
    given = set(members((each for op in forwards for each in inputs(op)), depth=3))
    for op in sorted(outside.intersection(all_origins(results, last=outside)) - given, key=lambda each: each.time):
        if flow.of(op).kind is not Kind.ROWS:
            yield Sink("state", _user(op.node, op.place, op), op, None)


def _new_data(program: Program) -> Iterator[Sink]:
    """The loaders, samplers and subsets that are made between passes."""
    for op in program.trace.named("torch.utils.data.*"):
        if program.derive(Timeline).in_training_loop(op.place) and op.name.rpartition(".")[2][0].isupper():
            tests = [test for each in inputs(op) if type(each) is Choice for test in each.conditions]
            yield from (Sink("exact", op, each, None) for each in (*inputs(op), *tests))


def _size_checks(program: Program) -> Iterator[Sink]:
    """An assertion that a batch has the loader's size would fail on a part of it."""
    timeline, flow = program.derive(Timeline), program.derive(unchanged_flow)
    for op in (each for each in program.trace.named("assert") if wrapper_call(each.place) is None):
        tests = origins(op.args[0], stop=lambda each: not is_op(each, "and", "or", "not"))
        for test in (each for each in tests if type(each) is Op and each.name in ("==", "!=", "<", "<=", ">", ">=")):
            if timeline.is_training(op) and any(flow.of(each).global_size for each in test.args):
                yield Sink("exact", op, test, None)


def _saved(program: Program) -> Iterator[Sink]:
    for op in program.trace.named("torch.save", "json.dump", "pickle.dump", "numpy.save"):
        if not rank_guards(op.place):
            for position, value in enumerate(op.args[:2]):
                yield from _leaves(op, value, operand_node(op, position), set())


def _leaves(user: Op, value: Value, node: ast.expr | None, seen: set[Value]) -> Iterator[Sink]:
    containers = [each for each in options(value) if type(each) is Object and each.cls is None]
    if not containers:
        yield Sink("saved", user, value, node)
    for container in (each for each in containers if each not in seen):
        seen.add(container)
        nodes = dict(container.written)
        for item in container.contents():
            at = Op("sink", (item,), {}, container.node, container.place, container.time) if item in nodes else user
            yield from _leaves(at, item, nodes.get(item), seen)


def _totals(program: Program) -> Iterator[Sink]:
    """One rank's total, divided by something that stayed global, would be shown too small."""
    timeline, flow = program.derive(Timeline), program.derive(unchanged_flow)
    for op in program.trace.named("/"):
        if (
            not timeline.is_training(op)
            or op in program.training_inputs
            or wrapper_call(op.place)
            or rank_guards(op.place)
        ):
            continue
        counts_samples = any(
            is_op(each, "builtins.len", "attr")
            for each in origins(op.args[1], stop=lambda v: type(v) is Op and len(v.name) > 2)
        )
        if (counts_samples or not timeline.in_batch_loop(op.place)) and not flow.of(op.args[1]).is_local:
            yield Sink("total", op, op.args[0], operand_node(op, 0))
