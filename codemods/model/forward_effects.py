"""What a wrapped model does besides returning its result. DataParallel ran it on copies, and threw those away."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from itertools import chain

from codemods.index.gradients import gradient_path, is_layer, is_parameter
from codemods.index.memory import Slot
from codemods.index.objects import is_module
from codemods.index.values import (
    Choice,
    Const,
    Object,
    Op,
    Value,
    Write,
    all_origins,
    fed_by,
    inputs,
    is_op,
    options,
    root_of,
    slot_name,
)
from codemods.model.backward_paths import read_outside
from codemods.model.facts import wrapper_call
from codemods.model.parameters import parts_of, weights_of
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.tensor_ops import is_structural, random_library
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import changes_of_weights

_HOOKED_NORMS = ("torch.nn.utils.spectral_norm", "torch.nn.utils.weight_norm")


def _writes_in_forward(program: Program) -> list[tuple[Write, Op]]:
    """The assignments of training passes, each with the wrapper's call that makes it."""
    trace, calls = program.trace, program.training_forwards
    inside = (each for call in calls for each in trace.writes_between(call.time, trace.end_of(call.place)))
    return [(write, call) for write in inside if write.node and (call := wrapper_call(write.place))]


def kept_attributes(program: Program) -> Iterator[Write]:
    """Assignments in `forward` to an attribute, an item or a global that the next step reads before it assigns it."""
    trace, calls = program.trace, program.training_forwards
    first: dict[Slot, Write] = {}
    for write, call in program.derive(_writes_in_forward):
        if not _is_replaced(write.owner) and (write.owner.time < call.time or _replaces_data(write)):
            first.setdefault((write.owner, write.key), write)
    tests = [guard.test for guard in trace.guards if wrapper_call(guard.place) in calls] if first else []
    used = all_origins([*tests, *(call.result or call for call in calls)]) if first else set()
    for write in first.values():
        is_read = any(each.time < write.time and _reads(each, write) for each in used)
        if not _is_in_place(write.new) and (is_read or _replaces_data(write)):
            yield write


def _reads(value: Value, write: Write) -> bool:
    """What the write left in an earlier step, or whether it left anything."""
    if type(value) is Op and value.name in ("builtins.hasattr", "in", "not in"):
        is_about_owner = any(write.owner in options(root_of(each)) for each in value.args)
        return is_about_owner and any(type(each) is Const and each.value == slot_name(write.key) for each in value.args)
    return type(value) is Choice and write.new in value.options


def kept_items(program: Program) -> Iterator[Op]:
    """Calls in `forward` that read a list which outlives it, and to which it adds."""
    trace = program.trace
    for call in program.training_forwards:
        end = trace.end_of(call.place)
        grown = {each for each in trace.containers_changed(call.time, end) if each.time < call.time and each.items}
        if not grown:
            continue
        used = all_origins([call.result or call])
        readers = (op for op in trace.between(call.time, end) if op in used and wrapper_call(op.place))
        yield from (op for op in readers if not grown.isdisjoint(inputs(op)))


def _replaces_data(write: Write) -> bool:
    """Of a weight or a buffer. Under DataParallel a copy of it got the new tensor."""
    whole = write.owner
    while type(whole) is Op and whole.name in ("attr", "item", "builtins.getattr"):
        whole = whole.args[0]
    is_part = whole is not write.owner and any(map(is_module, options(whole)))
    return write.key == "data" and (is_part or is_parameter(whole))


def _is_replaced(owner: Value) -> bool:
    """A BatchNorm that talks to its replicas is replaced by torch's."""
    cls = owner.cls if type(owner) is Object else None
    return bool(cls and cls.member("__data_parallel_replicate__"))


def _is_in_place(new: Value | None) -> bool:
    """The first GPU's copy shared its tensors with the model, so such a change did last."""
    if type(new) is not Op:
        return False
    is_tensor = any(type(each) is Op and each.name.startswith("torch.") for each in options(new.argument(0)))
    return new.name.endswith("_") or (is_tensor and type(new.node) is ast.AugAssign)


def holds_graph(program: Program, model: Value) -> bool:
    """Whether a training pass leaves a tensor with its autograd history on the model, which `deepcopy` refuses."""
    parts, trace = set(parts_of(model)), program.trace
    normed = (each for op in trace.named(*_HOOKED_NORMS) for each in options(op.argument(0, "module")))
    if not parts.isdisjoint(normed):
        return True
    left = [write.new for write, _ in program.derive(_writes_in_forward) if write.new and write.owner in parts]
    results = [each for value in left for each in options(value) if not is_module(each) and not is_parameter(each)]
    return any(is_layer(each) or is_parameter(each) for each in gradient_path(*results))


def copies_with_graph(program: Program) -> Iterator[Op]:
    """Under DataParallel such tensors went with the replicas."""
    timeline, first = program.derive(Timeline), program.backwards[0].op
    for op in program.trace.named("copy.deepcopy", "torch.optim.swa_utils.AveragedModel"):
        is_late = op.time > first.time or timeline.in_training_loop(op.place)
        if is_late and op.args and all(map(is_module, options(op.args[0]))) and holds_graph(program, op.args[0]):
            yield op


def side_results(program: Program) -> list[Op]:
    """What its layers computed, and gets to the loss through an attribute or a list."""
    made = {root_of(each) for each in program.derive(read_outside) & program.gradient_path}
    inside = (op for op in made if type(op) is Op and wrapper_call(op.place))
    found = [op for op in inside if op.name != "output" and not is_module(op)]
    found = [op for op in found if any(is_layer(each) or is_parameter(each) for each in program.path_of(op))]
    return sorted(found, key=lambda op: op.time)


def weights_set_by_samples(program: Program) -> Iterator[Op]:
    batches = {each.op for each in program.training_passes}
    changes = {op: _deciding(op, call) for op in program.derive(changes_of_weights) if (call := wrapper_call(op.place))}
    differing = fed_by(lambda each: each in batches or _is_drawn_inside(each), chain(*changes.values()), _data_behind)
    for op, deciding in changes.items():
        if not differing.isdisjoint(deciding) or _is_drawn_inside(op):
            yield op
    for weight in (each for wrap in program.wraps for each in weights_of(wrap.module)):
        if type(weight) is Op and is_op(weight, "torch.nn.Embedding") and setting(weight, "max_norm", 3) is not None:
            yield weight


def _deciding(change: Op, call: Op) -> list[Value]:
    tests = (guard.test for guard in change.place.guards[len(call.place.guards) :])
    return [*change.args[1:], *change.kwargs.values(), *tests]


def _data_behind(value: Value) -> Iterable[Value]:
    return () if type(value) is Op and is_structural(value) else inputs(value)


def _is_drawn_inside(value: Value) -> bool:
    return type(value) is Op and bool(random_library(value) and wrapper_call(value.place))
