"""Wrappers that take the place of a model's part in a way that we do not follow, as in a loop over its children."""

from __future__ import annotations

from codemods.index.objects import is_module
from codemods.index.values import Object, Op, Value, is_computed_key, members, options
from codemods.model.backward_paths import calls_in_training
from codemods.model.facts import Wrap, module_calls, wrapper_call
from codemods.model.parameters import parts_of, weights_of
from codemods.model.program import Program
from codemods.model.wholes import wholes_of


def inserted_wraps(program: Program) -> list[Wrap]:
    """Nothing seems to call these, and training seems to run their layers bare."""
    called = {op.args[0] for op in program.training_forwards}
    idle = [each for each in program.wraps if each.is_data_parallel and each.value not in called]
    calls = program.derive(calls_in_training) if idle and program.leaves_data_parallel else []
    bare = {owner for op, owner in calls if wrapper_call(op.place) is None}
    return [each for each in idle if not bare.isdisjoint(_weights_around(each)) and _may_be_inserted(program, each)]


def _weights_around(wrap: Wrap) -> set[Value]:
    """Of its model, and of all that this may be taken from."""
    wholes = wholes_of(wrap.module)
    held = members((part for each in wholes if type(each) is Object for part in each.contents()), depth=1)
    return set().union(*(weights_of(each) for each in (*wholes, *held) if is_module(each)))


def _may_be_inserted(program: Program, wrap: Wrap) -> bool:
    """As opposed to a wrapper of a whole model that is kept for evaluation or for saving."""
    if any(is_computed_key(each.key) and wrap.value in options(each.new) for each in program.trace.writes):
        return True
    is_whole = any(_is_outermost(program, op) for op in program.bare_calls(wrap))
    is_called = any(op.args[0] is wrap.value for op in program.forwards)
    return not (is_whole or is_called or is_in_library(program, wrap))


def _is_outermost(program: Program, call: Op) -> bool:
    """The layers of a `Sequential` are called where it is."""
    model, together = call.args[0], (op.args[0] for op in program.trace.by_node[call.node] if op.name == "call")
    return not module_calls(call.place) and not any(each is not model and model in parts_of(each) for each in together)


def is_in_library(program: Program, wrap: Wrap) -> bool:
    """Whether it is an attribute of a trained model that we cannot see into."""
    return not program.trained_weights.isdisjoint(program.hosts[wrap])
