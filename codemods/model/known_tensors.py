"""Which values are sure to be tensors. DataParallel split each that it was given, even if no loader made it."""

from __future__ import annotations

from codemods.index.objects import is_module
from codemods.index.values import Choice, Op, Value, key_of, options, origins
from codemods.model import tensor_ops as table
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.wholes import is_view

_NO_TENSORS = ("torch.device", "torch.cuda.", "torch.Generator", "torch.load", "torch.distributed.")


def is_known_tensor(program: Program, value: Value) -> bool:
    """One that torch made or the script moved, a weight, or what is calculated from those."""
    behind = origins(value, stop=lambda each: type(each) is not Choice and not _keeps_a_tensor(each))
    ops = (each for each in behind if type(each) is Op and not is_module(each))
    return any(op in program.derive(_moved) or _makes_a_tensor(op) for op in ops)


def _moved(program: Program) -> set[Value]:
    moves = (op for op in program.trace.named(".cuda", ".to") if wrapper_call(op.place) is None)
    return {each for op in moves for each in options(op.args[0]) if type(each) is Op and not each.is_called}


def _keeps_a_tensor(value: Value) -> bool:
    is_elementwise = type(value) is Op and table.short_name(value) in table.ELEMENTWISE
    return is_elementwise or (type(value) is Op and value.name != "item" and is_view(value))


def _makes_a_tensor(op: Op) -> bool:
    is_weight = key_of(op) in ("weight", "bias") and any(map(is_module, options(op.args[0])))
    return is_weight or (op.name.startswith("torch.") and not op.name.startswith(_NO_TENSORS))
