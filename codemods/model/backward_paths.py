"""What the backward passes go through."""

from __future__ import annotations

from collections.abc import Iterable

from codemods.index.memory import NONE
from codemods.index.objects import is_module
from codemods.index.values import (
    Choice,
    Const,
    Guard,
    Made,
    Object,
    Op,
    Value,
    constant,
    inputs,
    is_op,
    operands,
    origins,
)
from codemods.model.facts import Backward, wrapper_call
from codemods.model.fixed_point import FixedPoint
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.wholes import LISTINGS


def calls_in_training(program: Program) -> list[tuple[Op, Value]]:
    """Calls and methods that a backward pass goes through, each with what it is a call of."""
    ops = (each for each in program.gradient_path if type(each) is Op)
    return [(op, owner_of(op.args[0])) for op in ops if op.name == "call" or op.name[0] == "."]


def handed_over(program: Program) -> list[Value]:
    """The project's modules that a backward pass gets to other than by a call that we followed."""
    return [each for each in program.gradient_path if type(each) is Object and is_module(each)]


def owner_of(value: Value) -> Value:
    """Like `root_of`, but short of the project's own objects, whose members we would have seen."""
    while type(value) is Op and value.name in ("attr", "item") and type(value.args[0]) is not Object:
        value = value.args[0]
    return value


def read_outside(program: Program) -> set[Value]:
    """What a backward pass gets to through an operation that is in no wrapper."""
    ops = (each for each in program.gradient_path if type(each) is Op and each.name != "output")
    return {given for op in ops if wrapper_call(op.place) is None for given in operands(op, depth=1)}


def path_with_listed(backward: Backward) -> frozenset[Value]:
    """With the weights that the loss takes from a listing, as a penalty on all of them does."""
    listings = (each for each in backward.path if type(each) is Op and each.name in LISTINGS)
    return backward.path.union(*(weights_of(each.args[0]) for each in listings))


def sure_outputs(program: Program, backward: Backward, forward: Op) -> frozenset[Value]:
    """The outputs of a wrapper's call that the loss takes whichever way the tests after that call go."""
    return _OutputsBehind(program, backward, forward).first_round(backward.loss) or frozenset()


class _OutputsBehind(FixedPoint[frozenset[Value] | None]):
    """None if no output flows into a value. It is not settled: an earlier round's outputs do not count."""

    def __init__(self, program: Program, backward: Backward, forward: Op) -> None:
        super().__init__(None)
        self.backward, self.forward = backward, forward
        # Where the only one may be left out, so may the backward pass.
        taken = backward.path.intersection(program.trace.named("output"))
        self._has_several = sum(forward in inputs(each) for each in taken) > 1
        filtered = (each for each in program.trace.optional_items if self._may_fail(each.guards))
        self._filtered = {item for each in filtered for item in each.items}

    def _compute(self, value: Value) -> frozenset[Value] | None:
        if value.time <= self.forward.time or value not in self.backward.path:
            return None
        if type(value) is Op and value.name == "output" and value.args[1] is self.forward:
            return frozenset([value])
        behind = {each: self.of(each) for each in inputs(value) if each is not NONE}
        ways = [found for found in behind.values() if found is not None]
        is_around = type(value) is Choice and value.place.time < self.forward.time  # its other arm has another call
        if ways and self._has_several and not is_around:
            ways = [frozenset(() if self._is_optional(each, value) else behind[each] or ()) for each in behind]
        return _joined(value, ways, self.forward) if ways else None

    def _is_optional(self, term: Value, user: Value) -> bool:
        """As one that is put into a list under a test."""
        if not isinstance(term, Made) or not isinstance(user, (Op, Object)):
            return False
        own = (each for each in term.place.guards if each not in user.place.guards)
        return self._may_fail(own) or term in self._filtered

    def _may_fail(self, guards: Iterable[Guard]) -> bool:
        later = (each for each in guards if each.place.time >= self.forward.place.time and not each.decided)
        return any(each not in self.backward.op.place.guards and not constant(each.test) for each in later)


def _joined(value: Value, ways: list[frozenset[Value]], forward: Op) -> frozenset[Value]:
    if type(value) is not Choice or not value.conditions or value.place.context.wrapper_call:
        return frozenset.union(*ways)
    if all(type(each) is Const for each in value.conditions):
        return frozenset()  # one element of a list that a loop has filled
    tested = origins(*value.conditions, stop=lambda each: each.time < forward.time)
    takes_turns = any(is_op(each, "each", "count") and each.time > forward.time for each in tested)
    return frozenset.union(*ways) if takes_turns else frozenset.intersection(*ways)
