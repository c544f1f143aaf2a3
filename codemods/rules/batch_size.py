"""Batch sizes that follow the number of GPUs, and batches that are no longer split between them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.findings import Code
from codemods.index.names import DEVICE_COUNT
from codemods.index.values import Op, all_origins
from codemods.model.data import Data
from codemods.model.exactness import Exactness
from codemods.model.gpu_counts import GpuCounts
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.unsplit_batches import compared_whole
from codemods.rules.base import PARALLEL, Proposal, propose

GPU_COUNT_FACTOR = Code(
    "DDP123",
    "gpu-count-factor",
    "warning",
    "A batch size, rate or loss that is scaled by `device_count()` counts the GPUs that one process can see. "
    "That is not the number that train, on several machines or under a scheduler.",
    "Use the number of processes.",
)
EVALUATION_BATCH = Code(
    "DDP125",
    "evaluation-on-each-rank",
    "note",
    "Evaluation loaders stay whole, so that every process gets the old figures. Each evaluation batch now has to "
    "fit on one GPU.",
    "Lower the evaluation batch size if it runs out of memory.",
)
UNSPLIT_STATISTICS = Code(
    "DDP129",
    "unsplit-batch-norm",
    "note",
    "In training mode, or without running statistics, BatchNorm normalises by the batch. Other code in a model may "
    "compare samples too. Each GPU did so with its part of this batch, and each process now has all of it. The "
    "gradients of training stay the same, but this result and any saved statistics do not, which `verify` reports.",
    "Call `.eval()` first, in the old script too. If that does not help, give it batches of one GPU's size.",
)
CODES = (GPU_COUNT_FACTOR, EVALUATION_BATCH, UNSPLIT_STATISTICS)


def batch_sizes(program: Program) -> Iterator[Proposal]:
    if program.leaves_data_parallel and not program.is_resumed:
        yield from () if program.is_distributed else _gpu_factors(program)
        training = program.derive(Data).training_loaders
        ranks = program.derive(Ranks)
        if whole := [each.op for each in program.passes if each.loader not in training and not ranks.is_sharded(each)]:
            who = "rank 0" if ranks.side(whole[0].place) == "first" else "every process"
            yield propose(EVALUATION_BATCH, whole[0], f"{who} runs this evaluation in full, on its one GPU")
        for op in () if program.derive(Exactness).whole_batch else compared_whole(program):
            yield propose(UNSPLIT_STATISTICS, op, "the model compares samples here, and now sees this batch whole")


def _gpu_factors(program: Program) -> Iterator[Proposal]:
    if not program.trace.named(DEVICE_COUNT):
        return
    counts, wrapping = GpuCounts(program), {guard.test for wrap in program.wraps for guard in wrap.place.guards}
    for op, written in counts.in_calculations():
        alone = " if @torch.distributed.is_initialized() else $it" * program.must_work_alone(op.place.statement)
        yield _recounted(op, written, f"@get_world_size(){alone}")
    for choice in counts.in_tables():
        yield propose(GPU_COUNT_FACTOR, choice, "the number of visible GPUs picks this setting")
    forced = all_origins(wrapping)  # these tests get their own edit
    for op, written in (each for each in counts.in_tests() if each[0] not in forced):
        yield _recounted(op, written, "max($it, @get_world_size())")


def _recounted(op: Op, written: ast.expr | None, code: str) -> Proposal:
    edits = [Replace(op.place.source, written, code)] if written else []
    return propose(GPU_COUNT_FACTOR, op, "this counts the visible GPUs", *edits, group=PARALLEL if edits else "")
