"""Wrappers that replace a model or its part in a way that we do not follow, as in a loop over its children."""

from __future__ import annotations

from collections.abc import Iterable

from codemods.index.objects import is_module
from codemods.index.values import Object, Op, Value, inputs, is_computed_key, options, reached
from codemods.model.facts import Wrap, module_calls
from codemods.model.parameters import parts_of, weights_of
from codemods.model.program import Program


def inserted_wraps(program: Program) -> list[Wrap]:
    """Training seems to call none of these, and to train their layers bare."""
    called = {op.args[0] for op in program.training_forwards}
    idle = [each for each in program.wraps if each.is_data_parallel and each.value not in called]
    if not idle or not program.leaves_data_parallel:
        return []
    listed = {weight for step in program.steps for each in step.optimizers for weight in each.listed}
    bare = listed.difference(*(weights_of(each.module) for each in program.wraps if each.value in called))
    return [each for each in idle if not bare.isdisjoint(_weights_around(each)) and _may_be_inserted(program, each)]


def is_in_library(program: Program, wrap: Wrap) -> bool:
    """Whether it is an attribute of a trained model that we cannot see into."""
    return not program.trained_weights.isdisjoint(program.hosts[wrap])


def _weights_around(wrap: Wrap) -> set[Value]:
    """Of its model, and of all that this may be taken from."""
    holders = reached([wrap.module], _holders)
    return set().union(*(weights_of(each) for each in holders if is_module(each) or getattr(each, "is_called", False)))


def _holders(value: Value) -> Iterable[Value]:
    if is_module(value):
        return ()
    return (
        *inputs(value),
        *value.slots.values(),
        *(inputs(value.init) if type(value) is Object and value.init else ()),
    )


def _may_be_inserted(program: Program, wrap: Wrap) -> bool:
    """As opposed to a wrapper that is kept for evaluation, or for its `.module`."""
    if any(is_computed_key(each.key) and wrap.value in options(each.new) for each in program.trace.writes):
        return True
    if is_in_library(program, wrap) or any(op.args[0] is wrap.value for op in program.forwards):
        return False
    outermost = [op for op in program.bare_calls(wrap) if _is_outermost(program, op)]
    places = (step for op in (*outermost, *(each.op for each in program.backwards)) for step in op.place.stack())
    is_in_sight = any(wrap.value in options(value) for place in places for _, value in program.trace.spellings(place))
    return not is_in_sight or (bool(program.bare_calls(wrap)) and not outermost) or not _is_known(wrap)


def _is_known(wrap: Wrap) -> bool:
    return not any(type(each) is Op and each.name in ("each", "item", "attr") for each in options(wrap.module))


def _is_outermost(program: Program, call: Op) -> bool:
    """The layers of a `Sequential` are called where it is."""
    model, together = call.args[0], (op.args[0] for op in program.trace.by_node[call.node] if op.name == "call")
    return not module_calls(call.place) and not any(each is not model and model in parts_of(each) for each in together)
