"""The structure of some values, as far as it can steer the code that gets them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import cache

from codemods.index.names import is_torch_module
from codemods.index.values import Bound, Choice, Const, Object, Op, Value, options

_NUMBERS = (int, float)
_READS = ("attr", "item")


class Outline:
    """Two outlines of one `shape` have their `values` in corresponding order.

    Tensors all look alike, and so do numbers above 1, which are mostly sizes.
    """

    def __init__(self, roots: Iterable[Value], facts: Mapping[Value, bool]) -> None:
        shape: list[Hashable] = []
        index: dict[Value, int] = {}
        values = self.values = list(roots)
        for value in values:
            looks: Hashable
            if type(value) is Const and not is_size(value):
                looks = repr(value.value)
            elif (looks := index.get(value)) is None:
                index[value] = len(shape)
                looks = _look_of(value.name) if type(value) is Op else self._unfold(value, facts)
            shape.append((looks, facts[value]) if value in facts else looks)
        self.shape = tuple(shape)

    def _unfold(self, value: Value, facts: Mapping[Value, bool]) -> Hashable:
        """How a value looks, but for what it holds, which goes into `values`."""
        if type(value) is Const:
            return int
        values = self.values
        if type(value) is Object:
            slots = assigned_slots(value, facts)
            values += value.items
            values += slots.values()
            return value.cls, value.kind, value.exact, len(value.items), *slots
        if type(value) is Choice:
            if not [each for each in options(value) if type(each) is not Op or _look_of(each.name)]:
                return ""
            values += options(value)
            values += [value.test] if value.test else []
            return Choice, len(options(value)), value.is_open
        if type(value) is Bound:
            values += (*value.args, *value.kwargs.values())
            return value.callee, len(value.args), *value.kwargs
        return value


def is_size(known: Const) -> bool:
    return type(known.value) in _NUMBERS and known.value > 1


@cache
def _look_of(name: str) -> str:
    return name if is_torch_module(name) or name == "torch.nn.Parameter" else ""


def assigned_slots(owner: Value, facts: Mapping[Value, bool]) -> dict[Hashable, Value]:
    slots = owner.slots.copy()
    for key, held in owner.slots.items():
        if type(held) is Op and held.name in _READS and is_only_read(owner, held, facts):
            del slots[key]
    return slots


def is_only_read(owner: Value, held: Value | None, facts: Mapping[Value, bool]) -> bool:
    """Whether a slot holds no more than the record that it was read."""
    return type(held) is Op and held.name in _READS and held.args[0] is owner and held not in facts
