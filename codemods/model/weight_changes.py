"""Code that changes a wrapped model's weights or gradients itself. DDP does not repeat that on other ranks."""

from __future__ import annotations

from itertools import chain

from codemods.index.calls import is_optimizer_class
from codemods.index.gradients import is_layer
from codemods.index.objects import is_module
from codemods.index.values import Made, Op, Value, fed_by, key_of, options, origins
from codemods.model.facts import library_name, wrapper_call
from codemods.model.hidden_inputs import stored_items
from codemods.model.parameters import is_opaque, weights_of
from codemods.model.program import Program
from codemods.model.tensor_ops import random_library
from codemods.model.timeline import Timeline
from codemods.model.wholes import (
    LOOKUPS,
    TENSOR_LISTINGS,
    is_array,
    is_collection,
    may_write,
    taken_from,
    wholes_of,
    written_by,
)


def weight_changes(program: Program) -> list[Op]:
    """Those outside any wrapper, with the state dicts that take samples, or are loaded once training has begun."""
    timeline = program.derive(Timeline)
    loads = (
        op for op in program.trace.named(".load_state_dict") if timeline.is_training(op) or _takes_samples(program, op)
    )
    outside = (op for op in (*program.derive(changes_of_weights), *loads) if wrapper_call(op.place) is None)
    return [op for op in outside if not _prepares_a_new_model(timeline, op)]


def _takes_samples(program: Program, load: Op) -> bool:
    """Whether the program has put something of a batch into the dict."""
    stored = (item for each in options(load.argument(1, "state_dict")) for item in stored_items(each))
    return not {each.op for each in program.passes}.isdisjoint(origins(*stored))


def _prepares_a_new_model(timeline: Timeline, change: Op) -> bool:
    """Such as a judge that each evaluation builds. If training takes weights from it, those count as drawn."""
    if not change.args or not timeline.in_training_loop(change.place):
        return False
    roots = [each for each in wholes_of(change.args[0]) if isinstance(each, Made) and not taken_from(each)]
    is_new = (timeline.in_training_loop(each.place) and (is_module(each) or _is_built(each)) for each in roots)
    return bool(roots) and all(is_new)


def _is_built(value: Value) -> bool:
    return type(value) is Op and is_opaque(value) and value.name not in ("copy.deepcopy", "call", "unknown")


def changes_of_weights(program: Program) -> list[Op]:
    trace, wrapped = program.trace, min((wrap.value.time for wrap in program.wraps), default=0)
    weights = program.trained_weights.union(*(weights_of(wrap.module) for wrap in program.wraps))
    ops = sorted({*trace.where(_may_write_in_place), *trace.named_or_given((), "out")}, key=lambda op: op.time)
    targets = {op: found for op in ops if op.time > wrapped and not op.place.dormant and (found := tensors_changed(op))}
    parts = fed_by(lambda each: each in weights or _lists_state(each), chain(*targets.values()), taken_from)
    return [op for op, found in targets.items() if not parts.isdisjoint(found)]


def _lists_state(value: Value) -> bool:
    if type(value) is not Op:
        return False
    is_of_optimizer = key_of(value) == "state" and any(map(_is_optimizer, options(value.args[0])))
    is_of_group = value.name == "item" and key_of(value) == "params"
    is_listing = value.name in TENSOR_LISTINGS or value.name in LOOKUPS or key_of(value) in ("_parameters", "_buffers")
    return is_listing or is_of_optimizer or is_of_group or is_layer(value) or _is_copied_model(value)


def _is_copied_model(op: Op) -> bool:
    originals = options(op.argument(0)) if op.name == "copy.deepcopy" else []
    return any(is_module(each) or (op.is_called and not is_array(each)) for each in originals)


def _is_optimizer(value: Value) -> bool:
    return is_optimizer_class(library_name(value))


def _may_write_in_place(name: str) -> bool:
    return (may_write(name) and name != ".requires_grad_") or _initialises(name)


def tensors_changed(op: Op) -> list[Value]:
    written = op.args[:1] if _initialises(op.name) else written_by(op)
    is_listed = op.name == "torch.nn.utils.vector_to_parameters" or op.name.startswith("torch._foreach_")
    return [each for each in written if is_listed or not any(map(is_collection, options(each)))]


def _initialises(name: str) -> bool:
    return name == ".reset_parameters" or name.startswith(("torch.nn.init.", "torch.nn.utils.prune.random_"))


def is_random(program: Program, change: Op) -> bool:
    loops = [loop for loop in change.place.loops if loop in program.derive(Timeline).training_loops]
    surveys = {each.op for each in program.surveys}  # which may shuffle

    def is_drawn(value: Value) -> bool:
        """So are the weights of a model that the loop makes, as in `model.load_state_dict(Net().state_dict())`."""
        if type(value) is not Op:
            return False
        owners = options(value.args[0]) if value.name in TENSOR_LISTINGS else [value] * is_layer(value)
        is_new = any(is_module(each) and each.time > loop.start for each in owners for loop in loops)
        return is_new or value in surveys or bool(random_library(value))

    sources = origins(change, ends=("output", "call", "torch.load", *TENSOR_LISTINGS))
    return _initialises(change.name) or any(map(is_drawn, sources))
