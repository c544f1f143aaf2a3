"""A pass that trains in some rounds and evaluates in others, where only a run can tell which."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from dataclasses import replace

from codemods.index.expectations import implied
from codemods.index.memory import NONE
from codemods.index.values import Choice, Guard, Loop, Op, Value, is_op, key_of, origins
from codemods.model.conditions import is_none
from codemods.model.order import Order, condition, is_condition
from codemods.model.program import Program
from codemods.model.timeline import exclusive

_OF_THE_MODE = ("requires_grad", "grad_fn", "training")


def forwards_without_backward(program: Program) -> Iterator[Op]:
    """Calls of a wrapper in a training pass that may go on all through it with no backward pass."""
    order = program.derive(Order)
    for loop in dict.fromkeys(loop for each in program.training_passes for loop in program.walks(each)):
        backwards = [each.op.place for each in program.backwards if loop in each.op.place.loops]
        for op in (each for each in program.forwards if loop in each.place.loops) if backwards else ():
            known = order.conditions(op.place)
            asked = ([each for each in place.guards if condition(each) not in known] for place in backwards)
            ways = [{term for each in guards for term in _steady_terms(each, loop)} for guards in asked]
            if set.intersection(*ways) or all(exclusive(op.place, each) for each in backwards):
                yield op


def _steady_terms(guard: Guard, loop: Loop) -> list[tuple[Hashable, bool]]:
    """What a test in the loop asks for that is alike in all its rounds, and may not hold."""
    if loop not in guard.place.loops or guard.decided or not is_condition(guard) or _ends_the_pass(guard):
        return []
    known = implied(guard.test, guard.taken).items()
    terms = (each for each in known if not is_op(each[0], "not") and _is_steady(each[0], loop) and not _is_sure(*each))
    return [condition(replace(guard, test=test, taken=outcome)) for test, outcome in terms]


def _ends_the_pass(guard: Guard) -> bool:
    other = getattr(guard.node, "orelse" if guard.taken else "body", [])
    return guard.early and bool(other) and isinstance(other[-1], ast.Break)


def _is_steady(test: Value, loop: Loop) -> bool:
    def is_given(value: Value) -> bool:
        return value.time < loop.place.time or (type(value) is Op and key_of(value) in _OF_THE_MODE)

    made = (each for each in origins(test, stop=is_given) if not is_given(each))
    return not any(type(each) is Choice or is_op(each, "each", "count", "output", "call") for each in made)


def _is_sure(test: Value, outcome: bool) -> bool:
    """As `optimizer is not None` is, for one that torch has made."""
    if type(test) is Op and test.name in ("is", "is not", "==", "!=") and test.args[1] is NONE:
        return is_none(test.args[0]) is False and outcome == (test.name in ("is not", "!="))
    return outcome and type(test) is Op and test.name.startswith("torch.optim.")
