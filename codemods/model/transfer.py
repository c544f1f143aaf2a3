"""The share of an operation's result, from the shares of its operands.

Whatever is not known to keep samples apart is taken to need the whole batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from codemods.index.memory import NONE
from codemods.index.values import Const, Object, Op, Value, constant, is_op, key_of, options
from codemods.model import tensor_ops as table
from codemods.model.facts import is_wrapper
from codemods.model.parameters import weights_of
from codemods.model.shares import SAME, UNCOUNTED, ZERO, Fix, Kind, Problem, Share, operand_node, rows_like, same_as

_SCALARS = {Kind.SUM: Fix.SUM, Kind.MEAN: Fix.MEAN, Kind.SIZE: Fix.SIZE}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "true_divide": "/"}
_PRODUCTS = {(Kind.MEAN, Kind.SIZE): Kind.SUM, (Kind.SIZE, Kind.MEAN): Kind.SUM}
_QUOTIENTS = {(Kind.SUM, Kind.SIZE): Kind.MEAN, (Kind.SIZE, Kind.SIZE): Kind.SAME}
_UNKNOWN = object()


def literal(value: Value | None, default: Any = None) -> Any:
    if value is None:
        return default
    if isinstance(value, Object) and value.kind in ("tuple", "list") and value.exact:
        return tuple(literal(item) for item in value.items)
    return known.value if (known := constant(value)) else _UNKNOWN


def _keeps_samples_apart(model: Value) -> bool:
    """Whether a model is wrapped, or is made of torch layers of which none looks at the whole batch."""
    names = [getattr(each, "name", "") for each in weights_of(model)]
    return is_wrapper(model) or all(
        name.startswith("torch.nn.") and not table.LOOKS_ACROSS_SAMPLES.match(name) for name in names
    )


@dataclass
class Operation:
    """`shares` has each operand's share under its position or keyword, and `of` looks inside containers."""

    op: Op
    shares: Mapping[int | str, Share]
    of: Any
    ignores_targets: bool  # the program marks targets with -100, which cross entropy skips
    is_frozen: Any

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

    def reduce_scalar(self, *kinds: Kind) -> Share | None:
        """Ask for the old value of the first operand that is a per-rank sum, mean or size."""
        for kind in kinds or _SCALARS:
            for position, share in self.shares.items():
                if share.kind is kind:
                    return self.needs(_SCALARS[kind], position)
        return None

    def result(self) -> Share:
        op, name = self.op, self.name
        if name in table.STRUCTURAL or (op.name == "attr" and key_of(op) in table.STRUCTURAL_ATTRIBUTES):
            return SAME
        if name in table.FACTORIES and (made := self._factory()):
            return made
        if not any(share.is_local for share in self.all):
            return self._from_same()
        if any(isinstance(each, Const) and isinstance(each.value, str) for each in op.args) and name in ("==", "!="):
            return SAME  # a key of the batch
        if drawn := next((share.drawn for share in self.all if share.drawn and share.kind is Kind.SAME), None):
            return Share(problem=Problem(drawn, Fix.SHARE, drawn))
        if (sized := next((s for s in self.all if s.kind is Kind.WHOLE), None)) is not None:
            return Share(problem=sized.global_size) if sized.global_size else self.whole_batch()
        if not any(share.kind in (Kind.ROWS, Kind.SHAPE) for share in self.all):
            return self._scalars()
        if any(share.positions for share in self.all) and name not in table.NEUTRAL and op.name != "item":
            return self.whole_batch()
        if any(share.scaled for share in self.all) and name not in table.NEUTRAL and op.name != "attr":
            return rows_like(*self.all) if name == "sign" else self.whole_batch()
        return self._rows() or self.whole_batch()

    def _from_same(self) -> Share:
        result, name = same_as(*self.all), self.name
        if self.first.kind is Kind.WHOLE and (name in ("size", "len", "numel") or key_of(self.op) == "shape"):
            is_other_axis = literal(self.op.argument(1, "dim"), 0) != 0 and name == "size"
            return SAME if is_other_axis else Share(global_size=Problem(self.op, Fix.GATHER))
        is_total = name in table.REDUCING and len(self.all) == 1
        if result.kind is Kind.WHOLE and (is_total or self._loss_settings() is not None or name == "item"):
            return Share(rough=result.rough, drawn=result.drawn)
        if name in table.NEUTRAL or (name in ("attr", "item") and self.first.global_size):
            return self.first if len(self.all) == 1 or self.first.global_size else result
        sizes = [share.global_size for share in self.all if share.kind is Kind.SAME and share.global_size]
        if sizes and name in ("+", "-", "*", "//"):
            return result.but(global_size=result.global_size or sizes[0])
        if sizes and name in ("arange", "eye", "randperm", "range", "expand", "repeat"):
            return result.but(kind=Kind.WHOLE, global_size=None)
        return (
            ZERO
            if name in ("+", "*", "/") and self.first.zero and all(s.zero or name != "+" for s in self.all)
            else result
        )

    def _factory(self) -> Share | None:
        """A new tensor has rows if its first dimension is a batch size."""
        op, name = self.op, self.name
        if op.name in (".normal_", ".uniform_"):
            return None
        skip = int(op.name.startswith("."))
        position: int | str = (
            "size" if "size" in op.kwargs else len(op.args) - 1 if name in ("randint", "normal", "uniform") else skip
        )
        size = self.shares.get(position)
        if size is None:
            return SAME if skip else None
        given = op.kwargs[position] if isinstance(position, str) else op.args[position]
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
        return (
            rows_like(size)
            if size.kind is Kind.SHAPE
            else Share(Kind.ROWS, axis=sizes[0], clean=not sizes[0], ragged=size.kind is Kind.SUM)
        )

    def _scalars(self) -> Share:
        op, name = self.op, _ARITHMETIC.get(self.name, self.name)
        local = [share for share in self.all if share.is_local]
        kinds = tuple(share.kind for share in self.all[:2])
        if (
            name in ("expand", "repeat", "view", "reshape", "resize")
            and kinds == (Kind.SAME, Kind.SIZE)
            and len(local) == 1
        ):
            return Share(Kind.ROWS)
        if name == "arange" and all(share.kind is Kind.SIZE for share in local):
            return Share(Kind.ROWS, positions=True)
        is_linear = name in table.NEUTRAL or name in ("sum", "mean", "stack", "cat", "squeeze", "unsqueeze", "view")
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

    def _rows(self) -> Share | None:
        op, name, first = self.op, self.name, self.first
        if op.name in ("attr", "item", "each", "setitem"):
            return getattr(self, f"_{op.name}")()  # type: ignore[no-any-return]
        if first.kind is Kind.SHAPE and name in ("len", "==", "!="):
            return SAME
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
            return rows_like(first)
        if name in table.ELEMENTWISE or (name in ("max", "min") and self.shares.get(1, SAME).kind is Kind.ROWS):
            return self._elementwise()
        if name in table.REDUCING:
            return self._reduced()
        if op.name == "call":
            return self._layer()
        return self._axes()

    def _attr(self) -> Share | None:
        key, first = key_of(self.op), self.first
        if key == "shape":
            return first.but(kind=Kind.SHAPE, field=0)
        if key == "grad":
            return first.but(scaled=True)
        if key == "T":
            return first.but(axis=1 - first.axis, clean=False) if first.axis in (0, 1) else None
        return first if key in ("data", "values", "indices") or first.field else None

    def _each(self) -> Share | None:
        if self.first.kind is Kind.SHAPE:
            return self.first  # `*x.shape`
        return self.first.but(field=0) if self.first.field > 1 else None

    def _item(self) -> Share | None:
        first, key, index = self.first, self.op.args[1], self.shares[1]
        known = literal(key)
        if first.kind is Kind.SHAPE:
            if is_op(key, "slice"):
                return first if literal(key.args[0]) in (None, 0) else SAME  # type: ignore[attr-defined]
            return None if first.axis is None or known is _UNKNOWN else self._count() if known == first.axis else SAME
        if first.kind is not Kind.ROWS:  # a table that each sample looks into
            return rows_like(index) if not first.is_local and not index.positions else None
        if "unpacked" in self.op.kwargs:
            return first.but(field=0)  # nobody unpacks a batch into its samples
        if isinstance(known, str) or (
            first.field
            and not index.is_local
            and not isinstance(key, Object)
            and not is_op(key, "slice")
            and key is not NONE
        ):
            return first.but(field=int(isinstance(known, str)))
        if is_op(key, "slice") and first.field > 1 and not index.is_local:
            return first if not is_op(self.op.args[0], "each") or "unpacked" in self.op.kwargs else None
        return self._indexed(key)

    def _indexed(self, key: Value) -> Share | None:
        first = self.first
        keys = key.items if isinstance(key, Object) and key.kind == "tuple" else [key]
        shares = [self.of(each) for each in keys]
        if first.axis != 0 or not keys:
            return None
        lead, rest = keys[0], shares[1:]
        if shares[0].positions:
            return rows_like(first).but(flat=True) if rest else None
        if shares[0].kind is Kind.ROWS:
            return first.but(ragged=True, clean=False, field=0, direct=False, flat=True)
        if any(share.is_local for share in rest):
            return None
        if lead is NONE:
            return rows_like(first).but(axis=1, clean=False)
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
        if is_op(lead, "slice") and first.stacked and shares[0].kind is Kind.SIZE:
            return rows_like(first).but(stacked=0, clean=True)
        return None

    def _setitem(self) -> Share | None:
        is_whole = self.op.args[1] is NONE
        if self.first.kind is not Kind.ROWS or (not is_whole and self._indexed(self.op.args[1]) is None):
            return None
        return self.reduce_scalar() or rows_like(self.first)

    def _count(self) -> Share:
        return Share(Kind.SUM if self.first.ragged and (not self.first.clean or self.of.uneven) else Kind.SIZE)

    def _size(self) -> Share | None:
        axis = literal(self.op.argument(1, "dim"))
        if self.name == "size":
            if axis is None:
                return self.first.but(kind=Kind.SHAPE, field=0)
            return (
                None
                if self.first.axis is None or axis is _UNKNOWN
                else self._count()
                if axis == self.first.axis
                else SAME
            )
        if self.name == "len":
            return self._count() if self.first.axis == 0 else None
        return Share(Kind.SUM if self.first.ragged else Kind.SIZE)

    def _reshaped(self) -> Share | None:
        first, given = self.first, self.op.argument(1, "shape")
        if given is None or first.kind is not Kind.ROWS:
            return rows_like(*self.all) if self.shares.get(1, SAME).kind is Kind.SHAPE else None
        lead = given.items[0] if isinstance(given, Object) and given.items else given
        size = self.of(lead) if lead is not given else self.shares.get(1, SAME)
        if self.name in ("split", "chunk", "narrow"):
            is_undone = size.kind is Kind.SIZE or self.name == "chunk"
            return rows_like(first).but(stacked=0, clean=True, field=2) if is_undone else self._axes()
        if first.axis != 0:
            return rows_like(first).but(axis=None, clean=False) if not size.is_local else None
        if size.global_size and size.global_size.fix is Fix.PER_RANK and lead is given:
            return self.needs(Fix.PER_RANK, 1)
        if any(share.is_local for share in self.all[2:]):
            return None
        if size.kind in (Kind.SIZE, Kind.SHAPE, Kind.SUM):
            return rows_like(first).but(
                clean=first.clean and not is_op(lead, "*"),
                flat=len(self.all) == 2 and size.kind is not Kind.SHAPE and lead is given,
            )
        if self.name in ("repeat", "expand"):
            return rows_like(first) if literal(lead) in (1, -1) else None
        # Flattening keeps each sample's elements together. Any other shape mixes them.
        return rows_like(first).but(
            clean=False,
            stacked=first.stacked and UNCOUNTED,
            axis=0 if literal(lead) == -1 else None,
            flat=len(self.all) == 2 and lead is given,
            widened=len(self.op.args) == 3 and literal(self.op.args[2]) == 1,
        )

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
        if is_pairwise or (any(share.widened for share in rows) and any(share.flat for share in rows)):
            return None
        is_linear = _ARITHMETIC.get(self.name, self.name) in ("+", "-", "*", "/") and all(
            share.direct for share in rows
        )
        return rows_like(*rows).but(direct=is_linear, widened=all(share.widened for share in rows))

    def _axis_argument(self, position: int) -> tuple[Any, ...] | None:
        given = literal(self.op.argument(position, "dim") or self.op.kwargs.get("axis"))
        return None if given is None else given if isinstance(given, tuple) else (given,)

    def _spares_samples(self, axes: tuple[Any, ...]) -> bool:
        """A negative axis lies behind the batch's, unless there may be no other."""
        axis = self.first.axis
        return axis == 0 and all(
            isinstance(each, int) and (each > 0 or (each < 0 and not self.first.flat)) for each in axes
        )

    def _reduced(self) -> Share | None:
        first, name = self.first, self.name
        if first.kind is not Kind.ROWS:
            return None
        if self.op.name == "builtins.sum":  # of a list of tensors, or of one tensor's rows
            return rows_like(first).but(direct=first.direct) if isinstance(self.op.args[0], Object) else Share(Kind.SUM)
        axes = self._axis_argument(table.REDUCING[name])
        if axes is not None and self._spares_samples(axes):
            kept = literal(self.op.kwargs.get("keepdim") or self.op.argument(table.REDUCING[name] + 1), False)
            return rows_like(first).but(field=int(name in ("max", "min", "median")), flat=kept is not True)
        if name not in ("sum", "mean") or (axes is not None and (_UNKNOWN in axes or first.axis is None)):
            return None
        if axes is not None and first.axis not in axes:
            return rows_like(first).but(axis=0, clean=True) if axes == (0,) and first.axis == 1 else None
        if name == "sum":
            return Share(Kind.SUM)
        if not first.ragged:
            return Share(Kind.MEAN)
        return self.needs(Fix.WEIGH_MEAN, 0) if axes is None and self.op.name in (".mean", "torch.mean") else None

    def _axes(self) -> Share | None:
        name, first = self.name, self.first
        rows = [share for share in self.all if share.kind is Kind.ROWS]
        if not rows:
            return None
        aligned = all(share.axis == 0 for share in rows)
        if name in table.PER_SAMPLE:
            axes = self._axis_argument(2) if name in ("normalize", "cosine_similarity") else None
            only_first = len(rows) == 1 or name in ("bmm", "pairwise_distance", "cosine_similarity", "grid_sample")
            is_fine = first.kind is Kind.ROWS and aligned and only_first and self._spares_samples(axes or ())
            return (
                rows_like(*rows).but(flat=name in ("pairwise_distance", "cosine_similarity"))
                if is_fine and not (len(rows) > 1 and any(s.widened for s in rows))
                else None
            )
        if name in ("@", "matmul", "mm"):
            return rows_like(first) if rows == [first] and aligned and self.shares[1].kind is not Kind.ROWS else None
        if name in ("gather", "index_select", "take") and not first.is_local:
            return rows_like(*rows)
        if name in table.ALONG_AXIS:
            axes = self._axis_argument(table.ALONG_AXIS[name]) or ((-1,) if "soft" in name else (0,))
            is_many = name in ("topk", "sort", "chunk", "split", "unbind")
            is_fine = aligned and first.kind is Kind.ROWS and self._spares_samples(axes)
            return rows_like(*rows).but(field=2 * is_many) if is_fine else None
        if name in ("cat", "concat", "stack"):
            return self._joined()
        if name == "masked_select":
            return rows_like(*rows).but(ragged=True, clean=False)
        if name in ("items", "values", "get", "tuple", "list") and first.field:
            return first.but(field=2)
        return self._rearranged() if first.kind is Kind.ROWS and len(rows) == 1 else None

    def _rearranged(self) -> Share | None:
        name, first = self.name, self.first
        given = [literal(each) for each in (*self.op.args[1:], *self.op.kwargs.values())]
        given = list(given[0]) if given and isinstance(given[0], tuple) else given
        if first.axis is None or _UNKNOWN in given:
            return None
        axis: int | None = first.axis
        if name == "unsqueeze" and given:
            axis = first.axis + (0 <= given[0] <= first.axis)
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
            one, other = given or (0, 1)
            axis = other if first.axis == one else one if first.axis == other else first.axis
        elif name == "permute" and first.axis in given:
            axis = given.index(first.axis)
        else:
            return None
        axis = axis if axis is not None and axis >= 0 else None
        return rows_like(first).but(
            axis=axis, clean=first.clean and axis == 0, widened=name == "unsqueeze" and axis == 0, flat=False
        )

    def _joined(self) -> Share | None:
        first, listed = self.first, self.op.args[0]
        parts = [self.of(item) for each in options(listed) for item in getattr(each, "items", [each])]
        axes = self._axis_argument(1) or (0,)
        if first.axis != 0 or any(part.kind is not Kind.ROWS for part in parts) or _UNKNOWN in axes:
            return None
        if axes != (0,):
            return rows_like(*parts)
        if self.name == "stack":
            return rows_like(*parts).but(clean=False, axis=1)
        is_counted = isinstance(listed, Object) and listed.exact and all(part.clean for part in parts)
        return rows_like(*parts).but(clean=False, stacked=len(parts) if is_counted else UNCOUNTED)

    def _loss_settings(self) -> tuple[str, Mapping[str, Value]] | None:
        """A torch loss's name, and its options by keyword."""
        op = self.op
        made, offset = (op.args[0], 0) if op.name == "call" else (op, 2)
        if not isinstance(made, Op) or not made.name.startswith("torch.nn."):
            return None
        name = made.name.rpartition(".")[2]
        if name not in table.ELEMENT_LOSSES and name not in table.CLASS_LOSSES:
            return None
        extra = {f"#{index}": each for index, each in enumerate(made.args[offset:])}
        assigned = {
            key: each
            for key in ("weight", "ignore_index", "reduction")
            if (each := made.slots.get(key)) and not is_op(each, "attr")
        }
        return name, {**made.kwargs, **extra, **assigned}

    def _loss(self, name: str, settings: Mapping[str, Value]) -> Share | None:
        rows = [share for share in self.all if share.kind is Kind.ROWS]
        reduction = literal(settings.get("reduction"), "mean")
        if literal(settings.get("size_average")) is not None or literal(settings.get("reduce")) is not None:
            reduces, averages = (literal(settings.get(key), True) for key in ("reduce", "size_average"))
            reduction = (
                _UNKNOWN
                if _UNKNOWN in (reduces, averages)
                else "none"
                if reduces is False
                else "sum"
                if averages is False
                else "mean"
            )
        takes_more = (
            name in table.CLASS_LOSSES
            or "cross_entropy" in name
            or "BCE" in name
            or "argin" in name
            or "mbedding" in name
        )
        if (
            "**" in settings
            or reduction is _UNKNOWN
            or f"#{int(takes_more) + ('triplet' in name)}" in settings
            or len({s.axis for s in rows}) > 1
        ):
            return None
        if reduction == "none":
            return rows_like(*rows).but(
                flat=name in table.CLASS_LOSSES
                or (takes_more and "BCE" not in name and "binary" not in name)
                or all(s.flat for s in rows)
            )
        if reduction == "sum":
            return Share(Kind.SUM)
        ragged = any(share.ragged for share in rows)
        if name in table.CLASS_LOSSES:
            weighted = literal(settings.get("weight") or settings.get("#0")) is not None
            if weighted or ragged or "ignore_index" in settings or self.ignores_targets:
                return self.needs(Fix.WEIGH_CLASSES)
        elif ragged:
            return self.needs(Fix.WEIGH_LOSS) if reduction == "mean" else None
        return Share(Kind.MEAN)

    def _layer(self) -> Share | None:
        """A call of a module that we cannot look into, outside any wrapper."""
        layer, rows = self.op.args[0], [share for share in self.all if share.kind is Kind.ROWS]
        while isinstance(layer, Op) and layer.name in ("attr", "item"):
            layer = layer.args[0]
        name = getattr(layer, "name", None) or getattr(layer, "kind", "")
        if isinstance(layer, Op) and name == "copy.deepcopy" and all(map(_keeps_samples_apart, options(layer.args[0]))):
            return rows_like(*rows).but(field=1, flat=False) if all(share.axis == 0 for share in rows) else None
        if any(share.axis != 0 for share in rows):
            return None
        is_plain = name.startswith("torch.nn.") and not table.LOOKS_ACROSS_SAMPLES.match(name)
        if name.startswith("torch.nn.") and "Softmax" in name and isinstance(layer, Op):
            is_plain = literal(layer.argument(0, "dim")) not in (0, _UNKNOWN)
        if (
            is_plain
            or (name.startswith("torchvision.models.vgg") and "_bn" not in name)
            or (self.is_frozen(self.op) and not name.endswith("Loss"))
        ):
            return rows_like(*rows).but(field=int(not is_plain), flat=False)
        return None
