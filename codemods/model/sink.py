"""One use of a value that must come out as it did."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Literal

from codemods.index.values import (
    Op,
    Place,
    Value,
    is_op,
)
from codemods.model.batch_flow import BatchFlow
from codemods.model.shares import Fix, Kind, Problem

GIVEN_GRADIENTS = ("gradient", "grad_tensors")
COUNTS = ("builtins.range", "builtins.filter")


@dataclass(frozen=True)
class Sink:
    """`must_agree`: ranks that differ here, however slightly, hang or drift apart."""

    role: Literal["loss", "exact", "total", "saved", "loop", "path", "state", "effect"]
    user: Op
    value: Value
    node: ast.expr | None
    must_agree: bool = False

    def problem(self, flow: BatchFlow) -> Problem | None:
        share = flow.seen_from(self.user, self.value, self.node)
        if self.role == "total":
            return (
                flow.demand(self.user, self.value, self.node) if share.kind is Kind.SUM and not share.problem else None
            )
        if share.problem or self.role == "effect":
            return share.problem
        if self.role == "loss":
            if share.kind is Kind.SUM:
                return Problem(self.user, Fix.TIMES, self.value, self.node)
            if share.drawn and not share.is_local:
                return Problem(share.drawn, Fix.SHARE, share.drawn)
            # A backward pass from a wrapper's own loss ran on one GPU only, or with weights for the replicas.
            is_one_loss = (
                share.direct and len(self.user.args) == 1 and self.user.kwargs.keys().isdisjoint(GIVEN_GRADIENTS)
            )
            return (
                None if not share.is_local or share.kind is Kind.MEAN or is_one_loss else Problem(self.user, Fix.GATHER)
            )
        is_counted = self.role == "loop" and is_op(self.value, *COUNTS)
        if share.drawn and (is_counted or (self.role == "state" and not (self.must_agree and self.node))):
            return Problem(share.drawn, Fix.SHARE, share.drawn)
        if self.role == "loop":
            return Problem(self.user, Fix.GATHER) if share.is_local else None
        if share.direct and self.role in ("exact", "state"):
            return Problem(self.user, Fix.MEAN, self.value, self.node)
        return flow.demand(self.user, self.value, self.node)


def user_of(node: ast.AST, place: Place, value: Value) -> Op:
    return Op("sink", (value,), {}, node, place, max(place.time, getattr(value, "time", 0)) + 1)
