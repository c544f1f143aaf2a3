"""Whether a model is in training mode when it is called."""

from __future__ import annotations

from codemods.index.values import Op, constant
from codemods.model.parameters import weights_of
from codemods.model.program import Program


def modes(program: Program, forward: Op) -> set[bool]:
    """What `training` may be: as the last switch left it, or one at the end of a loop that has none before the call."""
    weights = weights_of(forward.args[0])
    switches = [op for op in program.trace.named(".eval", ".train") if not weights.isdisjoint(weights_of(op.args[0]))]
    earlier = [op for op in switches if op.time < forward.time]
    found = _sets(earlier[-1]) if earlier else {True}
    for loop in (each for each in forward.place.loops if not earlier or each.start > earlier[-1].time):
        found = found.union(*map(_sets, [op for op in switches if loop.start < op.time < loop.end][-1:]))
    return found


def _sets(switch: Op) -> set[bool]:
    if (given := switch.argument(1, "mode")) is None:
        return {switch.name == ".train"}
    return {bool(known.value)} if (known := constant(given)) else {True, False}
