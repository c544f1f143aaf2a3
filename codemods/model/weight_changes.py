"""Code that changes a wrapped model's weights or gradients itself. DDP does not repeat that on other ranks."""

from __future__ import annotations

import ast

from codemods.index.values import Choice, Op, Value, is_op, origins
from codemods.model.facts import wrapper_call
from codemods.model.parameters import LISTINGS, weights_of
from codemods.model.program import Program
from codemods.model.tensor_ops import random_library


def weight_changes(program: Program) -> list[Op]:
    wrapped = min((wrap.value.time for wrap in program.wraps), default=0)
    weights = program.trained_weights.union(*(weights_of(wrap.module) for wrap in program.wraps))

    def is_weight(value: Value) -> bool:
        path = origins(
            value, stop=lambda each: not isinstance(each, Choice) and not is_op(each, "attr", "item", "each")
        )
        return any(each in weights or is_op(each, *LISTINGS) for each in path)

    ops = program.trace.between(wrapped, program.trace.ops[-1].time)
    found = [op for op in ops if op.args and _writes_in_place(op) and not op.place.dormant]
    return [op for op in found if wrapper_call(op.place) is None and is_weight(op.args[0])]


def _writes_in_place(op: Op) -> bool:
    is_method = op.name.startswith(".") and op.name.endswith("_") and op.name != ".requires_grad_"
    return is_method or _initialises(op) or op.name == "setitem" or isinstance(op.node, ast.AugAssign)


def _initialises(op: Op) -> bool:
    return op.name == ".reset_parameters" or op.name.startswith("torch.nn.init.")


def is_random(change: Op) -> bool:
    sources = origins(change, ends=("output", "call", *LISTINGS))
    return _initialises(change) or any(isinstance(each, Op) and random_library(each) for each in sources)
