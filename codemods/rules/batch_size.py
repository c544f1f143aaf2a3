"""Batch sizes that follow the number of GPUs, and those of a DDP branch that stood beside DataParallel."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace, SetArgument
from codemods.findings import Code
from codemods.index.expectations import environment_variable
from codemods.index.values import Op, Value, is_op, options, origins
from codemods.model.data import Data
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.rules.base import PARALLEL, Proposal, propose

GPU_COUNT_FACTOR = Code(
    "DDP123",
    "gpu-count-factor",
    "warning",
    "A batch size or rate that is multiplied by `device_count()` counts the GPUs that one process can see. "
    "That is not the number that train, on several machines or under a scheduler.",
    "Multiply by the number of processes.",
)
BRANCH_BATCH = Code(
    "DDP124",
    "ddp-branch-batch",
    "warning",
    "The script's DataParallel branch took this as the whole batch, and its DDP branch as one process's part. "
    "The migration keeps the first meaning.",
    "If you launched the DDP branch before, multiply the batch size that you pass by the number of processes.",
)
EVALUATION_BATCH = Code(
    "DDP125",
    "evaluation-on-each-rank",
    "note",
    "Evaluation loaders stay whole, so that every process gets the old figures. Each evaluation batch now has to "
    "fit on one GPU.",
    "Lower the evaluation batch size if it runs out of memory.",
)
CODES = (GPU_COUNT_FACTOR, BRANCH_BATCH, EVALUATION_BATCH)

_DEVICE_COUNT = "torch.cuda.device_count"
_COUNT_KEEPING = ("builtins.max", "builtins.int", "builtins.len", "builtins.list", "builtins.range", "expected")


def _is_gpu_count(value: Value) -> bool:
    found = origins(value, stop=lambda each: isinstance(each, Op) and each.name not in _COUNT_KEEPING)
    return any(is_op(each, _DEVICE_COUNT) for each in found)


def _follows_ranks(value: Value) -> bool:
    found = origins(value)
    return any(
        is_op(each, _DEVICE_COUNT, "torch.distributed.get_world_size") or environment_variable(each) for each in found
    )


def batch_sizes(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    data = program.derive(Data)
    sizes = [size for loader in data.training_loaders if (size := loader.argument("batch_size"))]
    rates = [rate for optimizer in program.optimizers if (rate := optimizer.init.argument(1, "lr"))]
    for op in origins(*sizes, *rates) if not program.is_distributed else ():
        for position in (0, 1) if isinstance(op, Op) and op.name == "*" else ():
            assert isinstance(op, Op)
            if _is_gpu_count(op.args[position]) and (written := operand_node(op, position)):
                code = "@get_world_size()"
                code += " if @torch.distributed.is_initialized() else $it" * program.must_work_alone(op.place.statement)
                yield propose(
                    GPU_COUNT_FACTOR,
                    op,
                    "this counts the visible GPUs",
                    Replace(op.place.source, written, code),
                    group=PARALLEL,
                )
    for loader in data.training_loaders:
        size, call = loader.argument("batch_size"), loader.init.node
        if (
            program.is_distributed
            and size is not None
            and data.distributed_samplers(loader)
            and not _follows_ranks(size)
        ):
            if isinstance(call, ast.Call) and loader.written("batch_size"):
                edit = SetArgument(loader.init.place.source, call, "batch_size", "@per_rank($it)", 1)
                yield propose(
                    BRANCH_BATCH,
                    loader.init,
                    "the batch size is divided between the processes",
                    edit,
                    group=PARALLEL,
                    exclusive=True,
                )
            yield propose(BRANCH_BATCH, loader.init, "this batch size is the whole batch, as it was for DataParallel")
    whole = [each for each in program.passes if each.loader not in data.training_loaders and options(each.loader.value)]
    if whole:
        yield propose(EVALUATION_BATCH, whole[0].op, "every process runs this evaluation in full, on its one GPU")
