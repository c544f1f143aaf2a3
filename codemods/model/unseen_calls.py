"""Where code that we do not follow may call a wrapper on the batch: it is given the wrapper, or was made from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeGuard

from codemods.index.objects import is_module
from codemods.index.values import Op, Value, inputs, is_op, operands, options, origins, reached
from codemods.model.facts import Wrap, wrapper_call
from codemods.model.hidden_inputs import carried_by
from codemods.model.library_calls import arguments, is_applied, makers
from codemods.model.program import Program

# What these give cannot call the wrapper. A deep copy has weights of its own, and is judged as a model.
_LET_GO = ("output", "copy.deepcopy", ".state_dict", ".parameters", ".named_parameters")


def unseen_calls(program: Program) -> list[tuple[Op, Wrap]]:
    """Those that a backward pass goes through, in running order."""
    wraps: dict[Value, Wrap] = {wrap.value: wrap for wrap in program.wraps if program.leaves_data_parallel}
    batches = {each.op for each in program.training_passes}
    path = (each for each in program.gradient_path if type(each) is Op and each.result is None) if wraps else ()
    outside = (op for op in path if wrapper_call(op.place) is None and op.name not in _LET_GO)
    found = [(op, wraps[each]) for op in outside for each in _in_hand(op) if each in wraps]
    on_batch = (each for each in found if not batches or not batches.isdisjoint(origins(each[0])))
    return sorted(on_batch, key=lambda each: each[0].time)


def _in_hand(op: Op) -> list[Value]:
    called = op.args[:1] if op.name == "call" else makers(op)
    given = operands(op, depth=1)
    carried = (each for function in given for held in carried_by(function) for each in options(held))
    kept = (each for maker in reached([op], _receivers)[1:] if _is_applied(maker) for each in arguments(maker))
    return [*given, *carried, *kept, *(reached(called, _made_from) if called else ())]


def _receivers(value: Value) -> list[Value]:
    """What a class that we cannot name has made, as `eval(name)(model)` does, keeps its arguments."""
    return options(value.args[0]) if type(value) is Op and (_is_applied(value) or is_op(value, "attr", "item")) else []


def _is_applied(value: Value) -> TypeGuard[Op]:
    return type(value) is Op and value.result is None and is_applied(value.name)


def _made_from(value: Value) -> Iterable[Value]:
    return () if is_op(value, *_LET_GO) or is_module(value) else inputs(value)
