"""Work that only one of a program's two branches does: the one for DataParallel, or the one for DDP."""

from __future__ import annotations

from codemods.index.values import Guard, Op, options
from codemods.model.exactness import Exactness
from codemods.model.facts import wrapper_call
from codemods.model.forks import Forks
from codemods.model.program import Program
from codemods.model.shares import Fix
from codemods.model.waking import woken

_WORK = {
    "each": "this pass over a loader",
    "torch.save": "this save",
    ".save_pretrained": "this save",
    ".load_state_dict": "this load",
    ".backward": "this backward pass",
    ".step": "this step",
}
_EXCHANGES = ("torch.distributed.all_reduce", "torch.distributed.all_gather*", "torch.distributed.nn.*")
SYNCHRONISERS = ("torch.nn.SyncBatchNorm*", "apex.parallel.convert_syncbn_model", "apex.parallel.SyncBatchNorm")


def only_alone(program: Program) -> dict[Guard, str]:
    """The forks that now skip some work, each with the foremost of it."""
    loaders, found = {loader.value for loader in program.loaders}, {}
    for name, what in reversed(_WORK.items()):
        twins = [op for op in program.trace.named(name) if name != "each"]
        has_twin = any(guard.decided for op in twins for guard in op.place.guards[-1:])
        for op in program.trace.named(name, dormant=True) if not has_twin else ():
            skipping = [g for g in op.place.guards if g.dormant and g.node in program.derive(Forks).by_node]
            if skipping and (name != "each" or op.args[0] in loaders):
                found[skipping[0]] = what
    return found


def only_on_ranks(program: Program) -> list[Op]:
    """Synchronised BatchNorm, and exchanges, that a launcher switches on. A DDP branch may exchange its figures."""
    norms = program.trace.named(*SYNCHRONISERS)  # with no group, they were plain ones
    if not program.is_distributed:
        return list(dict.fromkeys([*norms, *woken(program, *SYNCHRONISERS, *_EXCHANGES)]))
    exchanges = (op for op in program.trace.named(*_EXCHANGES) if wrapper_call(op.place))
    return [*norms, *(op for op in exchanges if any(map(_is_for_ranks, op.place.guards)))]


def _is_for_ranks(guard: Guard) -> bool:
    return guard.decided and not guard.early


def exchanged_losses(program: Program) -> list[Op]:
    """The program's own exchanges of what a loss is made of, where we would exchange it again, or scale it."""
    exactness = program.derive(Exactness)
    is_reduced = any(each.fix is not Fix.SHARE for each in exactness.reductions)
    is_changed = is_reduced or exactness.gatherings or not program.is_distributed
    exchanges = program.trace.named(*_EXCHANGES) if program.is_distributed else woken(program, *_EXCHANGES)
    exchanges = [op for op in exchanges if op.args and wrapper_call(op.place) is None]
    before = (op for op in exchanges if is_changed and op.time < program.backwards[-1].op.time)
    return [op for op in before if not program.training_inputs.isdisjoint((op, *options(op.args[0])))]
