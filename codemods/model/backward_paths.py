"""What the backward passes go through."""

from __future__ import annotations

from codemods.index.objects import is_module
from codemods.index.values import Choice, Const, Object, Op, Value, inputs, is_op, operands, origins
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


def sure_outputs(backward: Backward, forward: Op) -> frozenset[Value]:
    """The outputs of a wrapper's call that the loss takes whichever way the tests after that call go."""
    return _OutputsBehind(backward, forward).first_round(backward.loss) or frozenset()


class _OutputsBehind(FixedPoint[frozenset[Value] | None]):
    """None if no output flows into a value. It is not settled: an earlier round's outputs do not count."""

    def __init__(self, backward: Backward, forward: Op) -> None:
        super().__init__(None)
        self.backward, self.forward = backward, forward

    def _compute(self, value: Value) -> frozenset[Value] | None:
        if value.time <= self.forward.time or value not in self.backward.path:
            return None
        if type(value) is Op and value.name == "output" and value.args[1] is self.forward:
            return frozenset([value])
        ways = [each for each in map(self.of, inputs(value)) if each is not None]
        return _joined(value, ways, self.forward) if ways else None


def _joined(value: Value, ways: list[frozenset[Value]], forward: Op) -> frozenset[Value]:
    if type(value) is not Choice or not value.conditions or value.place.context.wrapper_call:
        return frozenset.union(*ways)
    if all(type(each) is Const for each in value.conditions):
        return frozenset()  # one element of a list that a loop has filled
    tested = origins(*value.conditions, stop=lambda each: each.time < forward.time)
    takes_turns = any(is_op(each, "each", "count") and each.time > forward.time for each in tested)
    return frozenset.union(*ways) if takes_turns else frozenset.intersection(*ways)
