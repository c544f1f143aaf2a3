"""Which values may be float16 under autocast. In doubt one may, since a sum of it outside autocast would overflow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from codemods.index.values import Op, Value, key_of, members, options, origins
from codemods.model import amp_operations as kinds

NESTING = 2  # how deep in lists and dicts a tensor is looked for
_PARTS = ("data", "T", "mT", "values")


class Halves(set[Value]):
    def __init__(self) -> None:
        self._retyped: set[Value] = set()  # a cast gives back the value that it got, so these stand for both

    def note(self, op: Op, given: Sequence[Value], is_forward: bool) -> None:
        if self._gives_half(op, is_forward, not self.isdisjoint(given)):
            self.add(op)
        elif op.name in (".to", ".type") and any(map(self._is_half_type, given)):
            self._retyped.update([op, *options(op.args[0])])
            self.update(self._retyped)

    def _gives_half(self, op: Op, is_forward: bool, gets_half: bool) -> bool:
        if op.name == "alike" and op.result:
            return op.result in self
        if (is_forward and op.result is None) or may_give_half(op.name):
            return True
        if not gets_half:
            return False
        if op.name == "item":
            are_indices = key_of(op) in (1, -1) and any(map(_ranks_values, options(op.args[0])))
            return not are_indices and not self.isdisjoint(members(op.args[:1], NESTING))
        if self._is_of_another(op) and op.name != ".type_as":
            return self.may_calculate_unseen(op)
        return _may_keep_type(op.name) or key_of(op) in (*_PARTS, "dtype") or self.may_calculate_unseen(op)

    def _is_half_type(self, value: Value) -> bool:
        return type(value) is Op and key_of(value) == "dtype" and value in self

    def _is_of_another(self, op: Op) -> bool:
        """Whether it is a method of something that is not float16."""
        return op.name.startswith(".") and self.isdisjoint(options(op.args[0]))

    def may_calculate_unseen(self, op: Op) -> bool:
        """A library's function, or a method of what it made, such as a metric. apex cast in there too."""
        makers = options(op.args[0]) if self._is_of_another(op) else [op]
        packages = (each.name.partition(".") for each in makers if type(each) is Op)
        return any(package and member and package not in kinds.NO_ARITHMETIC for package, _, member in packages)

    def is_sure_to_be_float(self, value: Value) -> bool:
        """A method of a model that we cannot see, such as `generate`, may give integers."""
        behind = origins(value, stop=lambda each: type(each) is Op and each not in self)
        return all(map(self._is_float, self.intersection(behind)))

    def _is_float(self, value: Value) -> bool:
        if type(value) is not Op or value in self._retyped:
            return False
        if value.name in ("each", "item") and any(map(_ranks_values, options(value.args[0]))):
            return bool(key_of(value) == 0)
        is_known = value.name in ("call", "autograd", "alike") or key_of(value) in _PARTS
        keeps_type = bool(kinds.KEEPS_TYPE.match(value.name)) and not self._is_of_another(value)
        return is_known or keeps_type or is_narrowed(value.name)


@cache
def may_give_half(name: str) -> bool:
    """Whatever it is given."""
    return name in ("alike", "hooked") or is_narrowed(name)


@cache
def is_narrowed(name: str) -> bool:
    return bool(kinds.PRODUCT.match(name) or kinds.UNKNOWN_TO_APEX.match(name))


@cache
def _may_keep_type(name: str) -> bool:
    is_other = kinds.OTHER_TYPE.match(name) or kinds.WIDENS.match(name)
    return bool(kinds.KEEPS_TYPE.match(name)) or (name.startswith((".", "torch.")) and not is_other)


def _ranks_values(value: Value) -> bool:
    return type(value) is Op and bool(kinds.RANKS.match(value.name))
