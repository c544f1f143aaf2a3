"""Mistakes in a program that already uses DDP, after which it still runs and trains worse."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.findings import Code
from codemods.model.collective_calls import (
    gathers_into_one_tensor,
    gathers_of_picked_rows,
    own_roots,
    results_lost,
    results_not_awaited,
    totals_reduced_again,
)
from codemods.model.disagreements import (
    averaged_twice,
    copied_before_wrap,
    drawn_after_wrap,
    gathers_without_gradient,
    summed_after_averaging,
    uneven_samplers,
)
from codemods.model.long_epochs import long_epochs
from codemods.model.private_data import PrivateData
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.saved_keys import mismatched_loads
from codemods.model.unstable_names import UnstableNames
from codemods.rules.base import Proposal, propose

OVERLAPPING_SHARDS = Code(
    "DDP307",
    "shards-overlap",
    "warning",
    "Every `DistributedSampler` shuffles all the samples, and then takes its rank's part. The parts add up to the "
    "dataset only if all have one seed, one epoch, a rank of their own, and the same samples in the same order.",
    "Give all processes the same dataset, seed and epoch, leave `rank` out, and make a new sampler when the "
    "dataset changes.",
)
AVERAGED_TWICE = Code(
    "DDP328",
    "averaged-twice",
    "warning",
    "DDP already averages the gradients, and `all_reduce` on a loss changes none of them. A loss that is divided by "
    "the number of processes thus gives a gradient that many times too small, and `all_reduce` on the gradients one "
    "that many times too large.",
    "Call `backward` on the process's own loss, and leave the gradients to DDP. Reduce a detached copy for the log.",
)
DRAWN_AFTER_WRAP = Code(
    "DDP329",
    "weights-drawn-after-wrap",
    "warning",
    "DDP gives all processes rank 0's weights once, as it wraps the model. Random values that come later differ "
    "between them for good.",
    "Initialise the weights before the wrap, or broadcast them afterwards.",
)
GATHER_WITHOUT_GRADIENT = Code(
    "DDP336",
    "gather-without-gradient",
    "warning",
    "`all_gather` fills the list with copies that have no gradient. A loss on them alone teaches the model nothing.",
    "Use `torch.distributed.nn.all_gather`, through which gradients pass.",
)
GATHER_INTO_ONE = Code(
    "DDP337",
    "gather-into-one-tensor",
    "warning",
    "`[tensor] * n` holds one tensor n times. `all_gather` writes each rank's part over the last, so the list ends up "
    "with copies of one rank's part.",
    "Make a tensor for each rank: `[torch.empty_like(part) for _ in range(n)]`.",
)
REDUCED_AGAIN = Code(
    "DDP338",
    "total-reduced-again",
    "warning",
    "`all_reduce` works in place. A running total then holds all processes' parts, and the next call counts each of "
    "them once for every process.",
    "Reduce the total once, after the loop, or reduce a `clone()` of it.",
)
NOT_AWAITED = Code(
    "DDP339",
    "result-not-awaited",
    "warning",
    "With `async_op=True` a collective returns at once. Until its `wait()`, the tensor may hold the process's own "
    "values, the result, or some of each.",
    "Leave `async_op` out, or keep what the call returns and `wait()` for it before you use the tensor.",
)
RESULT_LOST = Code(
    "DDP347",
    "result-of-collective-lost",
    "warning",
    "A collective writes into the tensor or list that it is given, and returns nothing. If that was made for the call "
    "alone, the program goes on with each process's own value.",
    "Give the tensor or list a name, pass that, and read the result from it.",
)
OWN_ROOT = Code(
    "DDP348",
    "every-rank-is-the-root",
    "warning",
    "All processes must name the same `src` or `dst`. If each names itself, they hang, or all keep their own values.",
    "Name one rank, usually 0.",
)
NAMED_APART = Code(
    "DDP349",
    "name-differs-by-rank",
    "warning",
    "Each process reads the clock for itself. If a second passes between them, the others look for rank 0's files "
    "under another name, often hours into the run.",
    "Take the name on rank 0, and send it with `broadcast_object_list`.",
)
LONG_EPOCH = Code(
    "DDP350",
    "schedule-counts-all-samples",
    "warning",
    "With N processes an epoch has N times fewer steps than `len(dataset) / batch_size`, where that is one process's "
    "batch. A schedule that counts so warms up N times too slowly, and never gets to its end.",
    "Use `len(loader)`.",
)
OTHER_KEYS = Code(
    "DDP351",
    "saved-with-other-keys",
    "warning",
    "The wrapper's state dict has `module.` before every key, and its model's has not. To load one into the other "
    "raises, when a run is resumed. With `strict=False` it silently loads nothing.",
    "Save and load the same one of the two. Old checkpoints have the keys that the DataParallel script saved.",
)
COPIED_BEFORE_WRAP = Code(
    "DDP352",
    "copied-before-wrap",
    "warning",
    "DDP gives all processes rank 0's weights as it wraps the model. An earlier copy, such as a teacher, keeps the "
    "random weights of its own process, so each process trains towards other targets.",
    "Make the copy after the wrap, from `model.module`.",
)
GATHER_OF_PICKED_ROWS = Code(
    "DDP353",
    "gather-of-other-lengths",
    "warning",
    "`all_gather` needs to know the length of every process's part. A mask leaves each another number of rows, and "
    "NCCL then hangs, or fills the list with wrong values.",
    "Gather the whole tensors and the mask, and pick the rows afterwards.",
)
UNEVEN_SHARDS = Code(
    "DDP354",
    "shards-of-other-lengths",
    "note",
    "Shards that are cut by hand may differ in length. A process with one batch more then waits for the others "
    "until the job times out.",
    "Cut the list to a multiple of the number of processes, use a `DistributedSampler`, or train under `model.join()`.",
)
CODES = (
    *(OVERLAPPING_SHARDS, AVERAGED_TWICE, DRAWN_AFTER_WRAP, GATHER_WITHOUT_GRADIENT, GATHER_INTO_ONE, REDUCED_AGAIN),
    *(NOT_AWAITED, RESULT_LOST, OWN_ROOT, NAMED_APART, LONG_EPOCH, OTHER_KEYS, COPIED_BEFORE_WRAP),
    *(GATHER_OF_PICKED_ROWS, UNEVEN_SHARDS),
)


def silent_mistakes(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    if not ranks.share_batches or not ranks.wraps or not program.trains:
        return
    for op, why in uneven_samplers(program):
        yield propose(OVERLAPPING_SHARDS, op, why)
    for op, why in program.derive(PrivateData).shuffles():
        yield propose(OVERLAPPING_SHARDS, op, f"each process orders the samples its own way: {why}")
    for op in program.derive(PrivateData).own_shards():
        yield propose(OVERLAPPING_SHARDS, op, "this is one process's shard already, and the sampler takes a part of it")
    for op in program.derive(PrivateData).uneven_shards():
        yield propose(UNEVEN_SHARDS, op, "unless this list divides evenly, some processes may get one batch more")
    for op in averaged_twice(program):
        yield propose(AVERAGED_TWICE, op, "DDP divides the gradients by the number of processes once more")
    for op in summed_after_averaging(program):
        yield propose(AVERAGED_TWICE, op, "this adds up gradients that DDP has averaged already")
    for op in dict.fromkeys(long_epochs(program)):
        yield propose(LONG_EPOCH, op, "the schedule takes this for an epoch's steps, but the processes share those")
    for op in drawn_after_wrap(program):
        yield propose(DRAWN_AFTER_WRAP, op, "each process draws other values, after DDP has shared the weights")
    for op in copied_before_wrap(program):
        yield propose(COPIED_BEFORE_WRAP, op, "each process copies its own first weights, and the loss uses the copy")
    for op, save in mismatched_loads(program):
        yield propose(OTHER_KEYS, op, f"this and the checkpoint from {save.place} differ by the `module.` prefix")
    for op in gathers_of_picked_rows(program):
        yield propose(GATHER_OF_PICKED_ROWS, op, "each process makes room for parts that are as long as its own")
    for op in gathers_without_gradient(program):
        yield propose(GATHER_WITHOUT_GRADIENT, op, "the loss takes these results only as copies, with no gradient")
    for op in gathers_into_one_tensor(program):
        yield propose(GATHER_INTO_ONE, op, "all entries of this list are one tensor")
    for op in totals_reduced_again(program):
        yield propose(REDUCED_AGAIN, op, "from the second round on, this adds up what it has added up already")
    for op, user in results_not_awaited(program):
        yield propose(NOT_AWAITED, op, f"nothing waits for this before {user.place} uses the tensor")
    for op, why in results_lost(program):
        yield propose(RESULT_LOST, op, why)
    for op in own_roots(program):
        yield propose(OWN_ROOT, op, "each process gives its own rank here")
    for op, read in UnstableNames(program).named_apart():
        yield propose(
            NAMED_APART, op, f"{read.place} looks for rank 0's file under a name that each process makes here"
        )
