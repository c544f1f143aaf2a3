"""Evaluations that took one loss from each GPU. A rank that evaluates the whole batch gets a single one."""

from __future__ import annotations

from codemods.index.values import Op, Value, operands
from codemods.model.outputs import is_mean
from codemods.model.program import Program

_TAKE_EACH = (".sum", "torch.sum", "builtins.sum", ".tolist", "torch.cat")


def counted_for_each_gpu(program: Program) -> Op | None:
    training = set(program.training_forwards)
    results = (op for op in program.trace.named("output") if op.args[1] not in training)
    losses: set[Value] = {op for op in results if is_mean(op.args[0])}
    for op in program.trace.named(*_TAKE_EACH) if losses else ():
        if not losses.isdisjoint(operands(op, depth=int(op.name == "torch.cat"))):
            return op
    return None
