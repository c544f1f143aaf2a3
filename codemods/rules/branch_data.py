"""A script's own loaders for ranks must give the batches that DataParallel had."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Replace, SetArgument, parts
from codemods.findings import Code
from codemods.index.memory import NONE
from codemods.index.names import DISTRIBUTED_SAMPLER
from codemods.index.syntax import argument_node, is_repeatable
from codemods.index.values import Op, Value, options
from codemods.model.branch_samplers import (
    changed_last_batches,
    drop_position,
    lost_shards,
    old_orders,
    own_lost_shards,
    plain_samplers,
    surveyed_shards,
)
from codemods.model.data import Data
from codemods.model.launch import rank_guards
from codemods.model.local_values import LocalValues
from codemods.model.own_shards import fixed_part, own_sharders
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.waking import woken
from codemods.rules.base import PARALLEL, Proposal, propose
from codemods.rules.lockstep import SHORT_MEAN, UNREDUCED
from codemods.rules.whole_batch import NEEDS_WHOLE_BATCH

BRANCH_BATCH = Code(
    "DDP124",
    "ddp-branch-batch",
    "warning",
    "The script's DataParallel branch took this as the whole batch, and its DDP branch as one process's part. "
    "The migration keeps the first meaning.",
    "If you launched the DDP branch before, multiply the batch size that you pass by the number of processes.",
)
BRANCH_SAMPLER = Code(
    "DDP127",
    "ddp-branch-sampler",
    "warning",
    "The script's DDP branch puts a `DistributedSampler` where DataParallel had another. That shuffles unless it is "
    "told not to. In an evaluation whose shards nothing joins, scores and predictions cover only a part of the data.",
    "Evaluate without the `DistributedSampler`, and train in the order that DataParallel had.",
)
CODES = (BRANCH_BATCH, BRANCH_SAMPLER)


def _batches(program: Program) -> Iterator[Proposal]:
    data = program.derive(Data)
    divided = [each for each in data.training_loaders if data.is_split(each) and not data.is_per_rank(each)]
    yield from _sizes_read_back(program, {each.value for each in divided if each.argument("batch_size")})
    for loader in divided:
        maker = data.batch_maker(loader)
        if edit := _divided(maker):
            message = "the batch size is divided between the processes"
            yield propose(BRANCH_BATCH, maker, message, edit, group=PARALLEL, exclusive=True)
            yield propose(BRANCH_BATCH, maker, "this batch size is the whole batch, as it was for DataParallel")
        elif maker.argument(1, "batch_size") or loader.argument("batch_sampler") not in (None, NONE):
            yield propose(NEEDS_WHOLE_BATCH, maker, "each process would get as many samples as all GPUs had together")


def _sizes_read_back(program: Program, divided: set[Value]) -> Iterator[Proposal]:
    reads = [op for op in program.trace.named("setting") if getattr(op.args[1], "value", None) == "batch_size"]
    message = "the loader's `batch_size` is now one process's part"
    for op in (each for each in reads if not divided.isdisjoint(options(each.args[0]))):
        is_only_use = all(divided.issuperset(options(each.args[0])) for each in reads if each.node is op.node)
        if is_only_use and isinstance(op.node, ast.Attribute):
            edit = Replace(op.place.source, op.node, "$it * @get_world_size()")
            yield propose(BRANCH_BATCH, op, message, edit, group=PARALLEL, exclusive=True)
        else:
            yield propose(BRANCH_BATCH, op, message)


def _divided(maker: Op) -> Edit | None:
    call, source = maker.node, maker.place.source
    if not isinstance(call, ast.Call) or maker.argument(1, "batch_size") is None:
        return None
    if argument_node(call, 1, "batch_size"):
        return SetArgument(source, call, "batch_size", "@per_rank($it)", 1)
    match [each.value for each in call.keywords if each.arg is None]:
        case [given] if is_repeatable(given) and "batch_size" in maker.kwargs:
            code = "{**$it, 'batch_size': @per_rank($all['batch_size'])}"
            return Replace(source, given, code, parts=parts(all=given))
    return None


def _last_batches(program: Program) -> Iterator[Proposal]:
    for op, dropped in changed_last_batches(program):
        if isinstance(op.node, ast.Call):
            edit = SetArgument(op.place.source, op.node, "drop_last", str(dropped), drop_position(op))
            message = f"beside DataParallel a short last batch was {'dropped' if dropped else 'kept'}"
            yield propose(BRANCH_SAMPLER, op, message, edit, group=PARALLEL, exclusive=True)


def _own_shards(program: Program) -> Iterator[Proposal]:
    data = program.derive(Data)
    for op in woken(program, DISTRIBUTED_SAMPLER):
        yield propose(NEEDS_WHOLE_BATCH, op, "the process group would switch this sampler on, but not the DDP branch")
    for loader in program.loaders if not program.is_distributed else ():
        for sharder in own_sharders(program, loader)[:1]:
            yield propose(NEEDS_WHOLE_BATCH, sharder, "the process group would make this sampler shard by itself")
    for loader in data.training_loaders:
        sharders = own_sharders(program, loader) if program.is_distributed else []
        if sharders and not data.distributed_samplers(loader):
            yield propose(BRANCH_SAMPLER, sharders[0], "we take this sampler's shards for DataParallel's batches")
        elif not data.is_split(loader) and (part := fixed_part(program, loader)):
            yield propose(NEEDS_WHOLE_BATCH, part, "each process keeps one part of the data, which DataParallel mixed")


def _training_orders(program: Program) -> Iterator[Proposal]:
    for loader in program.derive(Data).training_loaders:
        for op in plain_samplers(program, loader):
            orders, shuffles = old_orders(program, loader, op), setting(op, "shuffle", 3) is not False
            if lost := sorted(each for each in orders if isinstance(each, str)):
                yield propose(NEEDS_WHOLE_BATCH, op, f"beside DataParallel, `{lost[0]}` chose the samples")
            elif orders == {not shuffles} and isinstance(op.node, ast.Call):
                edit = SetArgument(op.place.source, op.node, "shuffle", str(not shuffles), 3)
                message = f"beside DataParallel these samples were {'not ' * shuffles}shuffled"
                edits = [edit] * _is_only_use(program, op, [op])
                yield propose(BRANCH_SAMPLER, op, message, *edits, group=PARALLEL, exclusive=True)


def _evaluations(program: Program) -> Iterator[Proposal]:
    lost = list(lost_shards(program))
    for loader, op in lost:
        if isinstance(op.node, ast.Call) and _is_only_use(program, op, [each for _, each in lost]):
            edits = _unsharded(program, op, op.node, shuffles=old_orders(program, loader, op) == {True})
            message = "this would leave each process a part of the evaluation"
            yield propose(BRANCH_SAMPLER, op, message, *edits, group=PARALLEL, exclusive=True)
        else:
            yield propose(UNREDUCED, op, "this shards an evaluation too, whose results are never brought together")
    for sharder in own_lost_shards(program):
        yield propose(UNREDUCED, sharder, "this shards an evaluation, whose results are never brought together")
    for op in surveyed_shards(program):
        yield propose(UNREDUCED, op, "this now sees one process's part of the training data, and nothing joins them")


def _is_only_use(program: Program, sampler: Op, alike: list[Op]) -> bool:
    """Whether the same call makes no sampler that needs to stay as it is."""
    return all(op in alike for op in program.trace.named(sampler.name) if op.node is sampler.node)


def _unsharded(program: Program, sampler: Op, call: ast.Call, shuffles: bool) -> list[Edit]:
    source = sampler.place.source
    choice, guards = source.parents[call], sampler.place.guards
    is_told = any(sampler in options(op.args[0]) for op in program.trace.named(".set_epoch"))
    if isinstance(choice, ast.IfExp) and guards and guards[-1].node is choice and guards[-1].decided and not is_told:
        return [Replace(source, choice, "$old", parts=parts(old=choice.orelse if guards[-1].taken else choice.body))]
    settings = {"num_replicas": "1", "rank": "0", "shuffle": str(shuffles)}
    return [SetArgument(source, call, name, code, at) for at, (name, code) in enumerate(settings.items(), 1)]


def _short_means(program: Program) -> Iterator[Proposal]:
    values, made_whole = program.derive(LocalValues), {loader for loader, _ in lost_shards(program)}
    for op in values.short_means():
        # Elsewhere the total is added up, or the evaluation is made whole.
        walk = values.source(op.args[0])
        stays_sharded = walk in program.training_passes or (walk is not None and walk.loader not in made_whole)
        if rank_guards(program, op.place) and stays_sharded:
            yield propose(SHORT_MEAN, op, "rank 0's total is divided by the length of the whole dataset")


def same_batches(program: Program) -> Iterator[Proposal]:
    if program.leaves_data_parallel and not program.is_resumed:
        yield from _own_shards(program)
    if program.has_ddp_branch:
        for rule in (_batches, _last_batches, _training_orders, _evaluations, _short_means):
            yield from rule(program)
