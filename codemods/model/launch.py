"""How a program starts its processes."""

from __future__ import annotations

import ast

from codemods.index.expectations import under_torchrun
from codemods.model.program import Program


def dormant_branches(program: Program) -> dict[ast.AST, bool]:
    """The tests that switch on a program's own DDP code, where torchrun does not decide them.

    Such a program has a DataParallel path beside that code. We migrate this path, and take the switch as off.
    """
    if not any(wrap.is_data_parallel for wrap in program.wraps) or not program.trains:
        return {}
    training = {guard for backward in program.backwards for guard in backward.op.place.guards}
    wrapping = {guard for wrap in program.wraps if wrap.is_data_parallel for guard in wrap.place.guards}
    switches: dict[ast.AST, bool] = {}
    for op in [*program.group_starts, *program.trace.named("torch.multiprocessing.spawn")]:
        own = [g for g in op.place.guards if not g.early and under_torchrun(g.test, {}) is None]
        if op.name.endswith("spawn"):
            switches.update({guard.node: not guard.taken for guard in own[-1:]})
        else:
            switches.update({g.node: not g.taken for g in own if g not in training and g not in wrapping})
    return switches
