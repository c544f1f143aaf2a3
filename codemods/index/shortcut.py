"""Gives the result of a module's `forward` again, without following it.

Each tensor becomes one op, `alike`. Its `result` is the tensor that it is like. Its `args` are the module's
call, and then what its gradient reaches: one `call` that takes the inputs and parameters, and one of each layer.
"""

from __future__ import annotations

import ast
from functools import cached_property
from typing import NamedTuple

from codemods.index.gradients import gradient_path, is_layer, is_parameter
from codemods.index.memory import Memory
from codemods.index.repeats import Held, Run
from codemods.index.values import Choice, Const, Object, Op, Value, is_op, options, root_of

_NO_LAYER = Const(None)


class _Reach(NamedTuple):
    """`read` and `called` are places in the outline. `unsure` calls are under a test, or are of a layer's part."""

    read: list[int]
    called: list[int]
    unsure: list[Op]


class Shortcut:
    def __init__(self, call: Op, run: Run) -> None:
        self.call = call
        self.given, self.start, self.result = run.given, run.start, run.result
        self.parts: dict[Value, Held] = {}

    def again(self, memory: Memory, values: list[Value]) -> Value | None:
        if (reaches := self._reaches) is None:
            return None
        call, place = memory.context.module_calls[-1], memory.place
        copies: dict[Value, Value] = dict(zip(self.given, values, strict=True))
        memory.trace.precedents[call] = self.call
        for at in self._models:
            if isinstance(model := values[at], Op):
                model.is_called = True

        def part_like(value: Value) -> Value:
            if value in copies or type(value) is not Op or value.name not in ("attr", "item"):
                return copies.get(value, value)
            return Op(value.name, (part_like(value.args[0]), value.args[1]), {}, value.node, value.place, memory.time)

        def tensor_like(tensor: Op, reach: _Reach) -> Op:
            time = memory.tick()
            calls = [Op("call", (values[at],), {}, call.node, place, time) for at in reach.called]
            calls += [Op("call", (part_like(op.args[0]),), {}, op.node, op.place, time) for op in reach.unsure]
            reading = Op("call", (_NO_LAYER, *(values[at] for at in reach.read)), {}, call.node, place, time)
            alike = memory.op("alike", (call, reading, *calls), call.node)
            alike.result = tensor
            return alike

        def copy(value: Value) -> Value:
            if value not in copies and value in self.parts:
                held = self.parts[value]
                if type(value) is Object:
                    made = copies[value] = memory.container(value.kind, (), call.node, held.exact)
                    made.items = list(map(copy, held.items))
                    made.slots = {key: copy(each) for key, each in held.slots.items()}
                elif type(value) is Op:
                    copies[value] = tensor_like(value, reaches[value])
                else:
                    copies[value] = memory.either([*map(copy, held.items)])
            return copies.get(value, value)

        return copy(self.result)

    @cached_property
    def _models(self) -> list[int]:
        return [at for at, each in enumerate(self.given) if type(each) is Op and each.is_called and not is_layer(each)]

    @cached_property
    def _reaches(self) -> dict[Value, _Reach] | None:
        """None if a gradient reaches weights that the module was not given."""
        index = {value: at for at, value in enumerate(self.given)}
        found: dict[Value, _Reach] = {}
        for tensor in (each for each in self.parts if type(each) is Op):
            path = gradient_path(tensor, ends=index)
            older = (each for each in path if each.time <= self.start and each not in index)
            if any(is_layer(each) or is_parameter(each) or is_op(each, "call", "output") for each in older):
                return None
            calls = [op for op in path if type(op) is Op and op.name == "call" and op not in index]
            calls = sorted((op for op in calls if root_of(op.args[0]) in index), key=lambda op: op.time)
            called = {index[op.args[0]] for op in calls if op.args[0] in index and not self._is_under_test(op)}
            unsure = {(op.args[0], op.node): op for op in calls if index.get(op.args[0]) not in called}
            read = {index[each] for each in path if each in index} - called
            weighty = [at for at in called if not _is_weightless(self.given[at])]
            found[tensor] = _Reach(sorted(read), sorted(weighty), [*unsure.values()])
        return found

    def _is_under_test(self, call: Op) -> bool:
        guards = call.place.guards
        is_copied = call.place.time < self.start and len(call.args) == 1 and bool(guards)
        return is_copied or any(g.place.time > self.start and not isinstance(g.node, ast.Call) for g in guards)


def _is_weightless(callee: Value) -> bool:
    return type(callee) is Op and callee.name.startswith("torch.nn.") and not is_layer(callee)


def shortcut(call: Op, run: Run) -> Shortcut | None:
    if run.calls_a_wrapper:
        return None
    if not call.place.context.wrapper_call and not any(map(is_layer, run.given)):
        return None  # a loss, whose use of the batch is checked at each call
    made, given, pending = Shortcut(call, run), set(run.given), [run.result]
    while pending:
        value = pending.pop()
        if value in given or value in made.parts or type(value) is Const:
            continue
        if value.time <= run.start or (type(value) is Object and value.cls):
            return None
        if type(value) is Object:
            made.parts[value] = Held(list(value.items), dict(value.slots), value.exact)
        else:
            made.parts[value] = Held(list(options(value)) if type(value) is Choice else [], {})
        pending += (*made.parts[value].items, *made.parts[value].slots.values())
    return made


def as_computed(value: Value) -> list[Value]:
    """What a value can be, with each `alike` replaced by the operation that it stands for."""
    found = []
    for each in options(value):
        while type(each) is Op and each.name == "alike" and each.result:
            each = each.result
        found.append(each)
    return found
