"""Builds a module again, with weights of its own, without following its constructor."""

from __future__ import annotations

from typing import NamedTuple

from codemods.index.memory import Memory
from codemods.index.objects import is_module
from codemods.index.outline import assigned_slots
from codemods.index.repeats import Held, Run
from codemods.index.values import Bound, Choice, Frame, Function, Made, Object, Op, Place, Value, inputs

_CHANGES_A_MODULE = (".cuda", ".to", ".cpu", ".half", ".double", ".eval", ".train")


class Blueprint(NamedTuple):
    """`parts` are the values that the constructor made, with what they held as it ended."""

    module: Made
    given: list[Value]
    parts: dict[Value, Held]

    def again(self, memory: Memory, values: list[Value]) -> Value:
        return _Copier(self, memory, values).copy(self.module)


def blueprint(run: Run) -> Blueprint | None:
    if not isinstance(run.result, Made) or any(op.name in _CHANGES_A_MODULE for op in run.ops):
        return None
    parts: dict[Value, Held] = {}
    pending: list[Value] = [run.result]
    while pending:
        value = pending.pop()
        if value.time <= run.start and type(value) is not Bound:
            if type(value) is Function and value.scope.time > run.start:
                return None  # a closure
        elif value not in parts and not (type(value) is Choice and value.is_open):
            slots = assigned_slots(value, {}) if value.slots else {}
            state = Held(list(value.items), slots, value.exact) if type(value) is Object else Held([], slots)
            parts[value] = state
            pending += (*state.items, *slots.values(), *_made_from(value))
    return Blueprint(run.result, run.given, parts)


def _made_from(value: Value) -> list[Value]:
    if type(value) is Bound:
        return [*value.args, *value.kwargs.values()]
    if type(value) is Choice:
        return [*value.options, value.test] if value.test else value.options
    if type(value) is Op and is_module(value):
        return [each for each in inputs(value) if type(each) is Object or is_module(each)]  # and not its sizes
    return list(inputs(value)) if type(value) is Op else []


class _Copier:
    def __init__(self, plan: Blueprint, memory: Memory, values: list[Value]) -> None:
        self.plan, self.memory = plan, memory
        self.copies: dict[Value, Value] = dict(zip(plan.given, values, strict=True))
        self.frames: dict[Frame, Frame] = {}
        self.places = {plan.module.place: memory.place}

    def copy(self, value: Value) -> Value:
        if value in self.copies or value not in self.plan.parts:
            return self.copies.get(value, value)
        if type(value) is Bound:
            return Bound(value.callee, *self._arguments(value))
        assert isinstance(value, (Object, Choice, Op))
        memory, state, place = self.memory, self.plan.parts[value], self._moved(value.place)
        made: Value
        if type(value) is Object:
            node = memory.place.statement if value is self.plan.module else value.node
            made = self.copies[value] = Object(value.kind, node, place, memory.tick())
            made.cls, made.exact, made.init = value.cls, state.exact, value.init
            memory.trace.objects += [made] if made.cls or is_module(made) else []
            made.items = [self.copy(each) for each in state.items]
        elif type(value) is Choice:
            made = self.copies[value] = Choice([], value.conditions, place, memory.tick())
            made.options, made.test = [self.copy(each) for each in value.options], value.test and self.copy(value.test)
        else:
            args, kwargs = self._arguments(value)
            if value in self.copies or (value.name in ("attr", "item") and args == list(value.args)):
                return self.copies.get(value, value)  # an option is one value, however often it is read
            made = self.copies[value] = Op(value.name, args, kwargs, value.node, place, memory.tick())
            memory.trace.ops.append(made)
        for key, each in state.slots.items():
            memory.write(made, key, self.copy(each), value.node)
        return made

    def _arguments(self, call: Op | Bound) -> tuple[list[Value], dict[str, Value]]:
        return [self.copy(each) for each in call.args], {name: self.copy(each) for name, each in call.kwargs.items()}

    def _moved(self, place: Place) -> Place:
        """The same statement, as if it had been called from here."""
        if place not in self.places:
            here = self.memory.place
            inner = place.context.entries[len(self.plan.module.place.context.entries) :]
            context = here.context.plus(*inner) if inner else here.context
            if (frame := self.frames.get(place.frame)) is None:
                frame = self.frames[place.frame] = Frame(place.source, caller=here)
            self.places[place] = Place(place.statement, frame, context, here.time, place.dormant)
        return self.places[place]
