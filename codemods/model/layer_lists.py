"""Lists of layers of which a model may run only some. A loop builds one layer in the trace, which stands for all."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass

from codemods.index.gradients import is_layer
from codemods.index.memory import NONE
from codemods.index.objects import is_module
from codemods.index.trace import Exit
from codemods.index.values import (
    Choice,
    Loop,
    Made,
    Object,
    Op,
    Value,
    all_origins,
    constant,
    inputs,
    is_op,
    members,
    origins,
)
from codemods.model.facts import wrapper_call
from codemods.model.program import Program

_MANY = 1000  # stands in for a length that we do not know


def partial_uses(program: Program) -> list[Op | Exit]:
    """Where layers are picked by anything but a model's own count of them, or their loop may stop early."""
    found: list[Op | Exit] = []
    uses: dict[Object, list[Op]] = {}
    for op in program.trace.named("pick", "part"):
        if op.name == "pick" and (not any(map(_counts_layers, origins(op.args[1]))) or _is_routed(program, op)):
            found.append(op)
        elif type(layers := op.args[0]) is Object and not layers.exact:
            uses.setdefault(layers, []).append(op)
    found += [op for layers, ops in uses.items() if not _List(layers).is_covered_by(ops) for op in ops]
    return [*found, *filter(_leaves_layers, program.trace.exits), *_only_for_the_next_round(program)]


def _is_routed(program: Program, pick: Op) -> bool:
    """Whether the samples choose, as where a loop goes over the experts that have any."""
    behind = all_origins(pick.args[1:], ends=("builtins.len", ".size", "attr"))
    return any(each.op in behind for each in program.training_passes)


def _leaves_layers(leaving: Exit) -> bool:
    loops = [each for each in leaving.place.loops[-1:] if each.place.frame is leaving.place.frame]
    elements = members((each.element for each in loops if each.element), depth=1)
    return isinstance(leaving.node, (ast.Break, ast.Return)) and any(map(is_module, elements))


def _only_for_the_next_round(program: Program) -> list[Op]:
    """The calls of a list's layers that reach the loss through a later layer of that list alone, as the last cannot."""
    path = program.gradient_path
    calls = [op for op in program.trace.named("call") if op in path and wrapper_call(op.place)]
    listed = [op for op in calls if type(layer := op.args[0]) is Op and is_layer(layer) and layer.place.loops]
    reached: set[Value] = set()
    pending = [each.loss for each in program.backwards] if listed else []
    for value in pending:
        if value in path and value not in reached:
            reached.add(value)
            is_head = type(value) is Choice and wrapper_call(value.place) is not None
            pending += (each for each in inputs(value) if not is_head or each.time < value.time)
    return [op for op in listed if op.args[0] not in reached]


def _counts_layers(value: Value) -> bool:
    """A count up to what training passes to the model may stop short."""
    if type(value) is not Op or value.name not in ("count", "each") or not (call := wrapper_call(value.place)):
        return False
    bounds = value.args[0].args if value.args and type(value.args[0]) is Op else ()
    passed = {*call.args[1:], *call.kwargs.values()}
    return not is_op(next(iter(value.args), None), "builtins.range") or passed.isdisjoint(bounds)


@dataclass
class _List:
    layers: Object

    def is_covered_by(self, uses: list[Op]) -> bool:
        length = self._length()
        everything = range(_MANY if length is None else length)
        return {at for op in uses for at in self._positions(op, everything, length is None)} >= {*everything}

    def _positions(self, use: Op, everything: range, is_guess: bool) -> range:
        key = use.args[1]
        if use.name == "pick":
            counted = self._range(key.args[0]) if type(key) is Op and key.name == "each" else None
            return everything if counted is None or is_guess else counted
        if type(key) is Op:
            return everything[slice(*map(self._number, key.args))]
        at = self._number(key)
        return everything if key is NONE or at is None else everything[at:][:1]

    def _loops(self, layer: Value) -> list[Loop]:
        loops = layer.place.loops if isinstance(layer, Made) else ()
        return [loop for loop in loops if loop not in self.layers.place.loops]

    def _length(self) -> int | None:
        """As it would be if the option that counts the layers were `_MANY`."""
        total = 0
        for layer in self.layers.items:
            rounds = [self._range(loop.over) for loop in self._loops(layer)]
            if None in rounds or not isinstance(layer, Made) or layer.place.guards != self.layers.place.guards:
                return None
            total += math.prod(len(each or ()) for each in rounds)
        return total

    def _range(self, value: Value | None) -> range | None:
        given = value.args if type(value) is Op and value.name == "builtins.range" else ()
        bounds = [number for each in given if (number := self._number(each)) is not None]
        return range(*bounds) if 0 < len(bounds) == len(given) < 3 else None

    def _number(self, value: Value) -> int | None:
        if known := constant(value):
            return known.value if type(known.value) is int else None
        if type(value) is Op and value.name in ("+", "-"):
            left, right = map(self._number, value.args)
            return None if left is None or right is None else left + right if value.name == "+" else left - right
        if type(value) is Op and value.name == "builtins.len" and value.args[0] is self.layers:
            return self._length() if wrapper_call(value.place) else None  # not while it is being built
        return _MANY if value is self._option() else None

    def _option(self) -> Value | None:
        """The one unknown number that the loops which built the list count up to."""
        ranges = [loop.over for layer in self.layers.items for loop in self._loops(layer) if loop.over]
        ends = origins(*ranges, stop=lambda each: not is_op(each, "builtins.range", "+", "-"))
        unknown = [each for each in ends if not constant(each) and not is_op(each, "builtins.range", "+", "-")]
        return unknown[0] if len(unknown) == 1 else None
