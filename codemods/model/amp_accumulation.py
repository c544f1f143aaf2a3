"""apex sets earlier gradients aside during a backward pass, where DDP cannot see them, and adds them afterwards."""

from __future__ import annotations

from codemods.index.names import DDP
from codemods.index.values import Op, key_of
from codemods.model.program import Program
from codemods.model.ranks import setting


def unsynchronised_stashes(program: Program) -> list[Op]:
    """The first use of `no_sync`, unless `delay_unscale` leaves the gradients in their place."""
    trace = program.trace
    stashes = any(not setting(op, "delay_unscale", 4) for op in trace.named("apex.amp.scale_loss"))
    if not stashes or not any(wrap.kind == DDP for wrap in program.wraps):
        return []
    return [op for op in trace.named(".no_sync", "attr") if op.name != "attr" or key_of(op) == "no_sync"][:1]
