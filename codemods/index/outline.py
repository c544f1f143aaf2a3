"""The structure of some values, as far as it can steer the code that gets them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from codemods.index.names import is_torch_module
from codemods.index.values import Bound, Choice, Const, Object, Op, Value, options


class Outline:
    """Two outlines of one `shape` have their `values` in corresponding order.

    Tensors all look alike, and so do numbers above 1, which are mostly sizes.
    """

    def __init__(self, roots: Iterable[Value], facts: Mapping[Value, bool]) -> None:
        shape: list[Hashable] = []
        values = self.values = list(roots)
        index: dict[Value, int] = {}
        for value in values:
            if type(value) is Const and not (type(value.value) in (int, float) and value.value > 1):
                shape.append((type(value.value), value.value))
                continue
            if value in index:
                shape.append(index[value])
                continue
            index[value] = len(shape)
            looks: Hashable = value
            if type(value) is Const:
                looks = int
            elif type(value) is Op:
                looks = value.name if is_torch_module(value.name) or value.name == "torch.nn.Parameter" else ""
            elif type(value) is Object:
                slots = {key: each for key, each in value.slots.items() if not is_only_read(value, each, facts)}
                looks = value.cls, value.kind, value.exact, len(value.items), *slots
                values += value.items
                values += slots.values()
            elif type(value) is Choice:
                looks = ""
                if any(type(each) is not Op or is_torch_module(each.name) for each in options(value)):
                    looks = Choice, len(options(value)), value.is_open
                    values += options(value)
                    values += [value.test] if value.test else []
            elif type(value) is Bound:
                looks = value.callee, len(value.args), *value.kwargs
                values += (*value.args, *value.kwargs.values())
            shape.append((looks, facts[value]) if value in facts else looks)
        self.shape = tuple(shape)


def is_only_read(owner: Value, held: Value | None, facts: Mapping[Value, bool]) -> bool:
    """Whether a slot holds no more than the record that it was read."""
    return type(held) is Op and held.name in ("attr", "item") and held.args[0] is owner and held not in facts
