"""Helpers exchange on the current GPU. A script that starts its own group may choose that later, or never."""

from __future__ import annotations

from codemods.edits import Edit, Insert, Replace, ReplaceStatement, SetArgument, helpers_in
from codemods.helpers import uses_current_gpu
from codemods.index.names import INIT_GROUP
from codemods.index.syntax import statement_of
from codemods.index.values import Op
from codemods.model.placement import Placement
from codemods.model.program import Program
from codemods.model.ranks import Ranks, setting
from codemods.rules.base import Proposal, propose
from codemods.rules.placement import GPU_ZERO, NO_SET_DEVICE, selection_before


def with_own_gpu(program: Program, proposals: list[Proposal]) -> list[Proposal]:
    """NCCL fails or hangs if two ranks exchange on one GPU."""
    starts = program.trace.named(INIT_GROUP)
    if all(setting(op, "backend", 0) == "gloo" for op in starts) or not program.derive(Ranks).are_several:
        return proposals
    if any(each.code is NO_SET_DEVICE and each.edits for each in proposals):
        return proposals
    if not any(_is_early(program, starts[0], edit) for each in proposals for edit in each.edits):
        return proposals
    can_choose = program.leaves_data_parallel or program.derive(Ranks).come_from_torchrun
    edits = [selection_before(program, op) for op in starts] if can_choose else []
    message = "the helpers that the rewrite adds would use GPU 0 in every process"
    choice = propose(NO_SET_DEVICE, starts[0], message, *edits)
    return [*(each for each in proposals if each.code is not GPU_ZERO), choice]


def _is_early(program: Program, start: Op, edit: Edit) -> bool:
    if not isinstance(edit, Replace | SetArgument | Insert | ReplaceStatement):
        return False
    trace, chosen_at = program.trace, program.derive(Placement).chosen_at
    runs = (run for run in trace.runs.get(statement_of(edit.source, edit.node), ()) if not run.dormant)
    times = (trace.end_of(run) if type(edit) is Insert and edit.after else run.time for run in runs)
    is_between = any(start.time <= time < chosen_at for time in times)
    return is_between and any(map(uses_current_gpu, helpers_in(edit)))
