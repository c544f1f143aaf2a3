"""What the use of a batch's tensors tells of their shapes, which are written nowhere that we look."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import cached_property

from codemods.index.memory import NONE
from codemods.index.values import (
    Choice,
    Object,
    Op,
    Value,
    all_origins,
    constant,
    inputs,
    key_of,
    members,
    options,
    origins,
    reached,
)
from codemods.model import tensor_ops as table
from codemods.model.facts import library_name
from codemods.model.program import Program

_TO_INTEGERS = ("long", "int", "LongTensor", "argmax", "argmin", "argsort", "max", "min", "sort", "topk", "randint")
_TO_TRUTHS = ("==", "!=", "<", "<=", ">", ">=", "eq", "ne", "lt", "le", "gt", "ge", "bool", "byte", "isnan", "isfinite")
_COLUMN_SHAPES = ([False, True], [False, True, False])  # which sizes are 1


class Fields:
    """The tensors that a training loader gives."""

    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._batches = {each.op for each in program.training_passes}

    def is_field(self, value: Value) -> bool:
        return type(value) is Op and value.name == "item" and not self._batches.isdisjoint(options(value.args[0]))

    def is_record(self, value: Value) -> bool:
        """Whether it is a batch that is read by name or unpacked. Its length counts its fields, and not its samples."""
        reads = (op for op in self.trace.named("item") if op.args[0] is value) if value in self._batches else ()
        return any("unpacked" in op.kwargs or isinstance(key_of(op), str) for op in reads)

    def shaping(self, value: Value, is_local: Callable[[Value], bool]) -> set[Value]:
        """The fields that a tensor has its shape from, or nothing if it has it from other samples' values too."""
        ends = {each for each in origins(value, stop=self._has_own_shape) if self._has_own_shape(each)}
        rows = set(filter(is_local, ends))
        return rows if all(map(self.is_field, rows)) else set()

    def _has_own_shape(self, value: Value) -> bool:
        if type(value) is not Op or self.is_field(value):
            return type(value) is not Choice
        is_lookup = value.name == "item" and any(map(self.is_field, self._cast_from(value.args[1])))
        return not (is_lookup or _keeps_shape(value))

    def _cast_from(self, value: Value | None) -> set[Value]:
        return set(origins(*options(value), stop=lambda each: type(each) is not Choice and not table.is_cast(each)))

    @cached_property
    def classes(self) -> set[Value]:
        """Those that hold one class for each score: they are a loss's targets, or get an axis to pick scores with."""
        found: list[Value | None] = []
        for op in self.trace.named("call", "torch.nn.functional.*"):
            if loss_name(op) in table.CLASS_LOSSES:
                found.append(op.argument(1 + (op.name == "call"), "target"))
        for op in self.trace.named(".gather", "torch.gather", ".scatter", ".scatter_"):
            given = self._cast_from(op.argument(2, "index"))
            found += [each.args[0] for each in given if type(each) is Op and adds_second_axis(each)]
        return {each for value in found for each in self._cast_from(value) if self.is_field(each)}

    @cached_property
    def model_inputs(self) -> set[Value]:
        given = [each for op in self.program.forwards for each in inputs(op)]
        behind = origins(*given, stop=self.is_field, ends=("output",))
        return set(filter(self.is_field, behind))

    def are_equally_long(self, tensors: Value) -> bool:
        """Whether all the batches that they come from have one size."""
        sizes = {each.op: each.loader.argument("batch_size") for each in self.program.training_passes}
        spelled = {op: known.value if (known := constant(size)) else size for op, size in sizes.items()}
        behind = all_origins([tensors], ends=("each",)) if len({*spelled.values()}) > 1 else set()
        return len({size for op, size in spelled.items() if op in behind}) < 2

    def holds_positions(self, index: Value) -> bool:
        """Whether an index is sure to hold integers, and so is no mask."""
        behind = reached([index], self._typed_like)
        return any(each in self.classes or _is_named(each, _TO_INTEGERS) for each in behind)

    def is_mask(self, index: Value) -> bool:
        behind = reached([index], self._typed_like)
        return any(_is_named(each, _TO_TRUTHS) for each in behind) and not self.holds_positions(index)

    def _typed_like(self, value: Value) -> Iterable[Value]:
        """What a tensor has its dtype from."""
        if type(value) is not Op:
            return members([value], depth=1)
        if value.name in ("each", "output", "call") or _is_named(value, (*_TO_TRUTHS, *_TO_INTEGERS)):
            return ()
        if value.name == "torch.where":
            return value.args[1:]
        return value.args if value.name in ("+", "-", "*") else value.args[:1]


def _is_named(value: Value, names: Container[str]) -> bool:
    return type(value) is Op and table.short_name(value) in names


def loss_name(op: Op) -> str:
    return library_name(op.args[0] if op.name == "call" else op).rpartition(".")[2]


def _keeps_shape(op: Op) -> bool:
    name = table.short_name(op)
    return table.is_cast(op) or (name in table.ELEMENTWISE and not name.endswith("_as"))


def adds_second_axis(op: Op) -> bool:
    """`x.unsqueeze(1)`, `x[:, None]`, `x.view(-1, 1)`, or the same before one further axis."""
    name, given = table.short_name(op), op.args[1:]
    if op.name == "item":
        keys = op.args[1].items if type(op.args[1]) is Object else []
        return len(keys) > 1 and [each is NONE for each in keys] == [False, True, False][: len(keys)]
    ones = [getattr(constant(each), "value", None) == 1 for each in given]
    return ones == [True] if name == "unsqueeze" else name in table.RESHAPING and ones in _COLUMN_SHAPES
