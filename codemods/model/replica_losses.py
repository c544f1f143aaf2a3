"""A model that averages its own loss gave one for each GPU. A rank gets a single number."""

from __future__ import annotations

from codemods.index.values import Op, Value, key_of, operands
from codemods.model.outputs import is_mean
from codemods.model.program import Program

_NEED_AN_AXIS = ("builtins.sum", "builtins.len", "torch.cat")
_TAKE_EACH = (".sum", "torch.sum", ".tolist")  # in training, the ranks' parts of these are put together


def counted_for_each_gpu(program: Program) -> Op | None:
    training = set(program.training_forwards)
    losses: set[Value] = {op for op in program.trace.named("output") if is_mean(op.args[0])}
    if not losses:
        return None
    evaluated = {op for op in losses if type(op) is Op and op.args[1] not in training}
    for op in program.trace.named(*_NEED_AN_AXIS, *_TAKE_EACH):
        given = operands(op, depth=int(op.name == "torch.cat"))
        if not (evaluated if op.name in _TAKE_EACH else losses).isdisjoint(given):
            return op
    return next((op for op in program.trace.named(".size", "item") if _measured(op) in losses), None)


def _measured(op: Op) -> Value | None:
    """The `x` of `x.size(0)` or `x.shape[0]`."""
    if op.name == ".size":
        return op.args[0] if op.argument(1, "dim") else None
    shape = op.args[0]
    return shape.args[0] if type(shape) is Op and (shape.name == ".size" or key_of(shape) == "shape") else None
