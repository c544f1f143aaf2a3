"""What is worth knowing about a program that already uses DDP, where its author may well mean it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Code
from codemods.index.names import DISTRIBUTED_SAMPLER
from codemods.index.values import Op, Value, is_op, options, origins
from codemods.model.batch_flow import BatchFlow, unchanged_flow
from codemods.model.data import Data
from codemods.model.effects import Effects
from codemods.model.facts import Loader
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_world_size, numbers_behind, setting
from codemods.model.reducer import reducers
from codemods.model.sharding import Sharding
from codemods.model.shares import Fix, Kind
from codemods.rules.base import Proposal, propose

STEPS = Code(
    "DDP340",
    "steps-per-epoch",
    "note",
    "`batch_size` is what one process loads, and a step takes a batch from each. So N processes make the real batch N "
    "times as large and the epoch N times as short: 51,312 samples at 64 give 801 steps on one GPU, and 200 on four. "
    "With fewer, larger steps the loss after an epoch is higher, and `drop_last` drops up to a batch in each process.",
    "To train as one process did, divide the batch size by the number of processes and keep the rate.",
)
WORKERS = Code(
    "DDP341",
    "workers-restart",
    "note",
    "Every process starts its own loader workers, and starts them again for each epoch. Epochs are shorter under DDP, "
    "so the pause weighs more, most of all under `mp.spawn`, where each worker imports the script afresh.",
    "Divide `num_workers` between the processes. Pass `persistent_workers=True` unless the dataset changes "
    "between epochs.",
)
SCALED_RATE = Code(
    "DDP342",
    "rate-times-world-size",
    "note",
    "DDP averages gradients, so more processes do not call for a higher rate. Only a larger total batch may.",
    "If the total batch is what it was, keep the rate as it was.",
)
LOCAL_LOSS = Code(
    "DDP343",
    "loss-of-one-shard",
    "note",
    "Each process computes the loss of its own samples, and DDP averages the gradients. That equals the loss of the "
    "whole batch only for a plain mean over samples.",
    "Multiply a sum by the number of processes, reduce a count over them, and gather what is compared across samples.",
)
TWO_FORWARDS = Code(
    "DDP344",
    "two-forwards-with-buffers",
    "note",
    "The second forward pass overwrites the buffers that the first one saved for the backward pass. Older releases of "
    "torch, such as 2.4, then raise an error about an in-place operation.",
    "Pass `broadcast_buffers=False`, or join the inputs into one batch.",
)
DOWNLOAD = Code(
    "DDP345",
    "every-rank-downloads",
    "note",
    "If the data is not there yet, all processes download it into one folder at once, and break each other's files.",
    "Download it beforehand, or let rank 0 go first and hold the others at a barrier.",
)
UNSEEN_LOADER = Code(
    "DDP346",
    "unseen-loader",
    "note",
    "The batches come from code that is not among the checked files, and nothing here calls `set_epoch`. Without a "
    "`DistributedSampler` every process reads all the data. With one, every epoch has the same order.",
    "Check the whole project. Call `loader.sampler.set_epoch(epoch)` before each pass.",
)
CODES = (STEPS, WORKERS, SCALED_RATE, LOCAL_LOSS, TWO_FORWARDS, DOWNLOAD, UNSEEN_LOADER)

_PAIRWISE = ("@", "torch.matmul", "torch.mm", ".matmul", ".mm", "torch.cdist")


def loaders(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    if not ranks.share_batches:
        return
    # A file on its own may leave the whole step to code that we do not have.
    passes = ranks.training_passes or [each for each in program.passes if each.op.place.loops and program.trace.is_open]
    for walk in (each for each in passes if ranks.is_sharded(each)):
        loader, size = walk.loader, walk.loader.argument("batch_size")
        is_divided = (
            walk.through or size is None or any(is_op(v, "/", "//") or is_world_size(v) for v in numbers_behind(size))
        )
        if not is_divided and (steps := _steps(program, loader)):
            yield propose(STEPS, loader.init, steps)
        restarts = walk.op.place.loops and setting(loader.init, "persistent_workers") is None
        if restarts and not is_divided and setting(loader.init, "num_workers", 5) not in (None, 0):
            yield propose(WORKERS, loader.init, "each process stops and starts these workers in every epoch")
    if not program.training_passes and ranks.wraps and not program.trace.named(".set_epoch", DISTRIBUTED_SAMPLER):
        walks = [op for op in program.trace.named("each") if op in program.training_inputs and op.place.loops]
        for op in [each for each in walks if _is_unseen(each)][:1]:
            yield propose(UNSEEN_LOADER, op, "we cannot see whether this loader is sharded, and it is told of no epoch")


def _is_unseen(walk: Op) -> bool:
    made = walk.args[0]
    while isinstance(made, Op) and made.name == "item":
        made = made.args[0]
    return isinstance(made, Op) and "." in made.name[1:] and is_opaque(made) and not made.name.startswith("itertools.")


def _steps(program: Program, loader: Loader) -> str | None:
    written = loader.written("batch_size")
    if written is None or not program.derive(Data).distributed_samplers(loader):
        return None
    size = ast.unparse(written) if isinstance(written, (ast.Name, ast.Attribute, ast.Constant)) else "batch_size"
    rounded = {True: ", rounded down by `drop_last`", ...: ""}.get(setting(loader.init, "drop_last", 8), ", rounded up")
    return (
        f"with N processes a step takes N * {size} samples, and an epoch has len(dataset) / N / {size} steps{rounded}"
    )


def training(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    if not ranks.share_batches or not ranks.wraps or not program.trains:
        return
    for op in program.derive(Sharding).scaled_rates():
        yield propose(SCALED_RATE, op, "the learning rate grows with the number of processes")
    for each in program.derive(reducers):
        if each.shares_buffers and each.use.runs_twice:
            yield propose(TWO_FORWARDS, each.wrap, "this model has buffers, and runs twice before one backward pass")
    waits = program.trace.named("torch.distributed.barrier", "helper.main_process_first")
    for op in program.derive(Effects).downloads if not waits else ():
        if setting(op, "download") is True and ranks.side(op.place) == "all":
            yield propose(DOWNLOAD, op, "every process downloads this")
    yield from _losses(program)


def _losses(program: Program) -> Iterator[Proposal]:
    flow, ranks = program.derive(unchanged_flow), program.derive(Ranks)
    sent = {each for op in ranks.collectives for given in op.args for each in options(given)}
    for backward in program.backwards if any(map(ranks.is_sharded, program.training_passes)) else ():
        behind = origins(backward.loss, ends=("each", "output"))
        if any(
            each in sent or is_world_size(each) or getattr(each, "name", "").startswith("helper.") for each in behind
        ):
            continue
        flow.settle([backward.loss])
        share = flow.of(backward.loss)
        problem = share.problem
        if problem is None and share.kind is Kind.SUM:
            yield propose(
                LOCAL_LOSS, backward.op, "this loss is a sum, so with N processes its gradient is 1/N of the batch's"
            )
        elif problem and problem.fix is Fix.SUM and is_op(problem.at, "/"):
            yield propose(LOCAL_LOSS, problem.at, "this divides by a count that each process takes of its own samples")
        elif problem and _compares_samples(flow, problem.at):
            yield propose(LOCAL_LOSS, problem.at, "this compares samples, and sees only those of one process")


def _compares_samples(flow: BatchFlow, product: Value) -> bool:
    if not isinstance(product, Op) or product.name not in _PAIRWISE:
        return False
    shares = [flow.of(each) for each in product.args[:2]]
    axes = [0, 0] if product.name == "torch.cdist" else [0, 1]
    return all(each.kind is Kind.ROWS for each in shares) and [each.axis for each in shares] == axes
