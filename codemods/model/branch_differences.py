"""Where a program's DDP branch trains otherwise than its DataParallel did, and the number of GPUs is not why."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from codemods.index.memory import NONE
from codemods.index.names import WRAPPERS, is_torch_module
from codemods.index.values import Const, Made, Op, Place, Value, Write, inputs, is_op, options, origins
from codemods.model.branch_code import SYNCHRONISERS
from codemods.model.branch_numbers import NO_SETTINGS, Numbers
from codemods.model.data import Data
from codemods.model.exactness import Exactness
from codemods.model.facts import Loader, Wrap, module_calls
from codemods.model.forks import Forks
from codemods.model.formulas import Formulas
from codemods.model.parameters import parts_of, weights_of
from codemods.model.powers import PRODUCTS, QUOTIENTS, Powers
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.state_changes import sets_rate
from codemods.model.timeline import Timeline
from codemods.model.wholes import is_gradient, wholes_of

_CLIPS = ("torch.nn.utils.clip_grad*",)
_OPTIMIZERS = ("torch.optim.*", "apex.optimizers.*", ".add_param_group")
_FOR_SPEED = ("foreach", "fused", "verbose", "params", "optimizer", "parameters")


class Difference(NamedTuple):
    node: ast.AST
    place: Place
    what: str
    is_sure: bool = True  # or it takes an option too


def differences(program: Program) -> list[Difference]:
    forks = program.derive(Forks)
    if not forks.by_node:
        return []
    searches = (_left_bare, _other_values, _other_settings, _other_data, _one_sided, _other_exits, _summed_again)
    found = [each for search in searches for each in search(program)]
    return list({each.node: each for each in reversed(found)}.values())


def _left_bare(program: Program) -> Iterator[Difference]:
    """With no wrapper, a model has other keys, and we cannot tell that what it computes was for one GPU's samples."""
    wrapped = {weight for wrap in program.wraps for weight in weights_of(wrap.module)}
    for wrap in (each for each in program.data_parallel_wraps if each.place.dormant and program.is_distributed):
        weights = weights_of(wrap.module)
        is_trained = not weights.isdisjoint(program.trained_weights)
        if weights.isdisjoint(wrapped) and (is_trained or _gets_whole_batch(program, wrap)):
            yield Difference(wrap.node, wrap.place, "the DDP branch does not wrap this model")


def _gets_whole_batch(program: Program, bare: Wrap) -> bool:
    exactness, calls = program.derive(Exactness), program.bare_calls(bare)
    places = [each.place for each in exactness.gatherings] + [each.place for each in exactness.reductions]
    is_around = any(each.start < op.time <= each.end for op in calls for each in exactness.gatherings)
    return is_around or any(op in module_calls(each) or op.place is each for op in calls for each in places)


def _other_values(program: Program) -> Iterator[Difference]:
    forks, formulas, numbers = program.derive(Forks), program.derive(Formulas), program.derive(Numbers)
    used = [(each.value, each.time) for each in numbers.uses]
    used += [(size, op.time) for op in program.derive(Data).batch_makers if (size := op.argument(1, "batch_size"))]
    users = {*origins(*(value for value, _ in used), ends=NO_SETTINGS), *program.gradient_path}
    used += [(each, user.time) for user in users if not is_op(user, *NO_SETTINGS) for each in inputs(user)]
    for value, time in used:
        if rival := forks.rival(value, time):
            fork, pair = rival.fork, (value, rival.value)
        elif type(value) is Op and value.name == "expected" and value.node in forks.by_node:
            fork, pair = value.node, (value, value.args[1])
        else:
            continue
        if not formulas.are_alike(*pair):
            yield Difference(fork, forks.by_node[fork].place, "a number or a loss differs between these two arms")


def _other_settings(program: Program) -> Iterator[Difference]:
    forks, formulas = program.derive(Forks), program.derive(Formulas)
    for op in (*program.optimizer_calls, *program.trace.named(*_CLIPS), *program.trace.where(_is_criterion)):
        if (twin := forks.twin(op)) and not all(formulas.are_same_setting(*pair) for pair in _paired(op, twin)):
            yield Difference(op.node, op.place, f"this has other settings than beside DataParallel ({twin.place})")
    for op in program.derive(Data).batch_makers:
        size, old = op.argument(1, "batch_size"), forks.old_argument(op, 1, "batch_size")
        if size and old and not formulas.are_alike(size, old.value):
            yield Difference(op.node, op.place, "this batch size is not the one that DataParallel had")


def _is_criterion(name: str) -> bool:
    return is_torch_module(name) and name.endswith("Loss")


def _paired(op: Op, twin: Op) -> Iterator[tuple[Value, Value]]:
    """One call may name what the other passes by position."""
    if "**" in op.kwargs or "**" in twin.kwargs:
        return
    named = (op.kwargs.keys() & twin.kwargs.keys()).difference(_FOR_SPEED)
    yield from ((op.kwargs[name], twin.kwargs[name]) for name in named)
    own, old = (
        [*each.args[1:], *(value for name, value in each.kwargs.items() if name not in (*named, *_FOR_SPEED))]
        for each in (op, twin)
    )
    yield from zip_longest(own, old, fillvalue=Const(None))


def _other_data(program: Program) -> Iterator[Difference]:
    forks = program.derive(Forks)
    for loader in program.derive(Data).training_loaders:
        own, old = loader.argument("dataset"), forks.old_argument(loader.init, 0, "dataset")
        old = old or (forks.rival(own, loader.init.time) if own else None)
        pairs = [(one, other) for one in options(own) for other in options(old.value)] if old else []
        if pairs and all(_are_other_datasets(forks, *pair) for pair in pairs):
            yield Difference(loader.init.node, loader.init.place, "this dataset is not the one that DataParallel had")
        if (twin := forks.twin(loader.init)) and "**" not in (*twin.kwargs, *loader.init.kwargs):
            collaters = (each.argument("collate_fn") or NONE for each in (loader, Loader(twin, twin)))
            if len({each is NONE for each in collaters}) > 1:
                yield Difference(loader.init.node, loader.init.place, "only one of the two loaders has a `collate_fn`")


def _are_other_datasets(forks: Forks, one: Value, other: Value) -> bool:
    """Each arm may build its own, or look it up."""
    if one is other or not (isinstance(one, Made) and isinstance(other, Made)) or is_op(one, "attr", "item"):
        return False
    return not (forks.around(one.place) and forks.around(other.place))


def _one_sided(program: Program) -> Iterator[Difference]:
    for what, events in _steering(program).items():
        yield from _without_partner(program, events, what)


def _steering(program: Program) -> dict[str, Sequence[Op | Write]]:
    """What changes the training, dormant or not. An evaluation may build and freeze models of its own."""
    trace, powers, timeline = program.trace, program.derive(Powers), program.derive(Timeline)
    parts = {part for wrap in program.all_wraps for part in (wrap.value, *parts_of(wrap.module))}

    def is_wrapped(value: Value | None) -> bool:
        return value is not None and not parts.isdisjoint(wholes_of(value))

    def on_the_model(*names: str) -> list[Op]:
        return [op for op in trace.named(*names, dormant=True) if is_wrapped(op.argument(0))]

    built = max(wrap.value.time for wrap in program.all_wraps)
    layers = [] if trace.named(*SYNCHRONISERS) else trace.where(is_torch_module, dormant=True)
    frozen = [each for each in trace.writes_to("requires_grad") if each.node and is_wrapped(each.owner)]
    rates = [each for each in trace.writes if type(each.key) is tuple and each.node and sets_rate(each.owner)]
    resets = trace.named(".zero_grad", dormant=True)
    return {
        "an optimizer or a schedule": trace.named(*_OPTIMIZERS, dormant=True),
        "clipping": trace.named(*_CLIPS, dormant=True),
        "freezing": [*on_the_model(".requires_grad_"), *frozen],
        "first weights": on_the_model("torch.nn.init.*"),
        "a reset of the gradients": [op for op in resets if timeline.batch_loops.intersection(op.place.loops[-1:])],
        "a layer": [op for op in layers if op.time < built and op.name not in WRAPPERS and not _is_criterion(op.name)],
        "a change of the optimizer": [
            each for each in rates if each.place.dormant or not powers.drift(each.new or NONE, each.time + 1)
        ],
    }


def _without_partner(program: Program, events: Sequence[Op | Write], what: str) -> Iterator[Difference]:
    forks, loops = program.derive(Forks), program.derive(Timeline).training_loops
    end = max([program.steps[-1].op.time, *(loop.end for loop in loops)])
    for event in (each for each in events if each.time <= end):
        node, place, fork = event.node or event.place.statement, event.place, forks.around(event.place)
        others = (each for each in events if _kind(each) == _kind(event))
        if fork is None and not place.dormant and forks.needs_ranks(place):
            yield Difference(node, place, f"only the ranks may have {what} here", is_sure=False)
        elif fork and not any(forks.is_opposite(fork, each.place) for each in others):
            is_total, side = forks.is_total(fork), "DataParallel had" if place.dormant else "the ranks have"
            if is_total or not fork.early:
                yield Difference(node, place, f"only {side} {what} here", is_total)


def _kind(event: Op | Write) -> str:
    """Freezing has two spellings, but two optimizers or layers are not the same."""
    return event.name if type(event) is Op and event.name != ".requires_grad_" else ""


def _other_exits(program: Program) -> Iterator[Difference]:
    forks, timeline = program.derive(Forks), program.derive(Timeline)
    jumps = [each for each in program.trace.exits if isinstance(each.node, (ast.Break, ast.Continue))]
    for jump in (each for each in jumps if each.place.loops and each.place.loops[-1] in timeline.batch_loops):
        fork = forks.around(jump.place)
        if fork and not fork.early and not any(forks.is_opposite(fork, each.place) for each in jumps):
            yield Difference(jump.node, jump.place, "only one of the two branches skips batches here", is_sure=False)
        elif not fork and forks.needs_ranks(jump.place) and program.derive(Ranks).side(jump.place) != "first":
            yield Difference(jump.node, jump.place, "only the ranks may skip batches here", is_sure=False)


def _summed_again(program: Program) -> Iterator[Difference]:
    """DDP has averaged the gradients already, and DataParallel had their mean."""
    trace, forks = program.trace, program.derive(Forks)
    for op in trace.named("torch.distributed.all_reduce"):
        is_sum = getattr(op.argument(1, "op"), "name", "SUM").endswith("SUM")
        if is_sum and forks.around(op.place) and op.args and is_gradient(op.args[0]):
            near = (each for each in trace.named(*QUOTIENTS, *PRODUCTS) if each.place.frame is op.place.frame)
            if not any(map(program.derive(Powers).is_count, (each for one in near for each in one.args))):
                yield Difference(op.node, op.place, "this adds up gradients, where DataParallel had their mean")
