"""Sums, means and sizes, and the tensors that are made from sizes."""

from __future__ import annotations

from codemods.index.values import Object, Op, inputs, is_op, key_of, options, reached
from codemods.model import tensor_ops as table
from codemods.model.shares import SAME, ZERO, Fix, Kind, Problem, Share, any_local, operand_node, rows_like
from codemods.model.transfer.lookups import Lookups, is_range_as_index
from codemods.model.transfer.operands import ARITHMETIC, literal
from codemods.model.transfer.stacks import is_rounded

_PRODUCTS = {(Kind.MEAN, Kind.SIZE): Kind.SUM, (Kind.SIZE, Kind.MEAN): Kind.SUM}

_QUOTIENTS = {(Kind.SUM, Kind.SIZE): Kind.MEAN, (Kind.SIZE, Kind.SIZE): Kind.SAME}


class Scalars(Lookups):
    def _factory(self) -> Share | None:
        """A new tensor has rows if its first dimension is a batch size."""
        op, name = self.op, self.name
        has_no_size = op.name.startswith("numpy.") and name in ("randint", "normal", "uniform") and len(op.args) < 3
        if op.name in (".normal_", ".uniform_") or (has_no_size and "size" not in op.kwargs):
            return None
        skip = int(op.name.startswith("."))
        position: int | str = (
            "size" if "size" in op.kwargs else len(op.args) - 1 if name in ("randint", "normal", "uniform") else skip
        )
        size = self.shares.get(position)
        if size is None:
            return SAME if skip else None
        given = op.kwargs[position] if isinstance(position, str) else op.args[position]
        numbers = (share for at, share in self.shares.items() if at != position and not (skip and at == 0))
        if isinstance(given, Object) and any(share.is_local for share in numbers):
            return self.whole_batch()  # what it is filled with, or drawn between
        dimensions = (
            [self.of(each) for each in given.items] if isinstance(given, Object) else [size, *self.all[skip + 1 :]]
        )
        if (
            name in ("Tensor", "FloatTensor", "LongTensor", "new")
            and size.kind not in (Kind.SIZE, Kind.SHAPE)
            and not size.global_size
        ):
            return None
        if not dimensions or not any(each.is_local or each.global_size for each in dimensions):
            return ZERO if "zeros" in name else SAME if skip else None
        first = dimensions[0]
        if first.kind is Kind.SAME and first.global_size:
            written = given.written[0][1] if isinstance(given, Object) and given.written else operand_node(op, position)
            is_fixable = first.global_size.fix is Fix.PER_RANK and written is not None
            fix = Problem(op, Fix.PER_RANK, given.items[0] if isinstance(given, Object) else given, written)
            return Share(Kind.WHOLE, global_size=fix if is_fixable else None)
        sizes = [index for index, each in enumerate(dimensions) if each.is_local]
        if len(sizes) != 1 or dimensions[sizes[0]].kind not in (Kind.SIZE, Kind.SHAPE, Kind.SUM):
            return self.whole_batch()
        size = dimensions[sizes[0]]
        if size.kind is Kind.SHAPE:
            return rows_like(size)
        shape = given.items if isinstance(given, Object) else op.args[skip:]
        is_column = [literal(each) == 1 for each in shape] == [False, True]
        return Share(Kind.ROWS, axis=sizes[0], clean=not sizes[0], ragged=size.kind is Kind.SUM, column=is_column)

    def _scalars(self) -> Share:
        op, name = self.op, ARITHMETIC.get(self.name, self.name)
        local = [share for share in self.all if share.is_local]
        kinds = tuple(share.kind for share in self.all[:2])
        if (
            name in ("expand", "repeat", "view", "reshape", "resize")
            and kinds == (Kind.SAME, Kind.SIZE)
            and len(local) == 1
        ):
            return Share(Kind.ROWS)
        if (name == "arange" or is_range_as_index(op)) and all(share.kind is Kind.SIZE for share in local):
            return self._numbered()
        if self._measures_a_total():
            return SAME
        if name == "bool" or (name in ("int", "long", "//") and self._drops_a_remainder()):
            return self.reduce_scalar() or SAME
        is_linear = name in table.NEUTRAL or name in ("sum", "mean", "stack", "cat", "squeeze", "unsqueeze", "view")
        if is_linear and self._holds_more_than_sizes():
            return self.whole_batch()
        if (
            (is_linear or op.name in ("attr", "item", "each", "slice"))
            and len(local) == 1
            and (self.first.is_local or op.name == "slice")
        ):
            return Share(local[0].kind)
        if op.name == "builtins.len":
            return SAME
        if name in ("+", "-") and len(self.all) == 2:
            terms = {share.kind for share in self.all if not share.zero}
            if len(terms) == 1 or terms == {Kind.SAME, Kind.MEAN}:
                return Share(local[0].kind)
            return (
                Share(Kind.SUM) if terms == {Kind.SUM, Kind.SIZE} else self.reduce_scalar(Kind.SUM, Kind.SIZE) or SAME
            )
        if name in ("*", "/") and len(self.all) == 2:
            if kinds[1] is Kind.SAME or (name == "*" and kinds[0] is Kind.SAME):
                return Share(local[0].kind)
            if kind := (_PRODUCTS if name == "*" else _QUOTIENTS).get(kinds):  # type: ignore[arg-type]
                return Share(kind)
        if name == "//" and kinds == (Kind.SIZE, Kind.SAME):
            return Share(Kind.SIZE)
        is_number = name in table.ELEMENTWISE or name in ("max", "min", "not", "and", "or", "compare", "format")
        if any(share.kind is Kind.SIZE for share in local) and not is_number:
            return self.whole_batch()
        return self.reduce_scalar() or SAME

    def _measures_a_total(self) -> bool:
        """A sum over the batch has one shape on all ranks, whatever it holds."""
        is_measure = key_of(self.op) in ("shape", "size") if self.op.name == "attr" else self.name in ("size", "numel")
        return is_measure and not any_local(self.all[1:])

    def _holds_more_than_sizes(self) -> bool:
        """A list such as `[len(x), 4]` counts as a size, for the sake of shapes. As an array it is none."""
        if self.first.kind is not Kind.SIZE or Object not in map(type, options(self.op.args[0])):
            return False
        held = map(self.of, reached(self.op.args[:1], lambda each: () if type(each) is Op else inputs(each)))
        return any(each.kind is not Kind.SIZE and not each.zero for each in held)

    def _drops_a_remainder(self) -> bool:
        if self.first.kind is Kind.SIZE:
            return is_rounded(self.op, self.of)
        return self.first.kind is Kind.MEAN or (self.first.kind is Kind.SUM and is_op(self.op.args[0], "*", "/"))
