"""Attributes, items and sizes of per-sample tensors."""

from __future__ import annotations

import ast

from codemods.index.memory import NONE
from codemods.index.values import Object, Op, Value, inputs, is_op, key_of, options, origins
from codemods.model.shares import SAME, Fix, Kind, Problem, Share, rows_like
from codemods.model.transfer.lookups import Lookups, keys_of
from codemods.model.transfer.operands import UNKNOWN, literal
from codemods.model.transfer.stacks import sliced

_WAYS_TO_A_KEY = ("each", "builtins.list", "builtins.sorted")


class Indexing(Lookups):
    def _attr(self) -> Share | None:
        key, first = key_of(self.op), self.first
        if key == "shape":
            return first.but(kind=Kind.SHAPE, field=0)
        if key == "grad":
            return first.but(scaled=True)
        if key == "T":
            return first.but(axis=1 - first.axis, clean=False) if first.axis in (0, 1) else None
        return first if key in ("data", "values", "indices", "real", "imag") or first.field else None

    def _each(self) -> Share | None:
        if self.first.kind is Kind.SHAPE:
            return self.first  # `*x.shape`
        return self.first.but(field=0) if self.first.field > 1 else None

    def _item(self) -> Share | None:
        first, key, index = self.first, self.op.args[1], self.shares[1]
        known = literal(key)
        if first.kind is Kind.SHAPE:
            if type(key) is Op and key.name == "slice":
                start = self.first.from_the_front(literal(key.args[0], 0) or 0)
                return None if key.args[2] is not NONE else first if start == 0 else SAME
            return self._length_of(known)
        if first.kind is not Kind.ROWS:
            return None if first.is_local else self._looked_up(keys_of(key))
        if "unpacked" in self.op.kwargs:
            return self._unpacked()
        if first.field and self._is_walked_key(key):
            return first.but(field=1)
        if isinstance(known, str) or (
            first.field
            and not index.is_local
            and not isinstance(key, Object)
            and not is_op(key, "slice")
            and key is not NONE
            and not self.named.is_per_sample(self.op.args[0])
        ):
            return first.but(field=int(isinstance(known, str)))
        if is_op(key, "slice") and first.field and not index.is_local and self._is_unpacked():
            return first  # `loss, logits = outputs[:2]`
        if is_op(key, "slice") and first.field > 1 and not index.is_local:
            return first if not is_op(self.op.args[0], "each") or "unpacked" in self.op.kwargs else None
        return self._indexed(key)

    def _unpacked(self) -> Share | None:
        """Nobody unpacks a batch into its samples, but a tensor whose batch comes later does lose an axis."""
        first = self.first
        if first.field or first.axis == 0:
            return first.but(field=0)
        return first.but(axis=first.axis - 1, flat=first.axes < 3, axes=max(first.axes - 1, 0)) if first.axis else None

    def _is_walked_key(self, key: Value) -> bool:
        """A key from a walk over `keys()`, `items()` or the container itself. No list is indexed by its elements."""
        if _comes_from_keys(key):
            return True
        if type(key) is Op and key.name == "item" and literal(key.args[1]) == 0 and is_op(key.args[0], "each"):
            return any(is_op(each, ".items") for each in inputs(key.args[0]))
        return type(key) is Op and key.name == "each" and key.args[0] in (self.op.args[0], *options(self.op.args[0]))

    def _is_unpacked(self) -> bool:
        statement = self.op.place.statement
        if not isinstance(statement, ast.Assign) or statement.value is not self.op.node:
            return False
        return isinstance(statement.targets[0], ast.Tuple)

    def _indexed(self, key: Value) -> Share | None:
        first, keys = self.first, keys_of(key)
        shares = [self.of(each) for each in keys]
        if first.axis != 0 or not keys:
            return None
        lead, rest = keys[0], shares[1:]
        if shares[0].positions:
            return self._of_each_row(keys)
        if shares[0].kind is Kind.ROWS:
            return None if any(share.positions for share in rest) else self._masked(keys)
        if any(share.is_local for share in rest):
            return None
        if lead is NONE:
            return rows_like(first).but(axis=1, clean=False)
        if literal(lead) is Ellipsis and 0 < (first.axes or first.flat) <= sum(each is not NONE for each in keys[1:]):
            return None
        if literal(lead) is Ellipsis or (
            isinstance(lead, Op) and lead.name == "slice" and all(each is NONE for each in lead.args)
        ):
            return rows_like(first).but(
                widened=NONE in keys
                or (
                    len(keys) == 2
                    and isinstance(keys[1], Op)
                    and keys[1].name == "slice"
                    and literal(keys[1].args[1]) == 1
                ),
                flat=len(keys) == 2 and isinstance(literal(keys[1]), int),
            )
        if type(lead) is Op and lead.name == "slice" and first.stacked and shares[0].kind is Kind.SIZE:
            return sliced(first, lead, self.of)
        return None

    def _setitem(self) -> Share | None:
        key, stored = self.op.args[1], self.shares[2]
        if self.first.kind is not Kind.ROWS or (stored.kind is Kind.ROWS and stored.axis != self.first.axis):
            return None
        if self._is_walked_key(key) and stored.kind is Kind.ROWS:
            return rows_like(self.first, stored).but(field=2)
        if key is not NONE and self._indexed(key) is None:
            return None
        return self.reduce_scalar() or rows_like(self.first)

    def _compared_shape(self) -> Share:
        """The ranks' shapes are alike, but none has the global batch size."""
        others = (
            each.argument(0) if type(each) is Op and each.name == "torch.Size" else each for each in self.op.args[1:]
        )
        for item, node in (each for other in others for each in getattr(other, "written", ())[:1]):
            if (size := self.of(item).global_size) and size.fix is Fix.PER_RANK:
                return Share(problem=Problem(self.op, Fix.PER_RANK, item, node))
        return SAME

    def _count(self) -> Share:
        varies = self.first.ragged and (not self.first.clean or self.of.uneven)
        return Share(Kind.SUM, counts=True) if varies else Share(Kind.SIZE)

    def _length_of(self, axis: object) -> Share | None:
        if self.first.axis is None or axis is UNKNOWN:
            return None
        if axis == -1 and not self.first.axes and (self.first.flat or self._holds_classes(self._measured())):
            return None  # the last axis may be the only one
        return self._count() if self.first.from_the_front(axis) == self.first.axis else SAME

    def _measured(self) -> Value:
        given = self.op.args[0]
        return given.args[0] if type(given) is Op and self.first.kind is Kind.SHAPE and given.args else given

    def _size(self) -> Share | None:
        axis = literal(self.op.argument(1, "dim"))
        if self.name == "size":
            if axis is None:
                return self.first.but(kind=Kind.SHAPE, field=0)
            return self._length_of(axis)
        if self.name == "len":
            return self._count() if self.first.axis == 0 else None
        return Share(Kind.SUM, counts=True) if self.first.ragged else Share(Kind.SIZE)


def _comes_from_keys(key: Value) -> bool:
    def is_end(value: Value) -> bool:
        return type(value) is Op and value.name not in _WAYS_TO_A_KEY

    ends = list(filter(is_end, origins(key, stop=is_end)))
    return bool(ends) and all(is_op(each, ".keys") for each in ends)
