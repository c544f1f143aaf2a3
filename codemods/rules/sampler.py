"""Training loaders give each rank its slice of every batch."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import DropArgument, Edit, Insert, Replace, SetArgument, parts
from codemods.findings import Code
from codemods.index.objects import is_loader
from codemods.index.syntax import enclosing, has_unpacking, is_repeatable
from codemods.index.values import Op, all_origins, constant, options
from codemods.model.conditions import when_training
from codemods.model.data import Data
from codemods.model.effects import Effects
from codemods.model.epochs import epoch_sites, recurs, repeating_loop
from codemods.model.exactness import Exactness
from codemods.model.facts import Loader, Pass
from codemods.model.loader_changes import gets_seeds_later, may_change_size, settings_read, uses_replaced_part
from codemods.model.program import Program
from codemods.model.redrawing import draws_step_by_step, order_change
from codemods.model.threads import is_walked_in_thread
from codemods.model.timeline import Timeline, exclusive
from codemods.rules.base import PARALLEL, Proposal, propose

UNSHARDED = Code(
    "DDP120",
    "unsharded-loader",
    "warning",
    "Under DDP each process has its own loader. Unless they share the samples and the batch size between them, "
    "every process trains on all the data, and the batch is as many times larger as there are processes.",
    "Give the loader a `DistributedSampler` and its share of the batch size, and call `set_epoch` before each pass.",
)
MIXED_LOADER = Code(
    "DDP121",
    "mixed-loader",
    "blocker",
    "The same lines make and walk both training and evaluation loaders. Only the training one may be sharded.",
    "Build or walk the training loader in a statement of its own.",
)
LAST_BATCH = Code(
    "DDP122",
    "last-batch",
    "note",
    "When the last batch of an epoch does not divide between the processes, a few samples are repeated in it, or "
    "count slightly more than the others. All other batches are exact.",
    "Pass `drop_last=True` if even that matters.",
)
CODES = (UNSHARDED, MIXED_LOADER, LAST_BATCH)

_NEEDS_GENERAL_FORM = ("sampler", "batch_sampler", "generator", "worker_init_fn", "**")


def loaders(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    data, is_whole = program.derive(Data), program.derive(Exactness).whole_batch
    for loader in data.training_loaders:
        passes = [each for each in data.common_passes if each.loader is loader]
        is_split = all(each.through for each in passes) or (program.is_distributed and data.is_split(loader))
        if is_split or data.is_iterable(loader):
            continue
        if is_whole:
            # A loader that is left alone gives every rank the whole batch too, only more slowly.
            fit = [
                each
                for each in passes
                if all(map(is_loader, options(each.op.args[0])))
                and _others_agree(program, each)
                and not is_walked_in_thread(program, each)
            ]
            edits = [edit for each in fit if (edit := _at_pass(program, each, "@WholeBatches($it)"))]
            edits += _rank_zero_draws(program, loader) if edits else []
        elif not (edits := program.derive(_plain_samplers)[loader]):
            edits = _at_constructor(program, loader) or _at_passes(program, passes)
            if not edits:
                yield propose(MIXED_LOADER, passes[0].op, "we cannot tell training from evaluation here")
            edits += _rank_zero_draws(program, loader) if edits else []
        if edits:
            yield propose(
                UNSHARDED,
                loader.value if isinstance(loader.value, Op) else loader.init,
                "each process must load its own part of every batch",
                *edits,
                group=PARALLEL,
                exclusive=True,
            )
            if draws_step_by_step(program, loader):
                code = "@ShardedBatchSampler.ahead = 1  # the sampler changes from batch to batch"
                edit = Insert(loader.init.place.source, loader.init.place.statement, code)
                yield propose(
                    UNSHARDED, loader.init, "each batch must be drawn when it is needed", edit, group=PARALLEL
                )
            if not getattr(constant(loader.argument("drop_last")), "value", False):
                yield propose(
                    LAST_BATCH,
                    loader.init,
                    "a last batch that does not divide between the processes is not split exactly",
                )


def _others_agree(program: Program, walk: Pass) -> bool:
    """Another script may run the same loop over batches that it makes by hand."""
    others = (each for each in program.others_at(walk.op.place.statement) if each.runs_on_ranks)
    only_if = when_training(program, walk)
    return all(
        any(
            theirs.op.node is walk.op.node and when_training(each, theirs) == only_if for theirs in each.training_passes
        )
        for each in others
    )


def has_equal_parts(program: Program) -> bool:
    """Whether all ranks get equally many samples of every batch, the last one included."""
    data = program.derive(Data)

    def is_even(loader: Loader) -> bool:
        drops_last = getattr(constant(loader.argument("drop_last")), "value", False)
        return not data.collating(loader).is_custom and bool(drops_last or program.derive(_plain_samplers)[loader])

    return not program.is_distributed and all(map(is_even, data.training_loaders))


def _rank_zero_draws(program: Program, loader: Loader) -> list[Edit]:
    """An attribute and not an argument, since the project may hold a copy of `shard` that takes none."""
    loops = program.derive(Timeline).training_loops
    if not loops or order_change(program, loader) is None:
        return []
    code = "@ShardedBatchSampler.rank_zero_draws = True  # the order depends on what happens between passes"
    return [Insert(loops[0].place.source, loops[0].place.statement, code, order=-9)]


def _is_for_training_alone(program: Program, loader: Loader) -> bool:
    """Whether every loader that this call makes, in any program, is walked for training and nothing else."""
    for each in [program, *program.others_at(loader.init.place.statement)]:
        if any(other.init.node is loader.init.node for other in each.loaders) and (
            not each.leaves_data_parallel
            or each.derive(Exactness).whole_batch
            or each.derive(Data).has_other_uses(loader)
        ):
            return False
    return isinstance(loader.value, Op) and isinstance(loader.init.node, ast.Call)


def _plain_samplers(program: Program) -> dict[Loader, list[Edit]]:
    """All the loaders that one call makes must take the same form, in every program."""
    edits = program.derive(_possible_samplers)
    others = (other for loader in edits for other in program.others_at(loader.init.place.statement))
    offers = [edits, *(each.derive(_possible_samplers) for each in others if each.leaves_data_parallel)]
    unfit = {loader.init.node for offer in offers for loader, found in offer.items() if not found}
    # Where a loop does the sharding, it would shard a loader with a sampler a second time.
    by_loop = [each for each in edits if each.init.node in unfit and not _at_constructor(program, each)]
    sharding = {each.op.node for each in program.training_passes if each.loader in by_loop}
    unfit |= {each.loader.init.node for each in program.training_passes if each.op.node in sharding}
    return {loader: [] if loader.init.node in unfit else found for loader, found in edits.items()}


def _possible_samplers(program: Program) -> dict[Loader, list[Edit]]:
    return {
        loader: _plain_sampler(program, loader, [each for each in program.training_passes if each.loader is loader])
        for loader in program.derive(Data).training_loaders
    }


def _plain_sampler(program: Program, loader: Loader, passes: list[Pass]) -> list[Edit]:
    call, place, source = loader.init.node, loader.init.place, loader.init.place.source
    dataset = loader.written("dataset")
    if not isinstance(call, ast.Call) or dataset is None or not _suits_plain_sampler(program, loader, passes):
        return []
    edits = _set_epoch(program, loader, passes[0])
    if edits is None:
        return []
    is_direct = all(isinstance(node, (ast.Call, ast.stmt, ast.Module)) for node in enclosing(source, call))
    arguments, named = _sampler_settings(loader)
    if is_repeatable(dataset):
        arguments, named = ["$dataset", *arguments], {"dataset": dataset, **named}
    elif is_direct and not any(program.is_within(op, loader.init) for op in program.derive(Effects).downloads):
        arguments = ["%train_set", *arguments]
        edits.append(Insert(source, place.statement, "%train_set = $dataset", parts=parts(dataset=dataset)))
        edits.append(SetArgument(source, call, "dataset", "%train_set", 0))
    else:
        return []
    if (shuffle := loader.written("shuffle")) is not None:
        edits.append(DropArgument(source, call, shuffle))
    if loader.written("num_workers") and getattr(constant(loader.argument("num_workers")), "value", 2) not in (0, 1):
        edits.append(SetArgument(source, call, "num_workers", "@workers_per_rank($it)"))
    sampler = f"@torch.utils.data.DistributedSampler({', '.join(arguments)})"
    if is_direct:
        edits.append(Insert(source, place.statement, f"%train_sampler = {sampler}", order=1, parts=parts(**named)))
        sampler, named = "%train_sampler", {}
    return [
        *edits,
        SetArgument(source, call, "batch_size", "@per_rank($it)", 1),
        SetArgument(source, call, "sampler", sampler, parts=parts(**named)),
    ]


def _suits_plain_sampler(program: Program, loader: Loader, passes: list[Pass]) -> bool:
    call = loader.init.node
    is_plain_call = isinstance(call, ast.Call) and not has_unpacking(call) and len(call.args) <= 2
    # A DistributedSampler deals ordered samples out in turn, which parts neighbours and regroups them for BatchNorm.
    shuffles = getattr(constant(loader.argument("shuffle")), "value", None) is True
    return (
        is_plain_call
        and len(passes) == 1  # two passes with one epoch number would have one order
        and loader.written("batch_size") is not None
        and not any(loader.argument(name) for name in _NEEDS_GENERAL_FORM)
        and not settings_read(program, loader)
        and not gets_seeds_later(program, loader)
        and not may_change_size(program, loader)
        and len(options(passes[0].op.args[0])) == 1
        and shuffles
        and not _would_repeat_an_order(program, loader, passes)
        and not program.derive(Timeline).in_training_loop(loader.init.place)
        and _is_for_training_alone(program, loader)
    )


def _set_epoch(program: Program, loader: Loader, walk: Pass) -> list[Edit] | None:
    """None if the pass is repeated, and there is no place to tell the sampler."""
    if recurs(program, walk):
        return None
    site = next((site for site in epoch_sites(program, walk) if site.counter), None)
    if site is None:
        return None if repeating_loop(walk) or program.is_walked_again(walk) else []
    if program.is_shared(site.place.statement) and not program.is_shared(loader.init.place.statement):
        return None
    return [Insert(site.place.source, site.place.statement, f"{site.loader}.sampler.set_epoch({site.counter})")]


def _sampler_settings(loader: Loader) -> tuple[list[str], dict[str, ast.expr]]:
    drop_last = loader.written("drop_last")
    if drop_last is not None and getattr(constant(loader.argument("drop_last")), "value", True):
        return ["seed=@shared_seed()", "drop_last=$drop_last"], {"drop_last": drop_last}
    return ["seed=@shared_seed()"], {}


def _would_repeat_an_order(program: Program, loader: Loader, passes: list[Pass]) -> bool:
    """All our `DistributedSampler`s have one seed."""
    walk, datasets = passes[0].op, {*options(loader.argument("dataset"))}
    others = (each for each in program.training_passes if each.loader is not loader and each.op is not walk)
    alike = (each.op for each in others if each.op.node is walk.node or each.loader.argument("dataset") in datasets)
    in_turn = any({*op.place.loops} & {*walk.place.loops} and not exclusive(op.place, walk.place) for op in alike)
    return in_turn or _is_paired(program, passes) or _is_repeated(program, loader)


def _is_paired(program: Program, passes: list[Pass]) -> bool:
    """Two `DistributedSampler`s with one seed would put the same samples of their datasets together in every epoch."""
    others = [
        other.op
        for other in program.training_passes
        if any(other.op is not each.op and other.loader is not each.loader for each in passes)
    ]
    for backward in program.backwards if others else ():
        feeding = all_origins([backward.loss])
        own = [each.op for each in passes if each.op in feeding]
        if any(op in feeding and not exclusive(op.place, mine.place) for op in others for mine in own):
            return True
    return False


def _is_repeated(program: Program, loader: Loader) -> bool:
    """With one seed, a second run with a new model would go through the data in the orders of the first."""

    def runs_again(op: Op) -> bool:
        others = (each for each in program.trace.by_node[op.node] if each is not op and each.name == op.name)
        return any(not exclusive(each.place, op.place) for each in others)

    return runs_again(loader.init) and any(runs_again(each.init) for each in program.wraps)


def _at_constructor(program: Program, loader: Loader) -> list[Edit]:
    is_fit = _is_for_training_alone(program, loader) and not uses_replaced_part(program, loader)
    if not is_fit or not isinstance(loader.init.node, ast.Call):
        return []
    return [Replace(loader.init.place.source, loader.init.node, "@shard($it)")]


def _at_passes(program: Program, passes: list[Pass]) -> list[Edit]:
    edits = [_at_pass(program, each, "@shard($it)") for each in passes]
    return [edit for edit in edits if edit] if all(edits) else []


def _at_pass(program: Program, each: Pass, code: str) -> Edit | None:
    node, place = each.op.node, each.op.place
    only_if = when_training(program, each)
    is_loader_itself = isinstance(node, ast.expr) and not any(
        op.node is node and op.result is not None and getattr(op.result, "kind", "") == "iterator"
        for op in program.trace.by_node[node]
    )
    if only_if is None or not isinstance(node, ast.expr) or not is_loader_itself:
        return None
    return Replace(place.source, node, f"{code} if {only_if} else $it" if only_if else code)
