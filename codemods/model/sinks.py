"""The uses of a value that must come out as they did: losses, decisions, schedules, and what is saved."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.expectations import simple_tests
from codemods.index.values import (
    Choice,
    Loop,
    Object,
    Op,
    Value,
    all_origins,
    inputs,
    is_op,
    members,
    options,
    origins,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.decisions import choices_of_items
from codemods.model.facts import is_statement, library_name, wrapper_call
from codemods.model.file_races import FileRaces
from codemods.model.hidden_inputs import stored_items
from codemods.model.launch import rank_guards
from codemods.model.library_calls import calls_for_effect, is_applied, library_has
from codemods.model.own_gradients import weight_gradients
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.read_aside import figures_read_aside
from codemods.model.shares import Kind, operand_node
from codemods.model.sink import GIVEN_GRADIENTS, Sink, user_of
from codemods.model.state_changes import new_data, state_changes
from codemods.model.steering import decision, steering
from codemods.model.surveys import imprints
from codemods.model.timeline import Timeline

REPORTS = ("builtins.print", ".info", ".write", ".add_scalar", ".set_description", "logging.info")
SAVES = (
    *("torch.save", "json.dump", "pickle.dump", "joblib.dump", "scipy.io.savemat"),
    *("numpy.save", "numpy.savez", "numpy.savez_compressed", "numpy.savetxt"),
)


def sinks_of(program: Program) -> list[Sink]:
    found = [
        *_losses(program),
        *steering(program),
        *_schedules(program),
        *_saved(program),
        *_results(program),
        *_totals(program),
        *_lasting(program),
        *_imprints(program),
        *_running_statistics(program),
        *_read_by_models(program),
        *(Sink("state", user_of(op.node, op.place, op), op, None) for op in figures_read_aside(program)),
        *_new_data(program),
        *_size_checks(program),
    ]
    choices = choices_of_items(program, [each.value for each in found])
    found += [each for guard, must_agree in choices.items() for each in decision(program, guard, must_agree)]
    return [sink for sink in found if not sink.user.place.dormant and wrapper_call(sink.user.place) is None]


def _losses(program: Program) -> Iterator[Sink]:
    for backward in program.backwards:
        call = backward.scaled_by or backward.op
        position = next((at for at, each in call.arguments() if each is backward.loss), 0)
        yield Sink("loss", backward.op, backward.loss, operand_node(call, position))
        for at, given in backward.op.arguments():
            if at in (1, *GIVEN_GRADIENTS) and given is not backward.loss:
                yield Sink("exact", backward.op, given, operand_node(backward.op, at))
    for op in program.derive(weight_gradients):
        if loss := op.argument(0, "outputs"):
            yield Sink("loss", op, loss, operand_node(op, 0 if op.args else "outputs"))


def _schedules(program: Program) -> Iterator[Sink]:
    stepping = {step.op for step in program.steps if step.scaler}
    yield from (Sink("exact", op, op.args[1], None) for op in program.trace.named("rate"))
    for op in (*program.trace.named(".step"), *_unseen_schedules(program)):
        positional = list(enumerate(op.args))[is_applied(op.name) :]
        for position, value in [*positional, *op.kwargs.items()] if op not in stepping else ():
            yield Sink("exact", op, value, operand_node(op, position), must_agree=True)  # type: ignore[arg-type]
    for _, read in program.derive(FileRaces).rereads:
        if read.path is not None:
            yield Sink("path", read.op, read.path, read.written, must_agree=True)


def _unseen_schedules(program: Program) -> list[Op]:
    """Calls for no result of a library that is given an optimizer, or that has been."""
    optimizers, timeline = {each.value for each in program.optimizers}, program.derive(Timeline)
    calls = (op for op in program.derive(calls_for_effect) if op.name != ".step" and timeline.is_training(op))
    return [op for op in calls if library_has(op, optimizers)]


def _lasting(program: Program) -> Iterator[Sink]:
    for change in program.derive(state_changes):
        for value, node in change.given:
            yield Sink("state", user_of(change.node, change.place, value), value, node, must_agree=change.sets_rate)


def _imprints(program: Program) -> Iterator[Sink]:
    """Augmentation, dropout and rounding give each rank features of its own, and the weights would stay apart."""
    for node, place, value, written in imprints(program):
        yield Sink("exact", user_of(node, place, value), value, written, must_agree=True)


def _running_statistics(program: Program) -> Iterator[Sink]:
    """A BatchNorm keeps something of its batch, and so may a library's model that is called for no result."""
    timeline = program.derive(Timeline)
    for op in (each for each in program.trace.named("call") if wrapper_call(each.place) is None):
        keeps = "BatchNorm" in library_name(op.args[0]) or (is_opaque(op.args[0]) and is_statement(op))
        if keeps and op.result is None and timeline.in_batch_loop(op.place):
            yield Sink("effect", op, op, None)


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
            yield Sink("state", user_of(op.node, op.place, op), op, None)


def _new_data(program: Program) -> Iterator[Sink]:
    for op in new_data(program):
        tests = [test for each in inputs(op) if type(each) is Choice for test in each.conditions]
        yield from (Sink("exact", op, each, None) for each in (*inputs(op), *tests))


def _size_checks(program: Program) -> Iterator[Sink]:
    """An assertion that a batch has the loader's size, or enough samples of a kind, would fail on a part of it."""
    timeline, flow = program.derive(Timeline), program.derive(unchanged_flow)
    for op in (each for each in program.trace.named("assert") if wrapper_call(each.place) is None):
        if not timeline.is_training(op):
            continue
        if _expects_failure(op):
            yield Sink("exact", op, op.args[0], getattr(op.node, "test", None), must_agree=True)
        tests = simple_tests(op.args[0])
        for test in (each for each in tests if type(each) is Op and each.name in ("==", "!=", "<", "<=", ">", ">=")):
            larger = test.args[test.name.startswith("<")]
            is_count = timeline.in_batch_loop(op.place) and flow.of(larger).kind is Kind.SUM and _counts(larger)
            if is_count or any(flow.of(each).global_size for each in test.args):
                yield Sink("exact", op, test, None)


def _expects_failure(check: Op) -> bool:
    handlers = (each for block in check.place.context.blocks for each in getattr(block.node, "handlers", ()))
    return any(each.type and "AssertionError" in ast.unparse(each.type) for each in handlers)


def _counts(total: Value) -> bool:
    """Any part of a batch has a length, but it may lack the samples that a mask counts."""
    return any(is_op(each, ".sum", "torch.sum") for each in origins(total, stop=lambda each: not is_op(each, ".item")))


def _saved(program: Program) -> Iterator[Sink]:
    for op in program.trace.named(*SAVES):
        given: list[tuple[int | str, Value]] = [*enumerate(op.args[:2]), *op.kwargs.items()]
        for position, value in given if not rank_guards(program, op.place) else ():
            yield from _leaves(op, value, operand_node(op, position), set())


def _results(program: Program) -> Iterator[Sink]:
    """What is reported of a pass that takes gradients and no step, as an evaluation under attack does."""
    stepping = {loop for step in program.steps for loop in step.op.place.loops}
    walks = {each.op: program.walks(each) for each in program.training_passes if not each.op.place.frame.yields}
    tests: dict[Value, list[Loop]] = {op: loops for op, loops in walks.items() if loops and stepping.isdisjoint(loops)}
    for op in program.trace.named(*REPORTS) if tests else ():
        for position, value in enumerate(op.args):
            behind = tests.keys() & all_origins([value], last=walks)
            is_total = behind and all(loop not in op.place.loops for each in behind for loop in tests[each])
            if is_total and not rank_guards(program, op.place):
                yield Sink("saved", op, value, operand_node(op, position))


def _leaves(user: Op, value: Value, node: ast.expr | None, seen: set[Value]) -> Iterator[Sink]:
    containers = [each for each in options(value) if type(each) is Object and each.cls is None]
    if not containers:
        yield Sink("saved", user, value, node)
        yield from (Sink("saved", user, each, None) for each in stored_items(value))
    for container in (each for each in containers if each not in seen):
        seen.add(container)
        for item, written in container.contents_as_written():
            at = Op("element", (item,), {}, container.node, container.place, container.time) if written else user
            yield from _leaves(at, item, written, seen)


def _totals(program: Program) -> Iterator[Sink]:
    """One rank's total, divided by something that stayed global, would be shown too small."""
    timeline, flow = program.derive(Timeline), program.derive(unchanged_flow)
    for op in program.trace.named("/"):
        if (
            not timeline.is_training(op)
            or op in program.training_inputs
            or wrapper_call(op.place)
            or rank_guards(program, op.place)
        ):
            continue
        counts_samples = any(
            is_op(each, "builtins.len", "attr")
            for each in origins(op.args[1], stop=lambda v: type(v) is Op and len(v.name) > 2)
        )
        if (counts_samples or not timeline.in_batch_loop(op.place)) and not flow.of(op.args[1]).is_local:
            yield Sink("total", op, op.args[0], operand_node(op, 0))
