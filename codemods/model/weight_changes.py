"""Code that changes a wrapped model's weights or gradients itself. DDP does not repeat that on other ranks."""

from __future__ import annotations

import ast
from itertools import chain

from codemods.index.calls import is_optimizer_class
from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.objects import is_module
from codemods.index.values import Op, Value, fed_by, key_of, members, options, origins
from codemods.model.facts import library_name, wrapper_call
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.tensor_ops import random_library
from codemods.model.timeline import Timeline
from codemods.model.wholes import LOOKUPS, TENSOR_LISTINGS, is_collection, is_in_place, taken_from

_FROM_VECTOR = "torch.nn.utils.vector_to_parameters"
_ALSO_WRITING = OPERATOR_NAMES | {_FROM_VECTOR}


def weight_changes(program: Program) -> list[Op]:
    """Those outside any wrapper."""
    timeline = program.derive(Timeline)
    loads = (op for op in program.trace.named(".load_state_dict") if timeline.is_training(op))
    return [op for op in (*program.derive(changes_of_weights), *loads) if wrapper_call(op.place) is None]


def changes_of_weights(program: Program) -> list[Op]:
    trace, wrapped = program.trace, min((wrap.value.time for wrap in program.wraps), default=0)
    weights = program.trained_weights.union(*(weights_of(wrap.module) for wrap in program.wraps))
    ops = sorted({*trace.where(_may_write_in_place), *trace.named_or_given((), "out")}, key=lambda op: op.time)
    targets = {op: found for op in ops if op.time > wrapped and not op.place.dormant and (found := _written_by(op))}
    parts = fed_by(lambda each: each in weights or _lists_state(each), chain(*targets.values()), taken_from)
    return [op for op, found in targets.items() if not parts.isdisjoint(found)]


def _lists_state(value: Value) -> bool:
    if type(value) is not Op:
        return False
    is_of_optimizer = key_of(value) == "state" and any(map(_is_optimizer, options(value.args[0])))
    is_of_group = value.name == "item" and key_of(value) == "params"
    is_listing = value.name in TENSOR_LISTINGS or value.name in LOOKUPS or key_of(value) in ("_parameters", "_buffers")
    return is_listing or is_of_optimizer or is_of_group or (value.name == "copy.deepcopy" and value.is_called)


def _is_optimizer(value: Value) -> bool:
    return is_optimizer_class(library_name(value))


def _may_write_in_place(name: str) -> bool:
    return (is_in_place(name) and name != ".requires_grad_") or _initialises(name) or name in _ALSO_WRITING


def _written_by(op: Op) -> list[Value]:
    if "out" in op.kwargs or op.name == _FROM_VECTOR:
        return options(op.kwargs.get("out") or op.argument(1, "parameters"))
    if op.name in OPERATOR_NAMES and not isinstance(op.node, ast.AugAssign):
        return []
    if op.name.startswith("torch._foreach_"):
        return members(op.args[:1], depth=1)
    return [each for each in op.args[:1] if not any(map(is_collection, options(each)))]


def _initialises(name: str) -> bool:
    return name == ".reset_parameters" or name.startswith(("torch.nn.init.", "torch.nn.utils.prune.random_"))


def is_random(change: Op) -> bool:
    sources = origins(change, ends=("output", "call", "torch.load", *TENSOR_LISTINGS))
    return _initialises(change.name) or any(
        type(each) is Op and (random_library(each) or _lists_new_weights(each, change)) for each in sources
    )


def _lists_new_weights(listing: Op, change: Op) -> bool:
    """As in `model.load_state_dict(Net().state_dict())`, in a loop."""
    owners = options(listing.args[0]) if listing.name in TENSOR_LISTINGS else []
    return any(is_module(each) and each.time > loop.start for each in owners for loop in change.place.loops[-1:])
