"""Matrix products and `einsum`, where the batch's axis is only carried along."""

from __future__ import annotations

import re

from codemods.index.values import Object
from codemods.model.shares import Kind, Share, rows_like
from codemods.model.transfer.operands import Operands, literal

_EQUATION = re.compile(r"([a-zA-Z,]+)->([a-zA-Z]+)")


class Products(Operands):
    def _product(self) -> Share | None:
        if self.name == "einsum":
            return self._einsum()
        rows = [share for share in self.all if share.is_local]
        if self.first.kind is not Kind.ROWS or any(share.kind is not Kind.ROWS or share.axis != 0 for share in rows):
            return None
        if self.name == "bmm":
            return rows_like(*rows).but(flat=False, axes=3)
        # With fewer axes, or with other numbers of them, the samples of one operand meet all those of the other.
        is_batched = len(rows) == 2 and rows[0].axes == rows[1].axes > 2
        return rows_like(*rows).but(axes=rows[0].axes * is_batched) if is_batched or len(rows) == 1 else None

    def _einsum(self) -> Share | None:
        """One letter must name the batch's axis wherever there is one, and no other axis."""
        written, *given = self.op.args
        given = given[0].items if len(given) == 1 and type(given[0]) is Object and given[0].exact else given
        equation = _EQUATION.fullmatch(text.replace(" ", "")) if type(text := literal(written)) is str else None
        if equation is None or len(terms := equation[1].split(",")) != len(given):
            return None
        shares, result = [self.of(each) for each in given], equation[2]
        axes = [share.axis if share.kind is Kind.ROWS else None for share in shares]
        letters = {term[axis : axis + 1] for term, axis in zip(terms, axes, strict=True) if axis is not None}
        if len(letters) != 1 or not (letter := letters.pop()) or letter not in result:
            return None
        for term, share, axis in zip(terms, shares, axes, strict=True):
            if term.count(letter) != share.is_local or (share.is_local and axis is None):
                return None
        found, axis = rows_like(*shares), result.index(letter)
        return found.but(axis=axis, clean=found.clean and axis == 0, flat=len(result) == 1, axes=len(result))
