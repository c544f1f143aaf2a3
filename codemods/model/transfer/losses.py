"""torch's losses, and layers outside any wrapper."""

from __future__ import annotations

from collections.abc import Mapping

from codemods.index.outline import assigned_slots
from codemods.index.values import Op, Value, is_op, is_wrapper, options
from codemods.model import tensor_ops as table
from codemods.model.parameters import weights_of
from codemods.model.shares import SAME, Fix, Kind, Share, rows_like
from codemods.model.transfer.operands import UNKNOWN, Operands, literal

_COUNTS_SAMPLES = ("track_running_stats", "scale_grad_by_freq", "max_norm")
_DIVIDE_BY_WEIGHTS = ("mse_loss", "l1_loss")
# Layers that work along the axis which their first argument names, with its default. None is softmax's.
_ALONG_DIM = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Softmin")),
    **{"GLU": -1, "CosineSimilarity": 1, "Flatten": 1, "Unflatten": 1},
}


def _counts_samples(layer: Op) -> bool:
    is_by_position = layer.name.startswith(("torch.nn.InstanceNorm", "torch.nn.Embedding")) and len(layer.args) > 3
    return is_by_position or any(literal(layer.kwargs.get(key)) for key in _COUNTS_SAMPLES)


def _rests_in_evaluation(name: str, layer: Value) -> bool:
    """Of torch's layers that look across samples, only a BatchNorm with running statistics stops doing so."""
    if type(layer) is Op and "BatchNorm" in name:
        return literal(layer.argument(4, "track_running_stats"), True) is True
    return not name.endswith("Loss") and not table.LOOKS_ACROSS_SAMPLES.match(name)


def _keeps_samples_apart(model: Value) -> bool:
    """Whether a model is wrapped, or is made of torch layers of which none looks at the whole batch."""
    names = [getattr(each, "name", "") for each in weights_of(model)]
    return is_wrapper(model) or all(
        name.startswith("torch.nn.") and not table.LOOKS_ACROSS_SAMPLES.match(name) for name in names
    )


class Losses(Operands):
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
                UNKNOWN
                if UNKNOWN in (reduces, averages)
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
            or ("argin" in name and name not in ("SoftMarginLoss", "soft_margin_loss"))
            or "mbedding" in name
        )
        if (
            "**" in settings
            or reduction is UNKNOWN
            or (name in _DIVIDE_BY_WEIGHTS and literal(settings.get("weight")) is not None)
            or f"#{int(takes_more) + ('triplet' in name)}" in settings
            or len({s.axis for s in rows}) > 1
            or (reduction == "batchmean" and any(share.axis != 0 for share in rows))
            or (name in table.BROADCASTING_LOSSES and self.is_broadcast_across_samples())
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
            weighted = literal(settings.get("weight") or settings.get("#0")) is not None or self._is_reweighed()
            if weighted or ragged or "ignore_index" in settings or self.ignores_targets:
                return self.needs(Fix.WEIGH_CLASSES)
        elif ragged:
            counted = self.shares.get(int(self.op.name == "call"), SAME)  # the helper counts the output's elements
            return self.needs(Fix.WEIGH_LOSS) if reduction == "mean" and counted.ragged else None
        return Share(Kind.MEAN)

    def _is_reweighed(self) -> bool:
        """Its slot has only the last `weight` that a criterion is given, which may be `None`."""
        return self.op.name == "call" and "weight" in assigned_slots(self.op.args[0], {})

    def _layer(self) -> Share | None:
        """A call of a module that we cannot look into, outside any wrapper."""
        layer, rows = self.op.args[0], [share for share in self.all if share.kind is Kind.ROWS]
        while isinstance(layer, Op) and layer.name in ("attr", "item"):
            layer = layer.args[0]
        name = getattr(layer, "name", None) or getattr(layer, "kind", "")
        if isinstance(layer, Op) and name == "copy.deepcopy" and all(map(_keeps_samples_apart, options(layer.args[0]))):
            return rows_like(*rows).but(field=1, flat=False) if all(share.axis == 0 for share in rows) else None
        if any(share.axis != 0 for share in rows) or (len(rows) > 1 and self.is_broadcast_across_samples()):
            return None
        is_plain = name.startswith("torch.nn.") and not table.LOOKS_ACROSS_SAMPLES.match(name)
        if isinstance(layer, Op) and _counts_samples(layer):
            is_plain = False
        if (kind := name.removeprefix("torch.nn.")) in _ALONG_DIM and isinstance(layer, Op):
            axis = literal(layer.argument(0, "start_dim" if kind == "Flatten" else "dim"), _ALONG_DIM[kind])
            self.first = rows[0] if rows else self.first
            is_plain = self.spares_samples(self.softmax_axes() if axis is None else (axis,))
        if (
            is_plain
            or (name.startswith("torchvision.models.vgg") and "_bn" not in name)
            or (self.is_frozen(self.op) and _rests_in_evaluation(name, layer))
        ):
            return rows_like(*rows).but(field=int(not is_plain), flat=False)
        return None
