"""Where a loss keeps samples apart only if a tensor from the loader has a second axis, which nothing shows."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Object, Op, Value, origins
from codemods.model import tensor_ops as table
from codemods.model.batch_flow import BatchFlow
from codemods.model.fields import loss_name
from codemods.model.shares import Kind
from codemods.model.transfer.operands import literal

_AXIS_POSITIONS = {**table.ALONG_AXIS, **table.REDUCING, "normalize": 2}


def assumed_shapes(flow: BatchFlow) -> Iterator[tuple[Op, str]]:
    """Each with what is assumed."""

    def fields_of(user: Op, value: Value) -> set[Value]:
        is_rows = flow.seen_from(user, value).kind is Kind.ROWS
        return flow.fields.shaping(value, lambda each: flow.of(each).is_local) if is_rows else set()

    def is_unshaped(user: Op, value: Value) -> bool:
        return bool(fields := fields_of(user, value)) and fields.isdisjoint(wide)

    behind = origins(*(each.loss for each in flow.program.backwards), ends=("each", "output"))
    ops = [each for each in behind if type(each) is Op and each.args]
    wide = flow.fields.model_inputs.union(*(fields_of(op, op.args[0]) for op in ops if _needs_second_axis(op)))
    for op in ops:
        if _axis(op) == -1 and is_unshaped(op, op.args[0]):
            yield op, "this has more than one number for each sample"
        elif table.short_name(op) in table.ELEMENTWISE or loss_name(op) in table.BROADCASTING_LOSSES:
            columns = [each for each in op.args if (share := flow.seen_from(op, each)).column or share.widened]
            if columns and any(each not in columns and is_unshaped(op, each) for each in op.args):
                yield op, "the tensor from the loader has a second axis, like the other operand"


def _axis(op: Op) -> object:
    name = table.short_name(op)
    position, default = _AXIS_POSITIONS.get(name), table.LAST_AXES.get(name, (None,))[0]
    return None if position is None else literal(op.argument(position, "dim") or op.kwargs.get("axis"), default)


def _needs_second_axis(op: Op) -> bool:
    if op.name == "item":
        return type(key := op.args[1]) is Object and sum(literal(each) is not None for each in key.items) > 1
    return _axis(op) in (1, 2, 3)
