"""An operation with the shares of its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from codemods.index.values import Object, Op, Value, constant, inputs, options
from codemods.model import tensor_ops as table
from codemods.model.fields import Fields, adds_second_axis
from codemods.model.named_fields import NamedFields
from codemods.model.shares import SAME, Fix, Kind, Problem, Share, operand_node

_SCALARS = {Kind.SUM: Fix.SUM, Kind.MEAN: Fix.MEAN, Kind.SIZE: Fix.SIZE}

ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "true_divide": "/"}

UNKNOWN = object()


def literal(value: Value | None, default: Any = None) -> Any:
    if value is None:
        return default
    if isinstance(value, Object) and value.kind in ("tuple", "list") and value.exact:
        return tuple(literal(item) for item in value.items)
    return known.value if (known := constant(value)) else UNKNOWN


class Viewer(Protocol):
    """Gives the share of any value, as the operation sees it."""

    @property
    def uneven(self) -> bool: ...

    def __call__(self, value: Value) -> Share: ...


@dataclass
class Operands:
    """`shares` has each operand's share under its position or keyword, and `of` looks inside containers."""

    op: Op
    shares: Mapping[int | str, Share]
    of: Viewer
    ignores_targets: bool  # the program marks targets with -100, which cross entropy skips
    is_frozen: Callable[[Op], bool]
    fields: Fields
    named: NamedFields

    def __post_init__(self) -> None:
        self.name = table.short_name(self.op)
        self.all = list(self.shares.values())
        self.first = self.shares.get(0, SAME)

    def needs(self, fix: Fix, position: int | str | None = None) -> Share:
        if position is None:
            return Share(problem=Problem(self.op, fix))
        operand = self.op.kwargs[position] if isinstance(position, str) else self.op.args[position]
        return Share(problem=Problem(self.op, fix, operand, operand_node(self.op, position)))

    def whole_batch(self) -> Share:
        return self.needs(Fix.GATHER)

    def spares_samples(self, axes: tuple[Any, ...]) -> bool:
        """The last axis is taken to lie behind the batch's, unless there may be no other, and so are the last few."""
        first = self.first
        count = first.axes or (1 if first.flat else len(axes) + 1)
        return first.axis == 0 and all(isinstance(each, int) and (each > 0 or -count < each < 0) for each in axes)

    def is_broadcast_across_samples(self) -> bool:
        """Whether broadcasting may set the samples of one operand against all those of another."""
        given = dict(zip(inputs(self.op), self.all, strict=True))
        rows = {value: share for value, share in given.items() if share.kind is Kind.ROWS}
        if len({share.axes for share in rows.values()} - {0}) > 1:
            return True
        if any(share.widened or share.column for share in rows.values()):
            return any(share.flat or self._holds_classes(value) for value, share in rows.items())
        others = (each for value, share in given.items() if not share.is_local for each in options(value))
        return any(type(each) is Op and adds_second_axis(each) for each in others)

    def _holds_classes(self, value: Value) -> bool:
        fields = self.fields.shaping(value, lambda each: self.of(each).is_local)
        return bool(fields) and fields <= self.fields.classes

    def softmax_axes(self) -> tuple[int]:
        """What torch takes when it is given none."""
        return (0,) if self.first.axes == 3 or self.first.flat else (1,)

    def reduce_scalar(self, *kinds: Kind) -> Share | None:
        """Ask for the old value of the first operand that is a per-rank sum, mean or size."""
        for kind in kinds or _SCALARS:
            for position, share in self.shares.items():
                if share.kind is kind:
                    return self.needs(_SCALARS[kind], position)
        return None
