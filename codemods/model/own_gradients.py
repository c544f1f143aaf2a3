"""Gradients that a script takes or reads for itself. Each rank has its own part, and DDP averages none of them."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.values import Op, Value, is_op, key_of, members, options
from codemods.model.facts import wrapper_call
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.wholes import LISTINGS, wholes_of


def weight_gradients(program: Program) -> list[Op]:
    """The calls of `torch.autograd.grad` for weights, as in a loss whose terms are balanced by their gradients."""
    weights = _managed(program)

    def is_weight(value: Value) -> bool:
        listed = value.args[0] if type(value) is Op and value.name in ("builtins.list", "builtins.tuple") else value
        return any(each in weights or is_op(each, *LISTINGS) for each in wholes_of(listed))

    ops = (op for op in program.trace.named("torch.autograd.grad") if wrapper_call(op.place) is None)
    return [op for op in ops if any(map(is_weight, members(options(op.argument(1, "inputs")), depth=1)))]


def unmanaged_gradients(program: Program) -> Iterator[Op]:
    """Reads of `.grad` on a weight that the loss reaches, and that is in no wrapper and no optimizer."""
    managed, path = _managed(program), program.gradient_path
    leaves = {each for each in program.thawed_tensors if not is_op(each, "attr", "item")}
    for op in program.trace.named("attr"):
        if key_of(op) == "grad" and wrapper_call(op.place) is None:
            wholes = [each for each in wholes_of(op.args[0]) if type(each) is Op]
            weights = {each for each in wholes if is_layer(each) or is_parameter(each)}.union(
                *(weights_of(each.args[0]) for each in wholes if each.name in LISTINGS)
            )
            if not path.isdisjoint(weights - managed) or leaves.intersection(wholes, program.training_inputs) - managed:
                yield op


def _managed(program: Program) -> set[Value]:
    held = {weight for optimizer in program.optimizers for weight in optimizer.listed}
    return held.union(*(weights_of(wrap.module) for wrap in program.wraps))
