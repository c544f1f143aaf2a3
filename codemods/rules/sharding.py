"""The ranks of a program that already uses DDP share one split of the data, and each takes its own part of it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, SetArgument
from codemods.findings import Code
from codemods.index.values import Op
from codemods.model.private_data import SPLIT, PrivateData
from codemods.model.program import Program
from codemods.model.ranks import Ranks, always_with
from codemods.model.sharding import Sharding
from codemods.model.worker_seeds import workers_alike
from codemods.rules.base import Proposal, propose

UNSHARDED = Code(
    "DDP302",
    "every-rank-reads-everything",
    "warning",
    "DDP does not split batches as DataParallel did. With an ordinary loader every process goes through all the data, "
    "so an epoch takes as long as on one GPU. With one seed they even compute the same gradients.",
    "Give the loader a `DistributedSampler` in place of `shuffle`, and call `set_epoch`. Give a weighted sampler its "
    "share of `num_samples`, and a generator that is seeded by the rank.",
)
MULTIPLIED_BATCH = Code(
    "DDP303",
    "batch-times-gpus",
    "warning",
    "Under DDP a loader feeds one GPU. A batch size that is still multiplied by the number of GPUs, as DataParallel "
    "needed, makes the real batch that many times too large.",
    "Give the loader the batch size for one GPU.",
)
PRIVATE_SPLIT = Code(
    "DDP304",
    "split-differs-by-rank",
    "warning",
    "Each process makes its own random split, so one's validation samples are another's training samples. The scores "
    "are then too good, and the shards overlap. A set of texts, too, has another order in each process, and so gives "
    "words and classes other numbers.",
    "Split with a generator that has the same seed in every process, and sort sets.",
)
SAME_NOISE = Code(
    "DDP305",
    "same-noise-on-every-rank",
    "warning",
    "With one seed all processes draw the same noise, so a batch holds each draw once for every GPU.",
    "Add the rank to the seed, once the data is split.",
)
SAME_DROPOUT = Code(
    "DDP306",
    "same-dropout-on-every-rank",
    "note",
    "With one seed all processes draw the same dropout masks and augmentations. That regularises a little less.",
    "Add the rank to the seed, once the data is split.",
)
CODES = (UNSHARDED, MULTIPLIED_BATCH, PRIVATE_SPLIT, SAME_NOISE, SAME_DROPOUT)


def shards(program: Program) -> Iterator[Proposal]:
    ranks, sharding = program.derive(Ranks), program.derive(Sharding)
    if not ranks.share_batches or not ranks.wraps or not program.training_forwards:
        return
    for loader in sharding.unsharded():
        yield propose(UNSHARDED, loader.init, "nothing gives each process its own part of this training data")
    for loader in sharding.multiplied_batches():
        yield propose(MULTIPLIED_BATCH, loader.init, "every process loads a batch for all the GPUs of its machine")
    for op, why in program.derive(PrivateData).splits():
        yield propose(PRIVATE_SPLIT, op, f"each process splits the data its own way: {why}", *_share(program, op))
    for op in program.derive(PrivateData).set_orders():
        yield propose(
            PRIVATE_SPLIT, op, "each process gets this set in an order of its own, and makes its data from it"
        )
    for op in workers_alike(program) if not program.leaves_data_parallel else ():
        yield propose(SAME_DROPOUT, op, "its workers get the same seeds in every process")
    if seed := sharding.common_seed:
        if draw := sharding.noise():
            yield propose(SAME_NOISE, draw, f"the seed at {seed.place} makes every process draw the same numbers here")
        elif sharding.dropout():
            yield propose(SAME_DROPOUT, seed, "every process gets this seed")


def _share(program: Program, split: Op) -> list[Edit]:
    """The ranks can agree on a seed only where the group is sure to exist, under plain python too."""
    starts = program.trace.named("torch.distributed.init_process_group", "helper.init_distributed", dormant=True)
    earlier = [op.place for op in starts if op.time < split.time]
    own = [[guard for guard in place.guards if guard not in split.place.guards] for place in earlier]
    arms = {(guards[0].node, guards[0].taken) for guards in own if len(guards) == 1}
    has_group = [] in own or any((node, not taken) in arms for node, taken in arms)
    is_alone = program.must_work_alone(split.place.statement)
    if split.name != SPLIT or not isinstance(split.node, ast.Call) or not has_group or is_alone:
        return []
    if not always_with(split.place, program.training_forwards[0].place):
        return []
    return [SetArgument(split.place.source, split.node, "generator", "@torch.Generator().manual_seed(@shared_seed())")]
