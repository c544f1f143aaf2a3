"""Operations that reshape per-sample tensors, or work along an axis."""

from __future__ import annotations

import ast
from typing import Any

from codemods.index.syntax import has_unpacking
from codemods.index.values import Object, Op, is_op, options
from codemods.model import tensor_ops as table
from codemods.model.shares import SAME, UNCOUNTED, Fix, Kind, Share, rows_like
from codemods.model.transfer.operands import ARITHMETIC, UNKNOWN, Operands, literal
from codemods.model.transfer.stacks import splits_into_its_batches

_BY_INDEX = ("gather", "scatter", "scatter_add")


class Axes(Operands):
    def _reshaped(self) -> Share | None:
        first, given = self.first, self.op.argument(1, "shape")
        if given is None or first.kind is not Kind.ROWS:
            return rows_like(*self.all) if self.shares.get(1, SAME).kind is Kind.SHAPE else None
        lead = given.items[0] if isinstance(given, Object) and given.items else given
        size = self.of(lead) if lead is not given else self.shares.get(1, SAME)
        if self.name in ("split", "chunk", "narrow"):
            is_cut = (size.kind is Kind.SIZE or self.name == "chunk") and (self._axis_argument(2) or (0,)) == (0,)
            is_undone = is_cut and splits_into_its_batches(first, self.name, lead, self.of)
            return rows_like(first).but(stacked=0, clean=True, field=2) if is_undone else self._axes()
        if any(each.global_size and each.global_size.fix is Fix.GATHER for each in (size, *self.all)):
            return None  # the size of a gathered tensor, for one rank's rows
        if first.axis != 0:
            return rows_like(first).but(axis=None, clean=False) if not size.is_local else None
        if size.global_size and size.global_size.fix is Fix.PER_RANK and lead is given:
            return self.needs(Fix.PER_RANK, 1)
        if any(share.is_local for share in self.all[2:]):
            return None
        is_spread = size.kind is Kind.SHAPE or (isinstance(self.op.node, ast.Call) and has_unpacking(self.op.node))
        count = len(self.op.args) - 1 if lead is given and not is_spread else 0
        if self.name in ("repeat", "expand") and self._gains_axes(count):
            return None
        is_column = len(self.op.args) == 3 and literal(self.op.args[2]) == 1
        if size.kind in (Kind.SIZE, Kind.SHAPE, Kind.SUM) and self.name != "repeat":
            return rows_like(first).but(
                column=is_column,
                clean=first.clean and not is_op(lead, "*"),
                flat=len(self.all) == 2 and size.kind is not Kind.SHAPE and lead is given,
                axes=count,
            )
        if self.name in ("repeat", "expand"):
            return rows_like(first) if literal(lead) in (1, -1) else None
        # Flattening keeps each sample's elements together. Any other shape mixes them.
        return rows_like(first).but(
            clean=False,
            stacked=first.stacked and UNCOUNTED,
            axis=0 if literal(lead) == -1 else None,
            flat=len(self.all) == 2 and lead is given,
            widened=is_column,
            axes=count,
        )

    def _gains_axes(self, count: int) -> bool:
        """Those would go before the batch's."""
        return count > (self.first.axes or (1 if self._holds_classes(self.op.args[0]) else count))

    def _elementwise(self) -> Share | None:
        rows = [share for share in self.all if share.kind is Kind.ROWS]
        if not rows or len({share.axis for share in rows}) > 1:
            return None
        is_pairwise = len({share.widened for share in rows}) > 1 and self.name not in (
            "*",
            "/",
            "mul",
            "div",
            "masked_fill",
            "expand_as",
            "where",
        )
        if is_pairwise or self.is_broadcast_across_samples():
            return None
        is_linear = ARITHMETIC.get(self.name, self.name) in ("+", "-", "*", "/") and all(share.direct for share in rows)
        widened, column = all(share.widened for share in rows), all(share.column for share in rows)
        axes = max(share.axes for share in rows)
        flat = any(share.flat for share in rows) and axes < 2 and not any(s.widened or s.column for s in rows)
        return rows_like(*rows).but(direct=is_linear, widened=widened, column=column, axes=axes, flat=flat)

    def _axis_argument(self, position: int) -> tuple[Any, ...] | None:
        given = literal(self.op.argument(position, "dim") or self.op.kwargs.get("axis"))
        if given in (None, ()) or type(given) is bool:  # as in `x.std(True)`, where that is `unbiased`
            return None
        return given if isinstance(given, tuple) else (given,)

    def _reduced(self) -> Share | None:
        first, name = self.first, self.name
        if first.kind is not Kind.ROWS:
            return None
        if self.op.name == "builtins.sum" and isinstance(self.op.args[0], Object):
            return rows_like(first).but(direct=first.direct)
        axes = (0,) if self.op.name == "builtins.sum" else self._axis_argument(table.REDUCING[name])
        kept = literal(self.op.argument(table.REDUCING[name] + 1, "keepdim") or self.op.kwargs.get("keepdims"), False)
        if axes is not None and self.spares_samples(axes):
            left = first.axes if kept is True else max(first.axes - len(axes), 0)
            is_flat = kept is not True and left < 2
            field = int(name in ("max", "min", "median") and not self._is_numpy())
            return rows_like(first).but(field=field, flat=is_flat, column=kept is True, axes=left)
        if name not in ("sum", "mean") or (axes is not None and (UNKNOWN in axes or first.axis is None)):
            return None
        if axes is not None and first.axis not in axes:
            is_over_stack = axes == (0,) and first.axis == 1 and kept is False
            return rows_like(first).but(axis=0, clean=True, flat=first.axes < 3) if is_over_stack else None
        if name == "sum":
            return Share(Kind.SUM)
        if not first.ragged:
            return Share(Kind.MEAN)
        return self.needs(Fix.WEIGH_MEAN, 0) if axes is None and self.op.name in (".mean", "torch.mean") else None

    def _is_numpy(self) -> bool:
        """Its `max` and `sort` give one array, where torch's give values and indices."""
        given = (each for each in options(self.op.args[0]) if type(each) is Op) if self.op.name[0] == "." else [self.op]
        return any(each.name == ".numpy" or each.name.startswith("numpy.") for each in given)

    def _axes(self) -> Share | None:
        name, first = self.name, self.first
        rows = [share for share in self.all if share.kind is Kind.ROWS]
        if not rows:
            return None
        aligned = all(share.axis == 0 for share in rows)
        if self._is_sized_by_values() or (name == "index_select" and first.is_local and len(rows) > 1):
            return None
        if name in table.PER_SAMPLE:
            return self._per_sample(rows) if aligned else None
        if name in ("gather", "index_select", "take") and not first.is_local:
            return self._from_table(rows[0])
        if name in _BY_INDEX and self.shares.get(2, self.shares.get("index", SAME)).kind is not Kind.ROWS:
            return None  # an index with fewer rows than the batch names the first samples
        if name in table.ALONG_AXIS:
            default = self.softmax_axes() if "soft" in name else table.LAST_AXES.get(name, (0,))
            axes = self._axis_argument(table.ALONG_AXIS[name]) or default
            axes += tuple(map(literal, self.op.args[2:])) if self.op.name == ".flip" else ()
            is_many = name in ("topk", "chunk", "split", "unbind") or (name == "sort" and not self._is_numpy())
            is_fine = aligned and first.kind is Kind.ROWS and self.spares_samples(axes)
            is_flat = name == "unbind" or all(share.flat for share in rows)
            is_column = name in ("gather", "take_along_dim") and any(share.widened for share in rows)
            is_column = is_column or (name == "topk" and literal(self.op.argument(1, "k")) == 1)
            return rows_like(*rows).but(field=2 * is_many, column=is_column, flat=is_flat) if is_fine else None
        if name in ("cat", "concat", "stack"):
            return self._joined()
        if name == "masked_select":
            return rows_like(*rows).but(ragged=True, clean=False, flat=True)
        if self.op.name in (".items", ".values") or (name in ("get", "tuple", "list") and first.field):
            return first.but(field=2)
        return self._rearranged() if first.kind is Kind.ROWS and len(rows) == 1 else None

    def _from_table(self, index: Share) -> Share | None:
        (axis, *_), found = self._axis_argument(1) or (UNKNOWN,), rows_like(index)
        if self.name == "take" or axis == index.axis == 0:
            return found
        # Along any other axis, `gather` gives each sample the table's row that has the sample's number.
        return found.but(axis=axis, clean=False, flat=False) if self.name == "index_select" and axis == 1 else None

    def _per_sample(self, rows: list[Share]) -> Share | None:
        name, is_distance = self.name, self.name in ("pairwise_distance", "cosine_similarity")
        if self.first.kind is not Kind.ROWS or any(share.kind is Kind.SHAPE for share in self.all):
            return None
        if name == "embedding" and (len(self.op.args) > 3 or self.op.kwargs.keys() - {"weight", "padding_idx"}):
            return None  # it may count the batch's tokens, or shrink their rows
        if self.op.name in ("numpy.pad", "torch.embedding") or self.is_broadcast_across_samples():
            return None  # those two mean something else than their namesakes
        if len(rows) > 1 and (not (is_distance or name == "grid_sample") or any(s.widened for s in rows)):
            return None
        axes = self._axis_argument(2) if name in ("normalize", "cosine_similarity") else None
        axes = (-1,) if name in ("pairwise_distance", "layer_norm") else axes
        axes = (literal(self.op.argument(1, "dimension")),) if self.op.name == ".unfold" else axes
        padding = literal(self.op.argument(1, "pad")) if name == "pad" else None
        if type(padding) is tuple and (self.first.axes or self.first.flat):
            axes = (-(len(padding) // 2),)
        return rows_like(*rows).but(flat=is_distance) if self.spares_samples(axes or ()) else None

    def _is_sized_by_values(self) -> bool:
        return self.name == "one_hot" and literal(self.op.argument(1, "num_classes"), -1) == -1

    def _rearranged(self) -> Share | None:
        name, first = self.name, self.first
        given = [literal(each) for each in (*self.op.args[1:], *self.op.kwargs.values())]
        given = list(given[0]) if given and isinstance(given[0], tuple) else given
        if first.axis is None or UNKNOWN in given:
            return None
        axis: int | None = first.axis
        if name == "unsqueeze" and given:
            axis = first.axis + (0 <= first.from_the_front(given[0], added=1) <= first.axis)
        elif name == "flatten":
            return (
                rows_like(first).but(clean=first.clean and bool(given and given[0]), flat=not (given and given[0]))
                if axis == 0
                else None
            )
        elif name == "squeeze":
            return rows_like(first).but(direct=first.direct, flat=True) if axis == 0 else None
        elif name in ("t", "transpose"):
            if len(given) not in (0, 2):
                return None
            one, other = map(first.from_the_front, given or (0, 1))
            axis = other if first.axis == one else one if first.axis == other else first.axis
        elif name == "permute" and first.axis in given:
            axis = given.index(first.axis)
        else:
            return None
        axis = axis if axis is not None and axis >= 0 else None
        return rows_like(first).but(
            axis=axis,
            clean=first.clean and axis == 0,
            widened=name == "unsqueeze" and axis == 0,
            flat=False,
            axes=first.axes and first.axes + (name == "unsqueeze"),
        )

    def _joined(self) -> Share | None:
        first, listed = self.first, self.op.args[0]
        parts = [self.of(item) for each in options(listed) for item in getattr(each, "items", [each])]
        axes = self._axis_argument(1) or (0,)
        if first.axis != 0 or any(part.kind is not Kind.ROWS for part in parts) or UNKNOWN in axes:
            return None
        added = int(self.name == "stack")
        axes = (parts[0].from_the_front(axes[0], added), *axes[1:]) if parts else axes
        if axes[0] < -added and all(part.flat for part in parts):
            return None  # this may be the batch's own axis
        if axes != (0,):
            return rows_like(*parts)
        if self.name == "stack":
            return rows_like(*parts).but(clean=False, axis=1)
        is_counted = isinstance(listed, Object) and listed.exact and all(part.clean for part in parts)
        is_counted = is_counted and self.fields.are_equally_long(listed)
        return rows_like(*parts).but(clean=False, stacked=len(parts) if is_counted else UNCOUNTED)
