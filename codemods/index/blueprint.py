"""Builds a module again, with weights of its own, without following its constructor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from codemods.index.gradients import is_parameter
from codemods.index.memory import Memory
from codemods.index.names import is_torch_module
from codemods.index.objects import is_module
from codemods.index.outline import assigned_slots
from codemods.index.repeats import Held, Run
from codemods.index.values import Bound, Choice, Frame, Function, Made, Object, Op, Place, Value, inputs

_CHANGES_A_MODULE = frozenset({".cuda", ".to", ".cpu", ".half", ".double", ".type", ".eval", ".train"})
_NOTHING = Held([], {})


class Blueprint(NamedTuple):
    """`parts` are the values that the constructor made, with what they held as it ended."""

    module: Made
    given: list[Value]
    parts: dict[Value, Held]

    def again(self, memory: Memory, values: list[Value]) -> Value:
        return _Copier(self, memory, values).copy(self.module)


class SameModule(NamedTuple):
    """A program that trains nothing has no need to tell one block's weights from another's."""

    module: Value

    def again(self, memory: Memory, values: list[Value]) -> Value:
        return self.module


def same_module(run: Run) -> SameModule:
    return SameModule(run.result)


def blueprint(run: Run) -> Blueprint | None:
    if not isinstance(run.result, Made) or not _CHANGES_A_MODULE.isdisjoint(run.names):
        return None
    parts, shared = _parts(run.result, lambda value: value.time > run.start)
    has_closure = any(type(each) is Function and each.scope.time > run.start for each in shared)
    return None if has_closure else Blueprint(run.result, run.given, parts)


def clone(memory: Memory, module: Made) -> Value:
    """As `copy.deepcopy` does. Options and sizes stay the values that they are."""
    parts, _ = _parts(module, _may_hold_weights)
    return Blueprint(module, [], parts).again(memory, [])


def _may_hold_weights(value: Value) -> bool:
    if type(value) is Object:
        return is_module(value) or value.cls is None
    return type(value) is Choice or is_module(value) or is_parameter(value)


def _parts(module: Made, is_own: Callable[[Value], bool]) -> tuple[dict[Value, Held], list[Value]]:
    """What a copy gets anew, and what it shares with the module."""
    parts: dict[Value, Held] = {}
    shared = []
    pending: list[Value] = [module]
    for value in pending:
        if not is_own(value) and type(value) is not Bound:
            shared.append(value)
        elif value not in parts and not (type(value) is Choice and value.is_open):
            if type(value) is Object:
                held = parts[value] = Held(value.items.copy(), assigned_slots(value, {}), value.exact)
                pending += held.items
            else:
                held = parts[value] = Held([], assigned_slots(value, {})) if value.slots else _NOTHING
                pending += _made_from(value)
            pending += held.slots.values()
    return parts, shared


def _made_from(value: Value) -> Iterable[Value]:
    if type(value) is Op:
        if not is_torch_module(value.name):
            return inputs(value)
        # A layer's sizes stay those of the first.
        return [each for each in inputs(value) if type(each) is Object or (type(each) is Op and is_module(each))]
    if type(value) is Choice:
        return [*value.options, value.test] if value.test else value.options
    return [*value.args, *value.kwargs.values()] if type(value) is Bound else ()


class _Copier:
    def __init__(self, plan: Blueprint, memory: Memory, values: list[Value]) -> None:
        self.plan, self.memory = plan, memory
        self.copies: dict[Value, Value] = dict(zip(plan.given, values, strict=True))
        self.frames: dict[Frame, Frame] = {}
        self.places = {plan.module.place: memory.place}
        self.contexts = {plan.module.place.context: memory.place.context}

    def copy(self, value: Value) -> Value:
        if value in self.copies or value not in self.plan.parts:
            return self.copies.get(value, value)
        if type(value) is Bound:
            return Bound(value.callee, *self._arguments(value))
        assert isinstance(value, Made)
        memory, state = self.memory, self.plan.parts[value]
        place = self.places.get(value.place) or self._moved(value.place)
        made: Value
        if type(value) is Op:
            args, kwargs = self._arguments(value)
            if value in self.copies or (value.name in ("attr", "item") and args == list(value.args)):
                return self.copies.get(value, value)  # an option is one value, however often it is read
            made = self.copies[value] = Op(value.name, args, kwargs, value.node, place, memory.tick())
            memory.trace.ops.append(made)
        elif type(value) is Object:
            node = memory.place.statement if value is self.plan.module else value.node
            made = self.copies[value] = Object(value.kind, node, place, memory.tick())
            made.cls, made.exact, made.init = value.cls, state.exact, value.init
            memory.trace.objects += [made] if made.cls or is_module(made) else []
            made.items = self._each(state.items)
        else:
            assert type(value) is Choice
            made = self.copies[value] = Choice([], value.conditions, place, memory.tick())
            made.options, made.test = self._each(value.options), value.test and self.copy(value.test)
        for key, each in state.slots.items():
            memory.write(made, key, self.copy(each), value.node)
        return made

    def _each(self, values: Collection[Value]) -> list[Value]:
        if self.plan.parts.keys().isdisjoint(values):  # as for the sizes of a layer
            return [*map(self.copies.get, values, values)]
        return [self.copy(each) for each in values]

    def _arguments(self, call: Op | Bound) -> tuple[list[Value], dict[str, Value]]:
        return self._each(call.args), call.kwargs and {name: self.copy(each) for name, each in call.kwargs.items()}

    def _moved(self, place: Place) -> Place:
        """The same statement, as if it had been called from here."""
        here = self.memory.place
        if (context := self.contexts.get(place.context)) is None:
            inner = place.context.entries[len(self.plan.module.place.context.entries) :]
            context = self.contexts[place.context] = here.context.plus(*inner)
        if (frame := self.frames.get(place.frame)) is None:
            frame = self.frames[place.frame] = Frame(place.source, None, here)
        self.places[place] = Place(place.statement, frame, context, here.time, place.dormant)
        return self.places[place]
