"""Moves of a wrapped model to the CPU while training goes on. They detach DDP's hooks from its weights."""

from __future__ import annotations

import ast

from codemods.index.objects import is_module
from codemods.index.values import Op, is_op, options
from codemods.model.facts import Wrap
from codemods.model.parameters import parts_of
from codemods.model.placement import is_cpu
from codemods.model.program import Program


def cpu_moves(program: Program, wrap: Wrap) -> list[Op]:
    """Of the model, or of one of its layers."""
    later = (op for op in program.trace.named(".cpu", ".to") if op.time > wrap.value.time)
    moves = [op for op in later if op.name == ".cpu" or _names_the_cpu(op)]
    parts = {each for each in parts_of(wrap.module) if is_module(each) or each is wrap.module} if moves else set()
    own = (op for op in moves if not {wrap.value, *parts}.isdisjoint(options(op.args[0])))
    return [op for op in own if precedes_training(program, op)]


def precedes_training(program: Program, op: Op) -> bool:
    return op.time < program.backwards[-1].op.time or any(loop in program.backward_loops for loop in op.place.loops)


def is_only_saved(program: Program, move: Op) -> bool:
    """Whether a copy would do: all that the statement wants of the moved model is its state, or a pickle."""
    user = move.place.source.parents.get(move.node)
    is_pickled = any(is_op(op, "torch.save") for op in program.trace.by_node.get(user, ())) if user else False
    return is_pickled or (type(user) is ast.Attribute and user.attr == "state_dict")


def _names_the_cpu(move: Op) -> bool:
    devices = options(move.argument(1, "device"))
    return bool(devices) and all(map(is_cpu, devices))
