"""Indices that hold something of each sample: masks, the numbers of the rows, and keys into a table."""

from __future__ import annotations

import ast

from codemods.index.memory import NONE
from codemods.index.values import Object, Op, Value, is_op, options
from codemods.model.shares import Kind, Share, rows_like
from codemods.model.tensor_ops import LENGTHS
from codemods.model.transfer.operands import Operands, Viewer, literal


class Lookups(Operands):
    def _numbered(self) -> Share:
        """`arange(len(x))` names each of a rank's rows. With another start or a step, each rank would pick others."""
        *start, stop = self.op.args or (NONE,)
        is_plain = [literal(each) for each in start] in ([], [0]) and self.op.kwargs.keys().isdisjoint(("end", "step"))
        counted = _counted(stop, self.of) if is_plain else None
        return counted.but(flat=True, positions=True) if counted else self.whole_batch()

    def _of_each_row(self, keys: list[Value]) -> Share | None:
        """As in `scores[arange(len(y)), y]`."""
        numbers, rows = self.of(keys[0]), self._local(keys)
        is_aligned = all(_has_rows_of(share, numbers) for share in (self.first, *rows.values()))
        if not is_aligned or any(self.of(each).positions for each in keys[1:]) or self._are_paired(rows):
            return None
        return rows_like(self.first).but(flat=numbers.flat and (len(keys) > 1 or self.first.flat))

    def _masked(self, keys: list[Value]) -> Share | None:
        if self.of(keys[0]).axis != 0 or self.fields.holds_positions(keys[0]):
            return None
        return self.first.but(ragged=True, clean=False, field=0, direct=False, flat=True)

    def _looked_up(self, keys: list[Value]) -> Share | None:
        """In a table that all ranks have. The samples' axis takes the place of the one that they pick from."""
        rows = self._local(keys)
        is_plain = all(share.kind is Kind.ROWS and not share.positions for share in rows.values())
        if not rows or not is_plain or self._are_paired(rows) or any(map(self.fields.is_mask, rows)):
            return None
        found, before = rows_like(*rows.values()), keys[: keys.index(next(iter(rows)))]
        if all(type(literal(each)) is int for each in before):
            return found
        is_last = len(keys) == len(before) + 1 and all(is_op(each, "slice") for each in before)
        return found.but(axis=len(before) if is_last and found.axis == 0 else None, clean=False, flat=False)

    def _local(self, keys: list[Value]) -> dict[Value, Share]:
        return {key: share for key in keys if (share := self.of(key)).is_local}

    def _are_paired(self, indices: dict[Value, Share]) -> bool:
        """Indices are broadcast, so a column beside a flat one sets each sample against all."""
        wide = {key for key, share in indices.items() if share.widened or share.column or share.axes > 1}
        may_be_flat = (
            share.flat or self.fields.shaping(key, lambda each: self.of(each).is_local)
            for key, share in indices.items()
            if key not in wide
        )
        return len({share.axis for share in indices.values()}) > 1 or (bool(wide) and any(may_be_flat))


def is_range_as_index(op: Op) -> bool:
    """Any other `range` of the samples may count the rounds of a loop."""
    if op.name != "builtins.range":
        return False
    parents = op.place.source.parents
    return type(keys := parents.get(op.node)) is ast.Tuple and getattr(parents[keys], "slice", None) is keys


def keys_of(key: Value) -> list[Value]:
    return key.items if type(key) is Object and key.kind == "tuple" else [key]


def _has_rows_of(share: Share, numbers: Share) -> bool:
    is_dense = share.kind is Kind.ROWS and share.axis == 0 and not share.ragged
    return is_dense and share.stacked == numbers.stacked and share.clean == numbers.clean


def _counted(size: Value, of: Viewer) -> Share | None:
    """The rows that a number counts. A multiple of their number counts those of a flattened tensor."""
    found = {_counted_by(each, of) for each in options(size)}
    return found.pop() if len(found) == 1 else None


def _counted_by(size: Value, of: Viewer) -> Share | None:
    if type(size) is not Op or len(local := [each for each in size.args if of(each).is_local]) != 1:
        return None
    if size.name in LENGTHS:
        rows = of(local[0])
        return Share(Kind.ROWS, clean=rows.clean or rows.axis != 0, stacked=rows.stacked)
    inner = _counted(local[0], of) if size.name in ("*", "builtins.int") and type(local[0]) is Op else None
    return inner and inner.but(clean=inner.clean and size.name != "*")
