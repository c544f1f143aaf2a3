"""Whether the two arms of a fork compute one thing, apart from factors that count the GPUs."""

from __future__ import annotations

from codemods.index.expectations import is_parsed_arguments
from codemods.index.values import Choice, Const, Op, Value, constant, key_of, options
from codemods.model.forks import Forks
from codemods.model.powers import OF_SAME_SIZE, PRODUCTS, QUOTIENTS, SUMS, Powers
from codemods.model.program import Program
from codemods.model.ranks import is_world_size

_ARITHMETIC = {"**": "**", ".sum": ".sum"} | {each: kind[0] for kind in (PRODUCTS, QUOTIENTS) for each in kind}
_ARITHMETIC |= {each: each for each in SUMS}
_KEEPING = {*OF_SAME_SIZE, ".clone", "expected"} - {".sum", "builtins.sum", "neg"}
_DEPTH = 6


class Formulas:
    """What we cannot compare, such as two calls of a model, counts as alike."""

    def __init__(self, program: Program) -> None:
        self.forks, self.powers = program.derive(Forks), program.derive(Powers)

    def are_same_setting(self, one: Value, other: Value) -> bool:
        """Texts count here. Elsewhere they name devices and files."""
        return one.value == other.value if type(one) is Const and type(other) is Const else self.are_alike(one, other)

    def are_alike(self, one: Value, other: Value, depth: int = _DEPTH) -> bool:
        if one is other or not depth or self._is_count(one) or self._is_count(other):
            return True
        if (bare := (self._bare(one), self._bare(other))) != (one, other):
            return self.are_alike(*bare, depth)
        if Choice in (type(one), type(other)):
            pairs = ((a, b) for a in options(one)[:_DEPTH] for b in options(other)[:_DEPTH])
            return any(self.are_alike(*pair, depth // 2) for pair in pairs)
        if _setting(one) and _setting(other):
            return _setting(one) == _setting(other)
        if type(one) is Op and type(other) is Op and _kind(one) and _kind(other):
            return self._are_alike_calls(one, other, depth - 1)
        return not (self._is_extra(one, other) or self._is_extra(other, one))

    def _are_alike_calls(self, one: Op, other: Op, depth: int) -> bool:
        if _kind(one) != _kind(other):
            return False
        if one.name not in _ARITHMETIC:
            return _constants(one) == _constants(other)
        orders = [other.args, other.args[::-1]] if _kind(one) in ("*", "+") else [other.args]
        return any(all(self.are_alike(a, b, depth) for a, b in zip(one.args, each, strict=False)) for each in orders)

    def _is_extra(self, value: Value, plain: Value) -> bool:
        """Whether one arm calculates, and the other does not."""
        if type(value) is not Op or value.name not in _ARITHMETIC:
            return False
        return bool(_setting(plain) or self.forks.around(value.place))

    def _is_count(self, value: Value) -> bool:
        return is_world_size(value) or self.powers.is_count(value)

    def _bare(self, value: Value) -> Value:
        if type(value) is not Op or not value.args:
            return value
        if value.name in _KEEPING:
            kept = (each for each in value.args if type(each) is not Const)  # not the 1 of `max(1, n)`
            return value.args[0] if value.name == "expected" else next(kept, value.args[0])
        if value.name in (*PRODUCTS, *QUOTIENTS) and len(value.args) == 2:
            left, right = value.args
            return left if self._is_count(right) else right if self._is_count(left) else value
        return value


def _kind(op: Op) -> str:
    return _ARITHMETIC.get(op.name) or (op.name if op.name.startswith("torch.nn.functional.") else "")


def _constants(op: Op) -> dict[str, object]:
    return {name: known.value for name, value in op.kwargs.items() if (known := constant(value))}


def _setting(value: Value) -> tuple[object, ...]:
    """What tells a constant or an option from others. Empty for anything else."""
    if type(value) is Const:
        return () if isinstance(value.value, str) else ("constant", value.value)
    is_option = type(value) is Op and value.name == "attr" and is_parsed_arguments(value.args[0])
    return ("option", key_of(value)) if type(value) is Op and is_option else ()
