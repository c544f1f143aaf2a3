"""The share of an operation's result, from the shares of its operands.

Whatever is not known to keep samples apart is taken to need the whole batch.
"""

from __future__ import annotations

import ast

from codemods.index.expectations import known_containers
from codemods.index.libraries import gives_unseen
from codemods.index.values import Const, Op, Value, key_of, options
from codemods.model import tensor_ops as table
from codemods.model.shares import SAME, UNCOUNTED, ZERO, Fix, Kind, Problem, Share, any_local, rows_like, same_as
from codemods.model.transfer.axes import Axes
from codemods.model.transfer.indexing import Indexing
from codemods.model.transfer.libraries import Libraries
from codemods.model.transfer.losses import Losses
from codemods.model.transfer.operands import literal
from codemods.model.transfer.products import Products
from codemods.model.transfer.scalars import Scalars

_LOOKS_INSIDE = ("each", "item", ".items", ".values")


class Operation(Scalars, Indexing, Axes, Losses, Products, Libraries):
    def result(self) -> Share:
        op, name = self.op, self.name
        if op.name in table.SEARCHES and self.shares[1].kind is Kind.ROWS and self.named.may_hold_texts(op.args[1]):
            return self.whole_batch()
        if table.is_structural(op):
            return SAME
        if name in table.FACTORIES and (made := self._factory()):
            return made
        if not any_local(self.all):
            return self._from_same()
        if any(type(each) is Const and isinstance(each.value, str) for each in op.args) and name in ("==", "!="):
            return SAME  # a key of the batch
        if drawn := next((share.drawn for share in self.all if share.drawn and share.kind is Kind.SAME), None):
            return Share(problem=Problem(drawn, Fix.SHARE, drawn))
        if (sized := next((s for s in self.all if s.kind is Kind.WHOLE), None)) is not None:
            return Share(problem=sized.global_size) if sized.global_size else self.whole_batch()
        if not any(share.kind in (Kind.ROWS, Kind.SHAPE) for share in self.all):
            return self._scalars()
        is_cast = table.is_cast(op)
        if any(share.positions for share in self.all) and not is_cast:
            return self._with_row_numbers() or self.whole_batch()
        if any(share.scaled for share in self.all) and not is_cast and op.name != "attr":
            if op.name == "item" and not self.shares[1].scaled and (part := self._rows()):
                return part.but(scaled=True)
            return rows_like(*self.all) if name == "sign" else self.whole_batch()
        return self._rows() or self._by_library() or self.whole_batch()

    def _with_row_numbers(self) -> Share | None:
        """They start at 0 on every rank, so they may only be made a column, and serve as an index."""
        numbered = [at for at, share in self.shares.items() if share.positions]
        if self.op.name in ("item", "setitem") and numbered == [1]:
            return self._rows()
        is_reshaped = numbered == [0] and self.first.flat and self.name in ("item", "unsqueeze", "view", "reshape")
        shaped = self._rows() if is_reshaped else None
        is_column = shaped and shaped.axis == 0 and (shaped.widened or shaped.column)
        return self.first.but(widened=True, flat=False) if is_column else None

    def _from_same(self) -> Share:
        result, name = same_as(*self.all), self.name
        if self.first.kind is Kind.WHOLE and (name in ("size", "len", "numel") or key_of(self.op) == "shape"):
            is_other_axis = literal(self.op.argument(1, "dim"), 0) != 0 and name == "size"
            return SAME if is_other_axis else Share(global_size=Problem(self.op, Fix.GATHER))
        is_total = name in table.REDUCING and len(self.all) == 1
        if result.kind is Kind.WHOLE and (is_total or self._loss_settings() is not None or self._is_one_row()):
            return Share(rough=result.rough, drawn=result.drawn)
        if self.op.name == "item" and self._is_batch_slice(self.op.args[1]):
            return result.but(kind=Kind.WHOLE, global_size=None)
        if name in table.NEUTRAL or (name in ("attr", "item") and self.first.global_size):
            return self.first if len(self.all) == 1 or self.first.global_size else result
        sizes = [share.global_size for share in self.all if share.kind is Kind.SAME and share.global_size]
        if sizes and name in ("+", "-", "*", "//", "min", "slice"):
            return result.but(global_size=result.global_size or sizes[0])
        if sizes and name in ("arange", "eye", "randperm", "range", "expand", "repeat", "split"):
            return result.but(kind=Kind.WHOLE, global_size=None)
        return (
            ZERO
            if name in ("+", "*", "/") and self.first.zero and all(s.zero or name != "+" for s in self.all)
            else result
        )

    def _is_batch_slice(self, key: Value) -> bool:
        """As in `table[at : at + len(x)]`. The 8 of `table[:8]` may equal the batch size by chance."""
        if type(key) is not Op or key.name != "slice" or type(getattr(key.node, "upper", None)) is ast.Constant:
            return False
        return any(self.of(bound).global_size for bound in key.args)

    def _is_one_row(self) -> bool:
        """Whether this takes one number or row, and not a column or one of a function's several results."""
        op = self.op
        if op.name != "item" or "unpacked" in op.kwargs:
            return op.name == ".item"
        makers = (each for each in options(op.args[0]) if type(each) is Op)
        may_be_tuple = any(gives_unseen(each.name) or table.short_name(each) in table.TUPLES for each in makers)
        return type(literal(op.args[1])) is int and not may_be_tuple

    def _rows(self) -> Share | None:
        if self.op.name in _LOOKS_INSIDE and self.op.args[0] in known_containers(self.op.place.guards):
            self.first = self.first.but(field=2)
        op, name, first = self.op, self.name, self.first
        if op.name in ("attr", "item", "each", "setitem"):
            return getattr(self, f"_{op.name}")()  # type: ignore[no-any-return]
        if first.kind is Kind.SHAPE and name in ("len", "==", "!="):
            return self._compared_shape()
        if name in ("size", "len", "numel", "nelement"):
            return self._size()
        if name in table.RESHAPING or (name in ("split", "chunk", "narrow") and first.stacked):
            return self._reshaped()
        if (settings := self._loss_settings()) is not None:
            return self.reduce_scalar() or self._loss(*settings)
        if scalar := self.reduce_scalar():
            return scalar
        if name in table.NEUTRAL:
            if first.kind is not Kind.ROWS:
                return SAME if op.name.startswith(".") and not first.is_local else None
            if op.name in (".item", "builtins.float"):
                return Share(Kind.MEAN) if first.direct else None
            if name in ("numpy", "tolist", "array", "asarray"):
                return first.but(clean=False, stacked=first.stacked and UNCOUNTED)  # only tensors can be gathered
            return first
        if name in table.LIKE:
            return rows_like(first) if first.kind in (Kind.ROWS, Kind.SHAPE) else None
        if name in table.ELEMENTWISE or (name in ("max", "min") and self.shares.get(1, SAME).kind is Kind.ROWS):
            return self._elementwise()
        if name in table.REDUCING:
            return self._reduced()
        if op.name == "call":
            return self._layer()
        if name in table.PRODUCTS:
            return self._product()
        return self._axes()
