"""Calls of torchvision and einops that work on each sample. Any other needs the whole batch."""

from __future__ import annotations

import re

from codemods.index.values import Op, Value, members, options
from codemods.model.shares import Kind, Share, rows_like
from codemods.model.transfer.operands import Operands, literal

# A random transform draws once for the whole batch, and so is not among them.
_TRANSFORMS = re.compile(
    r"torchvision\.transforms\.(v2\.)?(Normalize|Resize|CenterCrop|functional\.(normalize|resize|center_crop|hflip))$"
)
_COMPOSE = ("torchvision.transforms.Compose", "torchvision.transforms.v2.Compose")
_EINOPS = ("einops.rearrange", "einops.repeat", "einops.reduce")
_AXIS = re.compile(r"\([^)]*\)|[^\s()]+")


class Libraries(Operands):
    def _by_library(self) -> Share | None:
        at = int(self.op.name == "call")
        given, others = self.shares.get(at), [share for key, share in self.shares.items() if key != at]
        if given is None or given.kind is not Kind.ROWS or given.axis != 0:
            return None
        if any(share.is_local or share.global_size or share.drawn for share in others):
            return None
        if self.op.name in _EINOPS:
            return self._einops(given)
        is_plain = all(map(_is_plain_transform, options(self.op.args[0]) if at else [self.op]))
        return rows_like(given).but(flat=False) if is_plain else None

    def _einops(self, given: Share) -> Share | None:
        """Where both sides of the pattern begin with the batch's axis, and no axis of size 1 may broadcast it."""
        pattern = literal(self.op.argument(1, "pattern"))
        before, _, after = (_AXIS.findall(side) for side in (pattern if type(pattern) is str else "").partition("->"))
        if not before or before[:1] != after[:1] or not before[0].isidentifier() or before[0] in self.op.kwargs:
            return None
        if not {"1", "()"}.isdisjoint(after) or (self.op.name == "einops.repeat" and len(before) == 1):
            return None
        axes = 0 if "..." in after else len(after)
        return rows_like(given).but(axes=axes, flat=len([each for each in after if each != "..."]) == 1)


def _is_plain_transform(value: Value) -> bool:
    if type(value) is not Op:
        return False
    if value.name not in _COMPOSE:
        return bool(_TRANSFORMS.match(value.name))
    lists = options(value.argument(0, "transforms"))
    steps = [each for each in members(lists, depth=1) if each not in lists]
    return bool(steps) and all(map(_is_plain_transform, steps))
