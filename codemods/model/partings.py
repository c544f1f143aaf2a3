"""Decisions in a program that already uses DDP, which its ranks take from figures of their own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from codemods.index.trace import Exit
from codemods.index.values import Guard, Op, Value, is_op, options
from codemods.model.launch import rank_guards
from codemods.model.local_values import LocalValues
from codemods.model.lone_changes import left_loop, skips_training
from codemods.model.tensor_ops import CLOCKS

_TO_ONE_RANK = ("torch.distributed.reduce", "torch.distributed.gather", "torch.distributed.gather_object")


class Partings(LocalValues):
    @cached_property
    def _sending(self) -> list[Op]:
        return [op for op in self.ranks.collectives if op.name not in _TO_ONE_RANK]

    def plateau_steps(self) -> Iterator[Op]:
        for op in self.trace.named(".step"):
            metric = op.argument(1, "metrics")
            is_plateau = any(is_op(each, "torch.optim.lr_scheduler.ReduceLROnPlateau") for each in options(op.args[0]))
            if is_plateau and metric is not None and self.source(metric):
                yield op

    def jumps(self) -> Iterator[tuple[Exit, Guard]]:
        """Those past a backward pass that one rank may take without the others."""
        for leaving in self.trace.exits:
            place, left = leaving.place, left_loop(leaving)
            if left is None or rank_guards(self.program, place) or not skips_training(self.program, leaving):
                continue
            tests = [g for g in place.guards if g.place.time > left.start and not g.early]
            if guard := next((each for each in tests if self._differs(each.test)), None):
                yield leaving, guard

    def _differs(self, test: Value) -> bool:
        """By a model's results, the samples themselves, or the clock."""
        behind = self.unshared_origins(test)
        return bool(self._source_among(behind)) or any(each in self.shards or is_op(each, *CLOCKS) for each in behind)
