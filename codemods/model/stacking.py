"""Whether a collate function does no more than change each sample alone, and stack them. In doubt it does more."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from codemods.index.values import Choice, Const, Object, Op, Value, inputs, is_op, operands, options
from codemods.model.tensor_ops import ELEMENTWISE, NEUTRAL, is_structural, short_name

_WALKING = (
    *("each", "assert", "not", "and", "or", ".items", ".values"),
    *(f"builtins.{name}" for name in ("zip", "enumerate", "map", "list", "tuple", "dict", "iter", "next")),
    "unknown",  # the function calls itself, for nested samples
)
_JOINING = {"stack", "Tensor", "FloatTensor", "LongTensor", "IntTensor", "ByteTensor", "BoolTensor"}
_RESHAPING = {"view", "reshape", "permute", "transpose", "unsqueeze", "squeeze", "flatten", "expand_dims"}
_MOVING = {"contiguous", "to", "half", "double", "pin_memory"}
_SAME_ROWS = (NEUTRAL - {"item"}) | ELEMENTWISE | _JOINING | _RESHAPING | _MOVING
_TAKES_A_SIZE = {"range", "empty", "view", "reshape", "==", "!=", "<", "<=", ">", ">="}


class Stacking:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._wholes: set[Value] = {op for op in ops if op.name == "samples"}
        self._sizes: set[Value] = set()
        self._walks: dict[Value, frozenset[Value]] = {}  # for a part of one sample: the loops that it was taken in
        self.is_plain = all(map(self._take_in, ops))

    def _take_in(self, op: Op) -> bool:
        given = operands(op)
        if not self._sizes.isdisjoint(given) and short_name(op) not in _TAKES_A_SIZE:
            return False
        if is_structural(op):
            return True
        if short_name(op) in ELEMENTWISE and self._singles_out(given):
            return False
        return self._on_the_batch(op) if any(map(self._is_whole, given)) else self._on_a_sample(op)

    def _singles_out(self, given: Collection[Value]) -> bool:
        """Whether a calculation takes a sample's position, or one sample beside all of them."""
        wholes = [each for each in given if each in self._wholes]
        has_row = any(type(each) is Op and each.name == "item" and each.args[0] in wholes for each in wholes)
        has_sample = bool(wholes) and any(each in self._walks for each in given)
        return has_row or has_sample or any(is_op(each, "count") for each in given)

    def _is_whole(self, value: Value) -> bool:
        is_listed = type(value) is Object and value.cls is None and not value.exact
        return value in self._wholes or (is_listed and any(map(self._is_of_samples, inputs(value))))

    def _is_of_samples(self, value: Value) -> bool:
        held = (part for each in options(value) for part in (each, *(inputs(each) if type(each) is Object else ())))
        return any(each in self._walks or each in self._wholes for each in held)

    def _on_the_batch(self, op: Op) -> bool:
        is_turn = op.name in ("item", "setitem") and all(is_op(each, "each", "count") for each in options(op.args[1]))
        if op.name == "each" or (_takes_a_field(op) and is_op(op.args[0], "samples")):
            self._walks[op] = frozenset([op])
        elif is_turn and op.name == "item":
            self._walks[op] = frozenset([op.args[1]])
        elif op.name == "builtins.len":
            self._sizes.add(op)
        elif is_turn or short_name(op) in _SAME_ROWS or op.name.endswith(".default_collate") or _takes_a_field(op):
            self._wholes.add(op)
        else:
            return op.name in _WALKING
        return True

    def _on_a_sample(self, op: Op) -> bool:
        given = options(op.args[0]) if op.name == "item" else operands(op, depth=1)  # a key may be the first sample's
        walks = frozenset().union(*(self._walks.get(each, ()) for each in given))
        is_carried = any(type(each) is Choice and each.options[-1].time > each.time for each in inputs(op))
        if walks:
            self._walks[op] = walks
        return not walks or op.name in (*_WALKING, "setitem") or (len(walks) == 1 and not is_carried)


def _takes_a_field(op: Op) -> bool:
    """Of a record of tensors. A number that is assigned to is a row's."""
    keys = options(op.args[1]) if op.name in ("item", "setitem") else ()
    kinds = (str, int) if op.name == "item" else (str,)
    return bool(keys) and all(type(each) is Const and type(each.value) in kinds for each in keys)
