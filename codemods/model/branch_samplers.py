"""The samplers of a program's DDP branch, beside those that its DataParallel branch had."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.expectations import expected
from codemods.index.memory import NONE
from codemods.index.names import DISTRIBUTED_SAMPLER, LOADER
from codemods.index.values import Const, Made, Op, Value, is_op, options
from codemods.model.data import Data
from codemods.model.facts import Loader, library_name
from codemods.model.forks import Forks
from codemods.model.own_shards import fixed_part, own_sharders
from codemods.model.program import Program
from codemods.model.ranks import Ranks, setting

_SHUFFLING, _IN_ORDER = "torch.utils.data.RandomSampler", "torch.utils.data.SequentialSampler"


def plain_samplers(program: Program, loader: Loader) -> list[Op]:
    """Those of torch's own class, that the loader is given itself."""
    given = (each for each in options(loader.argument("sampler")) if type(each) is Op and not each.place.dormant)
    return [op for op in given if op.name == DISTRIBUTED_SAMPLER and op.result is None]


def old_orders(program: Program, loader: Loader, sampler: Op) -> set[bool | str]:
    """Whether the loader shuffled beside DataParallel, or the name of a sampler that did more. Empty if unknown."""
    trace, time = program.trace, loader.init.time + 1
    if rival := trace.rival(sampler, time):
        return {order for each in options(rival.value) for order in _order(loader, each)}
    twins = [each for rival in trace.rivals.get(loader.value, ()) for each in options(rival.value)]
    twin = program.derive(Forks).twin(loader.init)
    olds = (each for each in program.loaders if each.value in twins or each.init is twin)
    return {order for old in olds for each in options(old.argument("sampler") or NONE) for order in _order(old, each)}


def _order(loader: Loader, sampler: Value) -> set[bool | str]:
    if sampler is NONE:
        shuffle, written = loader.argument("shuffle"), loader.written("shuffle")
        if shuffle is None:
            return set() if "**" in loader.init.kwargs else {False}
        if is_op(shuffle, "expected") and type(shuffle) is Op:
            shuffle = shuffle.args[1]
        elif not isinstance(written, ast.Constant):
            return set()  # it may depend on the sampler
        return {bool(shuffle.value)} if type(shuffle) is Const else set()
    name = library_name(sampler)
    if name == _IN_ORDER or (name == _SHUFFLING and type(sampler) is Op and len(sampler.args) == 1):
        draws_more = type(sampler) is Op and not sampler.kwargs.keys().isdisjoint(("replacement", "num_samples"))
        return {name if draws_more else name == _SHUFFLING}
    node = getattr(sampler, "node", None)
    return {ast.unparse(node.func)} if isinstance(node, ast.Call) and name != DISTRIBUTED_SAMPLER else set()


def drop_position(maker: Op) -> int | None:
    return Loader.position("drop_last") if maker.name == LOADER else 2


def changed_last_batches(program: Program) -> Iterator[tuple[Op, bool]]:
    """The makers of training batches whose `drop_last` was another beside DataParallel, each with that."""
    forks = program.derive(Forks)
    for op in program.derive(Data).batch_makers:
        now, old = (each.argument(drop_position(op), "drop_last") or NONE for each in (op, forks.twin(op) or op))
        drops, dropped = expected(now, {}), expected(old, {})
        if forks.parts(old):
            dropped = None if dropped is None else not dropped
        if drops is not None and dropped not in (None, drops) and "**" not in op.kwargs:
            yield op, not drops


def _unjoined(program: Program) -> Iterator[Loader]:
    """Loaders that train nothing, and whose results are never brought together."""
    training = program.derive(Data).training_loaders
    for loader in (each for each in program.loaders if each not in training and not each.init.place.dormant):
        walks = [each.op for each in program.passes if each.loader is loader] or [loader.init]
        if not any(_is_joined(program, walk) for walk in walks):
            yield loader


def lost_shards(program: Program) -> Iterator[tuple[Loader, Op]]:
    for loader in _unjoined(program):
        yield from ((loader, op) for op in plain_samplers(program, loader) if setting(op, "num_replicas", 1) != 1)


def own_lost_shards(program: Program) -> Iterator[Made]:
    for loader in (each for each in _unjoined(program) if not program.derive(Data).distributed_samplers(each)):
        if found := next(iter(own_sharders(program, loader)), None) or fixed_part(program, loader):
            yield found


def surveyed_shards(program: Program) -> Iterator[Op]:
    """Other passes over a training loader, which has to stay sharded, whose results are never joined."""
    ranks, training = program.derive(Ranks), program.derive(Data).training_loaders
    for walk in (each for each in program.passes if each.loader in training and each not in program.training_passes):
        if ranks.is_sharded(walk) and not _is_joined(program, walk.op):
            yield walk.op


def _is_joined(program: Program, walk: Op) -> bool:
    ranks = program.derive(Ranks)
    steps = [each.op.time for each in program.backwards if each.op.time > walk.time]
    is_followed = any(walk.time < op.time < min(steps, default=op.time + 1) for op in ranks.exchanges)
    return is_followed and ranks.side(walk.place) == "all"
