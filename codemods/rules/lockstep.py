"""The ranks of a program that already uses DDP must do the same things, and know the same figures."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import cast

from codemods.edits import Edit, Replace
from codemods.findings import Code
from codemods.index.values import Const, Object, Op, Value, inputs, options, origins, without_grad
from codemods.model.collective_calls import lone_meetings
from codemods.model.facts import wrapper_call
from codemods.model.launch import rank_guards
from codemods.model.leaks import leak
from codemods.model.local_values import LocalValues
from codemods.model.lone_changes import lone_changes
from codemods.model.partings import Partings, catchers
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.reducer import reducers
from codemods.rules.base import At, Proposal, propose

LONE_COLLECTIVE = Code(
    "DDP330",
    "collective-on-one-rank",
    "warning",
    "A collective returns only when every process has called it. The others never do, or answer with their next one, "
    "so the job hangs or mixes up the data. DDP's constructor, a backward pass through it, `new_group` and "
    "`consolidate_state_dict` are collectives too.",
    "Call it on every rank, outside the test of the rank.",
)
LONE_FORWARD = Code(
    "DDP331",
    "forward-on-one-rank",
    "warning",
    "When a model has buffers, as BatchNorm does, the wrapper's forward pass begins by broadcasting them, even under "
    "`no_grad`. On one rank alone it hangs.",
    "Evaluate with `model.module`.",
)
PARTING = Code(
    "DDP332",
    "ranks-decide-apart",
    "warning",
    "Each process has its own samples, loss, scores and clock. When one stops or skips a step and the others go on, "
    "they wait for it for ever. When one changes its rate, its model or its loss, the models drift apart.",
    "Reduce the figure over the ranks first, or broadcast rank 0's decision.",
)
SHORT_MEAN = Code(
    "DDP333",
    "shard-total-over-whole-length",
    "warning",
    "A process sees one shard, but `len(dataset)` counts them all. With four GPUs the loss and the accuracy come out "
    "at a quarter of the truth.",
    "Add the total up with `all_reduce` first, or divide by the number of samples that this process saw.",
)
UNREDUCED = Code(
    "DDP334",
    "evaluation-not-reduced",
    "warning",
    "With a `DistributedSampler` each process evaluates only its part of the data. Unless the parts are added up, the "
    "score is that of one part, and changes with the number of GPUs.",
    "Reduce the totals and the counts over the ranks, or evaluate without the sampler.",
)
PADDED = Code(
    "DDP335",
    "evaluation-padded",
    "note",
    "A `DistributedSampler` makes the shards equal by repeating or dropping a few samples, so the score varies a "
    "little with the number of GPUs.",
    "For figures that you publish, evaluate without the sampler.",
)
CODES = (LONE_COLLECTIVE, LONE_FORWARD, PARTING, SHORT_MEAN, UNREDUCED, PADDED)
_WHO = {"first": "rank 0 alone gets here", "others": "rank 0 never gets here"}


def lone_collectives(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    sides = {op: ranks.side(op.place) for op in ranks.collectives} if ranks.are_several else {}
    for op, side in sides.items():
        has_partner = any(other.name == op.name and theirs not in (side, "all") for other, theirs in sides.items())
        if side in _WHO and not has_partner and not program.trace.named("torch.distributed.new_*"):
            yield propose(LONE_COLLECTIVE, op, _WHO[side])
        elif not has_partner and (guard := leak(program, op.place)):
            yield propose(LONE_COLLECTIVE, op, f"one side of the `or` at {guard.place} lets rank 0 alone get here")
    for op, side in lone_meetings(program):
        yield propose(LONE_COLLECTIVE, op, f"this waits for all processes, but {_WHO[side]}")


def lone_forwards(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    for reducer in program.derive(reducers):
        sides = {op: ranks.side(op.place) for op in reducer.calls}
        if (
            not reducer.shares_buffers
            or ranks.side(reducer.wrap.place) != "all"
            or {"others", "some"} & {*sides.values()}
        ):
            continue
        broadcasts = True  # only the first pass after one with gradients does
        for op, side in sides.items():
            if side == "first" and broadcasts and op not in program.training_forwards:
                edits = unwrapping(program, op, moves_inputs=bool(reducer.wrap.init.argument(1, "device_ids")))
                yield propose(LONE_FORWARD, op, _WHO[side], *edits)
            elif side == "all":
                broadcasts = not without_grad(op.place)


def unwrapping(program: Program, op: Op, moves_inputs: bool) -> list[Edit]:
    """Calls the model itself where `op` calls its wrapper, but in those runs of the call that train."""
    statement, wrapper = op.place.statement, cast("Object", op.args[0])
    runs = [each for each in program.trace.by_node[op.node] if each.name == "call" and wrapper_call(each.place) is None]
    others = [each for each in runs if each not in program.training_forwards]
    is_lone = all(without_grad(each.place) and rank_guards(program, each.place) for each in others)
    if not isinstance(op.node, ast.Call) or (others != runs and not is_lone):
        return []
    if moves_inputs and not all(_is_on_gpu(program, each) for run in others for each in list(inputs(run))[1:]):
        return []
    is_always_wrapped = all(each.args[0] is wrapper for each in runs) and not program.is_shared(statement)
    is_sure = is_always_wrapped and set(wrapper.place.guards) <= set(op.place.guards)
    callee = op.node.func
    callee = callee.value if isinstance(callee, ast.Attribute) and callee.attr == "forward" else callee
    code = "$it.module" if is_sure else "getattr($it, 'module', $it)"
    return [
        Replace(op.place.source, callee, code if others == runs else f"$it if @torch.is_grad_enabled() else {code}")
    ]


def _is_on_gpu(program: Program, value: Value) -> bool:
    moved = {each for op in program.trace.named(".cuda", ".to") for each in options(op.args[0])}
    return all(isinstance(each, Const) for each in options(value)) or any(
        each in moved or "device" in getattr(each, "kwargs", ()) for each in origins(value, ends=("each",))
    )


def local_figures(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    if not ranks.share_batches or not ranks.wraps or not program.trains:
        return
    partings = Partings(program)
    for op in program.derive(LocalValues).short_means():
        yield propose(SHORT_MEAN, op, "one shard's total is divided by the length of the whole dataset")
    for op in partings.plateau_steps():
        yield propose(PARTING, op, "each process gives the scheduler a figure of its own")
    for rate in partings.own_rates():
        yield propose(PARTING, At(rate.node, rate.place), "each process sets this from a figure of its own")
    for change in lone_changes(program):
        yield propose(PARTING, change, f"rank 0 alone {change.what}")
    for test, message in partings.decisions():
        yield propose(PARTING, At(test.node, test.place), message)
    for block, catcher in catchers(program) if not ranks.average_by_hand else ():
        yield propose(PARTING, At(block.node, block.place), f"{catcher} lets one process skip a step")


def evaluations(program: Program) -> Iterator[Proposal]:
    if not program.derive(Ranks).wraps or not program.trains:
        return
    for walk, is_reduced in program.derive(LocalValues).sharded_evaluations():
        if is_reduced:
            yield propose(PADDED, walk.op, "the shards of this evaluation are padded to one length")
        elif not program.has_ddp_branch:  # which gets its old evaluation back
            yield propose(
                UNREDUCED, walk.op, "each process evaluates a shard, and the results are never brought together"
            )
