"""Where a model's results decide what it trains on, all ranks go by rank 0's."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.index.syntax import argument_node
from codemods.index.values import Op, inputs, without_grad
from codemods.model.batch_flow import unchanged_flow
from codemods.model.exactness import Exactness
from codemods.model.launch import all_ranks_meet
from codemods.model.program import Program
from codemods.model.self_training import SelfTraining
from codemods.model.surveys import chosen_subsets
from codemods.rules.base import PARALLEL, Proposal, propose
from codemods.rules.sampler import UNSHARDED
from codemods.rules.whole_batch import SHARED_DECISION


def subsets(program: Program) -> Iterator[Proposal]:
    for op in chosen_subsets(program) if program.leaves_data_parallel else ():
        if (written := argument_node(op.node, 1, "indices")) and all_ranks_meet(program, op.place):
            edit = Replace(op.place.source, written, "@chosen_by_rank_zero($it)")
            yield propose(UNSHARDED, op, "all processes must share out the same samples", edit, group=PARALLEL)


def deciding_results(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel or program.is_resumed:
        return
    joined = program.forwards if program.derive(Exactness).whole_batch else ()
    for call in (each for each in program.derive(SelfTraining).deciding_calls if each not in joined):
        running = [program, *(each for each in program.others_at(call.place.statement) if each.runs_on_ranks)]
        message = "each process gets its own result here, and that decides the training data"
        if isinstance(call.node, ast.Call) and all(_may_be_replaced(each, call) for each in running):
            edit = Replace(call.place.source, call.node, "@result_on_rank_zero($it)")
            yield propose(SHARED_DECISION, call, message, edit, group=PARALLEL)
        else:
            yield propose(SHARED_DECISION, call, message)


def _may_be_replaced(program: Program, call: Op) -> bool:
    """Whether all ranks make every run of a call, on the same samples, and take no gradient through it."""
    if program.is_distributed:
        return False  # its own DDP code may shard an evaluation
    flow, runs = program.derive(unchanged_flow), program.trace.by_node.get(call.node, [])
    ends = {op: program.trace.end_of(op.place) for op in runs if not without_grad(op.place)}
    inside = (each for op, end in ends.items() for each in program.trace.between(op.time - 1, end))
    is_sharded = any(flow.of(each).is_local for op in runs for each in inputs(op))
    return (
        not is_sharded
        and program.gradient_path.isdisjoint(inside)
        and all(all_ranks_meet(program, op.place) for op in runs)
    )
