"""Code that changes a wrapped model's weights or gradients itself. DDP does not repeat that on other ranks."""

from __future__ import annotations

import ast

from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.values import Choice, Op, Value, is_op, origins
from codemods.model.facts import wrapper_call
from codemods.model.parameters import LISTINGS, weights_of
from codemods.model.program import Program
from codemods.model.tensor_ops import random_library


def weight_changes(program: Program) -> list[Op]:
    """Those outside any wrapper."""
    return [op for op in program.derive(changes_of_weights) if wrapper_call(op.place) is None]


def changes_of_weights(program: Program) -> list[Op]:
    wrapped = min((wrap.value.time for wrap in program.wraps), default=0)
    weights = program.trained_weights.union(*(weights_of(wrap.module) for wrap in program.wraps))

    def is_weight(value: Value) -> bool:
        path = origins(value, stop=lambda each: type(each) is not Choice and not is_op(each, "attr", "item", "each"))
        return any(each in weights or is_op(each, *LISTINGS) for each in path)

    ops = program.trace.where(_may_write_in_place)
    found = [op for op in ops if op.time > wrapped and op.args and _writes_in_place(op)]
    return [op for op in found if is_weight(op.args[0])]


def _may_write_in_place(name: str) -> bool:
    is_method = name.startswith(".") and name.endswith("_") and name != ".requires_grad_"
    return is_method or _initialises(name) or name == "setitem" or name in OPERATOR_NAMES


def _writes_in_place(op: Op) -> bool:
    return op.name not in OPERATOR_NAMES or isinstance(op.node, ast.AugAssign)


def _initialises(name: str) -> bool:
    return name == ".reset_parameters" or name.startswith(("torch.nn.init.", "torch.nn.utils.prune.random_"))


def is_random(change: Op) -> bool:
    sources = origins(change, ends=("output", "call", *LISTINGS))
    return _initialises(change.name) or any(type(each) is Op and random_library(each) for each in sources)
