"""Draws that gradients pass through, such as dropout and `rsample`. Rank 0 cannot make those for all."""

from __future__ import annotations

import re

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.objects import is_module
from codemods.index.values import Op, Value, is_op
from codemods.model.batch_flow import BatchFlow, unchanged_flow
from codemods.model.facts import library_name, wrapper_call
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.tensor_ops import random_library

_NOISY = re.compile(r"\.rsample$|torch(vision)?\..*(dropout|gumbel_softmax|rrelu|stochastic_?depth|drop_?block)", re.I)


def outer_noise(program: Program) -> dict[Op, int]:
    """Those outside the wrappers, each with the position of what it disturbs."""
    trace = program.trace
    calls = (op for op in trace.named("call") if wrapper_call(op.place) is None)
    functions = (op for op in trace.where(_NOISY.match) if wrapper_call(op.place) is None and not is_module(op))
    return {op: 1 for op in calls if _NOISY.match(library_name(op.args[0]))} | dict.fromkeys(functions, 0)


def noise_on_joined(program: Program, flow: BatchFlow) -> Op | None:
    """Noise on what the changes in `flow` have made the whole batch's. Each rank would draw its own for all of it."""
    for op, at in program.derive(outer_noise).items() if flow is not program.derive(unchanged_flow) else ():
        given = op.argument(at) if op in program.training_inputs else None
        if given and not flow.seen_from(op, given, operand_node(op, at)).is_local:
            return op
    return None


def carries_gradient(program: Program, draw: Value | None) -> bool:
    """Whether training goes through a random value to some weights. A copy from rank 0 would cut that off."""
    if type(draw) is not Op or draw not in program.gradient_path:
        return False
    if random_library(draw) == "torch" and draw not in program.derive(outer_noise):
        return False
    return any(is_layer(each) or is_parameter(each) or is_op(each, "output") for each in program.path_of(draw))
