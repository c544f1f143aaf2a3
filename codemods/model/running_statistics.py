"""Whether training uses a model's buffers where DDP has not just shared them.

DataParallel kept the first GPU's running statistics. Under DDP each rank has its own until the next forward pass.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import (
    Op,
    Value,
    all_origins,
    fed_by,
    inputs,
    is_op,
    key_of,
    members,
    operands,
    options,
    reached,
    root_of,
    without_grad,
)
from codemods.model.exactness import Exactness
from codemods.model.facts import Wrap, is_statement, library_name, wrapper_call
from codemods.model.library_calls import is_applied
from codemods.model.modes import modes
from codemods.model.parameters import is_opaque, parts_of
from codemods.model.program import Program
from codemods.model.state_changes import state_changes
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import tensors_changed, weight_changes
from codemods.model.wholes import may_write, taken_from, wholes_of
from codemods.model.wrap_use import WrapUse

_LISTINGS = (".state_dict", ".buffers", ".named_buffers")
_COPIES = ("copy.deepcopy", "torch.optim.swa_utils.AveragedModel")
_STATISTICS = ("running_mean", "running_var")


def are_used_elsewhere(program: Program, use: WrapUse) -> bool:
    """As by a teacher that is a copy or an average of the model, or by features that `model.module` gives."""
    if not use.is_trained:
        return False
    if _uses_own_statistics(program, use):
        return True
    if not use.has_buffers or program.options.sync_bn:
        return False
    used = program.derive(_used_in_training)
    read = (each for op in used if op.name == "attr" for each in wholes_of(op.args[0]))
    if _rests_unshared(program, use) or not {use.wrap.value, *parts_of(use.wrap.module)}.isdisjoint(read):
        return True
    models = members([use.wrap.module, *_takers(program, use.wrap)], depth=0)
    holders = {part for each in models for part in parts_of(each)}
    used = [op for op in used if op.name == "call" or any(each in models for each in _called(op))]
    # A loop may replace its teacher after we have followed the call.
    timeline = program.derive(Timeline)
    looks = (each for each in program.trace.looks if each.is_call and timeline.in_batch_loop(each.place))
    later = [each for look in looks for each in options(look.choice) if each not in look.seen]
    return not holders.isdisjoint([*later, *(each for op in used for each in _called(op))])


def _uses_own_statistics(program: Program, use: WrapUse) -> bool:
    """Buffers that `forward` keeps of its samples, as a running centre or a codebook."""
    changes = [op for call in use.calls for op in program.derive(_changes_from_samples).get(call, ())]
    changed = reached((each for op in changes for each in tensors_changed(op)), taken_from)
    buffers = {each for each in changed if type(each) is Op and each.time < use.wrap.value.time}
    kept = fed_by(buffers.__contains__, changes, taken_from)
    if not kept or _leaves_unshared(program, use):
        return bool(kept)
    outside = (op for op in program.derive(_feeding) if type(op) is Op and wrapper_call(op.place) is None)
    return any(not kept.isdisjoint(operands(op)) for op in outside if op.time > use.wrap.value.time)


def _changes_from_samples(program: Program) -> dict[Op | None, list[Op]]:
    """By the wrapper's call that makes them. One search serves all wraps."""
    batches = {each.op for each in program.training_passes}
    changes = [op for op in program.trace.where(may_write) if wrapper_call(op.place)]
    found: dict[Op | None, list[Op]] = {}
    for op in filter(fed_by(batches.__contains__, changes).__contains__, changes):
        found.setdefault(wrapper_call(op.place), []).append(op)
    return found


def _leaves_unshared(program: Program, use: WrapUse) -> bool:
    """DDP shares nothing after a pass without gradients, or if it runs twice. A `Replica` always does."""
    quiet = (op for op in use.calls if without_grad(op.place) and modes(program, op) == {True})
    if use.wrap.is_data_parallel and use not in program.derive(Synchrony).reduced:
        return False
    return use.keeps_buffers_apart or any(quiet)


def _rests_unshared(program: Program, use: WrapUse) -> bool:
    """Whether another rank's result in evaluation mode then counts: for training, or as a part of a whole batch."""
    if not _leaves_unshared(program, use):
        return False
    feeding = {op.args[1] for op in program.trace.named("output") if op in program.derive(_feeding)}
    calls = (op for op in use.calls if op in feeding or program.derive(Exactness).whole_batch)
    return any(False in modes(program, op) for op in calls)


def _feeding(program: Program) -> set[Value]:
    """All that losses, weights and training data come from."""
    given = [value for change in program.derive(state_changes) for value, _ in change.given]
    given += [each for loader in program.loaders for each in inputs(loader.init)]
    return program.training_inputs | all_origins(given)


def _is_shared_first(program: Program, op: Op) -> bool:
    outer = wrapper_call(op.place)
    return outer is not None and any(
        use.is_trained and outer.args[0] is wrap.value for wrap, use in program.derive(Synchrony).uses.items()
    )


def _used_in_training(program: Program) -> list[Op]:
    """The statistics, and the calls that may normalise by them."""
    found = program.derive(_feeding)
    timeline = program.derive(Timeline)
    ops = (op for op in found if type(op) is Op and timeline.is_training(op) and not _is_shared_first(program, op))
    return [op for op in ops if key_of(op) in _STATISTICS or _called(op)]


def _called(op: Op) -> list[Value]:
    """The BatchNorm that an op runs, or the model that we cannot see into."""
    if not is_applied(op.name) or not op.args[1:] or is_statement(op):
        return []
    roots = map(root_of, options(op.args[0]))
    return [each for each in roots if "BatchNorm" in library_name(each) or _is_unseen_model(each)]


def _is_unseen_model(value: Value) -> bool:
    return is_op(value, *_COPIES) or (type(value) is Op and value.is_called and is_opaque(value))


def _takers(program: Program, wrap: Wrap) -> Iterator[Value]:
    """The models that get its buffers once training has begun."""
    own, timeline = {wrap.value, *parts_of(wrap.module)}, program.derive(Timeline)

    def is_own(op: Op) -> bool:
        is_repeated = not set(op.place.loops).isdisjoint(program.backward_loops)
        return (timeline.is_training(op) or is_repeated) and not own.isdisjoint(wholes_of(op.args[0]))

    yield from (op for op in program.trace.named("copy.deepcopy") if op.args and is_own(op))
    for op in program.trace.named(".update", ".update_parameters"):  # of a library's average
        if timeline.is_training(op) and not own.isdisjoint(members(op.args[1:], depth=0)):
            yield from map(root_of, options(op.args[0]))
    listings = set(filter(is_own, program.trace.named(*_LISTINGS)))
    changes = list(program.derive(weight_changes)) if listings else []
    fed = fed_by(listings.__contains__, changes, lambda each: () if is_op(each, *_LISTINGS) else inputs(each))
    taking = [change for change in changes if change in fed]
    others = (op for op in all_origins(taking, ends=_LISTINGS) if type(op) is Op and op.name in _LISTINGS)
    yield from (root_of(each) for op in (*taking, *others) for each in options(op.args[0]))
