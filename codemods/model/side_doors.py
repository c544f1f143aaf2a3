"""What training changes in ways that the trace does not show. Only the whole-batch loop is then sure to be exact."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.values import Object, Op, Place, Value, inputs, is_op, key_of, operands, options, origins
from codemods.model.batch_flow import unchanged_flow
from codemods.model.changed_batches import unseen_entries
from codemods.model.facts import module_calls, wrapper_call
from codemods.model.program import Program
from codemods.model.reconfigured import reconfigurations, switched_reductions
from codemods.model.timeline import Timeline
from codemods.model.unreached import is_left_to_library, left_to_libraries

Door = tuple[ast.AST, Place, str]
_ADVANCES = ("take", "builtins.next", "itertools.islice", ".pop", ".popleft", ".readline")


def side_doors(program: Program) -> Iterator[Door]:
    timeline = program.derive(Timeline)
    for node, place, text in (
        *_code_from_text(program),
        *_namespaces(program),
        *_hidden_figures(program),
        *_left_to_run(program),
        *_cursors(program),
    ):
        if timeline.in_training_loop(place) and wrapper_call(place) is None:
            yield node, place, text
    yield from (
        (op.node, op.place, "the step has put more than rows into this batch") for op in unseen_entries(program)
    )
    yield from _rewirings(program)
    yield from _changed_layers(program)
    yield from _parts_by_gpu(program)


def _code_from_text(program: Program) -> Iterator[Door]:
    """`exec`, and a method of one of the project's plain objects whose name we cannot tell."""
    trace = program.trace
    methods = {op for op in trace.named("builtins.getattr") if op.is_called and _is_plain_instance(op.argument(0))}
    calls = [op for op in trace.named("call") if not methods.isdisjoint(options(op.args[0]))] if methods else []
    for op in (*trace.named("builtins.exec"), *calls):
        yield op.node, op.place, "we cannot tell which code this runs"


def _is_plain_instance(value: Value | None) -> bool:
    return type(value) is Object and value.cls is not None and not value.kind


def _namespaces(program: Program) -> Iterator[Door]:
    """Variables and attributes that are assigned through their dict."""
    trace, text = program.trace, "we cannot tell what reads this"
    for op in trace.named(".update", "setitem"):
        if _is_namespace(op.args[0]):
            yield op.node, op.place, text
    for write in trace.writes:
        if write.node and type(write.key) is tuple and _is_namespace(write.owner):
            yield write.node, write.place, text


def _is_namespace(value: Value) -> bool:
    if type(value) is Op and key_of(value) == "__dict__":
        return type(value.args[0]) is not Object  # `hidden_inputs` follows those of the project's own objects
    return is_op(value, "builtins.vars", "builtins.globals")


def _hidden_figures(program: Program) -> Iterator[Door]:
    """Figures of the batch that order a list, pick from one, or go to an object's own `__setattr__`."""
    trace, timeline, flow = program.trace, program.derive(Timeline), program.derive(unchanged_flow)

    def is_local(value: Value | None, place: Place) -> bool:
        if value is None or not timeline.in_training_loop(place) or module_calls(place):
            return False
        return flow.of(value).may_differ

    for op in trace.named("builtins.sorted", ".sort"):
        if is_local(op.kwargs.get("computed"), op.place):
            yield op.node, op.place, "a figure of the batch decides this order"
    for op in trace.named("picked"):
        if timeline.in_training_loop(op.place) and (flow.of(op.args[0]).drawn or is_local(op.args[0], op.place)):
            yield op.node, op.place, "each process could pick another model or loader here"
    watching = {each for each in trace.objects if each.cls and not each.kind and each.cls.member("__setattr__")}
    for write in trace.writes if watching else ():
        if write.node and write.owner in watching and is_local(write.new, write.place):
            yield write.node, write.place, "we cannot tell what reads this"


def _left_to_run(program: Program) -> Iterator[Door]:
    """A generator that is sent a figure of the batch, and a function that is left to a library along with one."""
    trace, timeline, flow = program.trace, program.derive(Timeline), program.derive(unchanged_flow)
    calls = trace.named(".send") if trace.named("sent") else []
    unrun = {each for each in left_to_libraries(program) if type(each.node) is not ast.Lambda}
    for op in trace.where(is_left_to_library) if unrun else ():
        if any(getattr(each, "callee", each) in unrun for each in operands(op, depth=1)):
            calls.append(op)
    for op in (each for each in calls if timeline.in_training_loop(each.place)):
        if any(flow.of(each).may_differ for each in inputs(op)):
            yield op.node, op.place, "we do not follow the code that gets this figure of the batch"


def _cursors(program: Program) -> Iterator[Door]:
    """The batch says how far a step gets in an iterator, a queue or a file that all ranks have alike."""
    timeline, flow = program.derive(Timeline), program.derive(unchanged_flow)
    for op in (each for each in program.trace.named(*_ADVANCES) if each.args and timeline.in_batch_loop(each.place)):
        step = next(loop for loop in op.place.loops[::-1] if loop in timeline.batch_loops)
        counts = [loop.over for loop in op.place.loops if loop.start > step.start and loop.over]
        counts += [guard.test for guard in op.place.guards if guard.place.time > step.start and not guard.early]
        counts += op.args[1:] if op.name == "itertools.islice" else ()
        older = [each for each in options(op.args[0]) if each.time < step.start and _keeps_its_place(each, op)]
        is_varying = any(share.may_differ and share.field < 2 for share in map(flow.of, counts if older else ()))
        if is_varying and not any(flow.of(each).may_differ for each in older):
            yield op.node, op.place, "the batch decides how much this takes"


def _keeps_its_place(source: Value, taker: Op) -> bool:
    return taker.name != "itertools.islice" or (type(source) is Object and source.kind == "iterator")


def _rewirings(program: Program) -> Iterator[Door]:
    """After these, a call or an attribute means something other than what we followed."""
    trace = program.trace
    for write in (
        each for name in ("__class__", "__bases__", "__defaults__", "__code__") for each in trace.writes_to(name)
    ):
        if write.node and type(write.owner) is not Op:
            yield write.node, write.place, "we do not follow this change of a class or a function"
    shared = [each for each in trace.writes_to("__dict__") if each.node and each.new is not each.owner]
    for write in shared:
        if type(write.new) is Object and sum(each.new is write.new for each in shared) > 1:
            yield write.node or write.place.statement, write.place, "several objects share these attributes"


def _changed_layers(program: Program) -> Iterator[Door]:
    for write in switched_reductions(program):
        yield write.node or write.place.statement, write.place, "the criterion does not always reduce in one way"
    for each in reconfigurations(program):
        yield each.node or each.place.statement, each.place, "this changes what a layer or a criterion does"


def _parts_by_gpu(program: Program) -> Iterator[Door]:
    """Each replica got all of a list, and may take its own samples from it by the number of its GPU."""
    trace, batches = program.trace, {each.op for each in program.training_passes}
    asked = trace.named(".get_device", "torch.cuda.current_device", "attr")
    numbers = {op for op in asked if wrapper_call(op.place) and (op.name != "attr" or key_of(op) == "index")}
    for op in (each for each in trace.named("item") if wrapper_call(each.place)) if numbers else ():
        is_by_gpu = not numbers.isdisjoint(origins(op.args[1], ends=("call", "output", "each")))
        if is_by_gpu and not batches.isdisjoint(origins(op.args[0], ends=("call", "output"))):
            yield op.node, op.place, "the model picks its samples by the number of its GPU"
