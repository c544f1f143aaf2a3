"""What meant something else while apex kept master weights."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.model.amp_masters import lost_reads, scaled_by_hand, undone_changes, unscaled_beside_masters
from codemods.model.amp_setup import setups
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.base import Proposal, propose


def masters(program: Program) -> Iterator[Proposal]:
    if not program.derive(setups):
        return
    for op in scaled_by_hand(program):
        yield propose(codes.NOT_FOLLOWED, op, "this applies apex's loss scale by hand, and the scaler would do so too")
    for read in lost_reads(program):
        message = "apex left the model's own gradients scaled, and stepped on copies; this now uses the true ones"
        yield propose(codes.CHECK, read, message)
    for backward in unscaled_beside_masters(program):
        message = "apex dropped the gradients of this plain backward pass, or divided them by its scale; now they count"
        yield propose(codes.CHECK, backward, message)
    for op in undone_changes(program):
        yield propose(codes.CHECK, op, "apex's next step overwrote this change with its master weights; now it lasts")
