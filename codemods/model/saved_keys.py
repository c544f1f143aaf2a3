"""Checkpoints that a program saves with the wrapper's `module.` prefix and loads without it, or the reverse."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from codemods.index.values import Object, Op, Value, constant, inputs, is_attempted, key_of, options, slot_name
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.timeline import exclusive

Keys = tuple[Hashable, ...]


def mismatched_loads(program: Program) -> Iterator[tuple[Op, Op]]:
    """Each call of `load_state_dict`, with the `torch.save` whose keys it cannot take."""
    trace = program.trace
    if trace.where(lambda name: "state_dict" in name and name.endswith("hook")):
        return
    saved = [(op, *each) for op in trace.named("torch.save") for each in _state_dicts(op.argument(0, "obj"))]
    for wrap in program.derive(Ranks).wraps:
        models = [wrap.value, *options(wrap.module)]
        loads = [op for op in trace.named(".load_state_dict") if op.args[0] in models]
        for load in (op for op in loads if not any(_is_alternative(op, other) for other in loads)):
            read, keys = _read_from(given := load.argument(1, "state_dict"))
            fitting = [(op, taken) for op, at, taken in saved if at == keys and _is_of(taken, models)]
            if read and all(_is_other_form(program, taken, load, wrap.value) for _, taken in fitting):
                own = (op for op, _ in fitting if _has_one_path(op, read) or _resumes(program, read))
                yield from [(load, op) for op in own if _is_only_used_by(program, given, load)][:1]


def _is_alternative(load: Op, other: Op) -> bool:
    """Whether the program is ready for either form, by a `try` or by a test."""
    is_tried = is_attempted(load.place, since=0) or is_attempted(other.place, since=0)
    return other.args[0] is not load.args[0] and (is_tried or exclusive(load.place, other.place))


def _state_dicts(saved: Value | None, keys: Keys = ()) -> Iterator[tuple[Keys, Value]]:
    """What a checkpoint holds, one level deep, each under its keys."""
    for each in options(saved):
        if type(each) is Object and each.kind == "dict" and not keys:
            yield from (found for key, held in each.slots.items() for found in _state_dicts(held, (slot_name(key),)))
        else:
            yield keys, each


def _read_from(given: Value | None) -> tuple[Op | None, Keys]:
    keys: Keys = ()
    while type(given) is Op and given.name == "item":
        keys = (key_of(given), *keys)
        given = given.args[0]
    return given if type(given) is Op and given.name == "torch.load" else None, keys


def _is_of(taken: Value, models: list[Value]) -> bool:
    """Whether it may be the state of one of these. A dict that the script has built may."""
    if type(taken) is not Op or taken.name != ".state_dict":
        return True
    return any(each in models for each in options(taken.args[0]))


def _is_other_form(program: Program, taken: Value, load: Op, wrapper: Value) -> bool:
    if type(taken) is not Op or taken.name != ".state_dict" or len(taken.args) + len(taken.kwargs) > 1:
        return False
    is_other = all((each is wrapper) != (load.args[0] is wrapper) for each in options(taken.args[0]))
    return is_other and all(op.name == "torch.save" for op in _users(program, taken))


def _is_only_used_by(program: Program, given: Value | None, load: Op) -> bool:
    """Any other use may mend the keys, or tell which form they have."""
    return given is not None and _users(program, given) == [load] and not given.slots


def _users(program: Program, value: Value) -> list[Op]:
    later = program.trace.between(value.time, program.trace.ops[-1].time)
    return [op for op in later if any(value in options(each) for each in inputs(op))]


def _has_one_path(save: Op, read: Op) -> bool:
    paths = [save.argument(1, "f"), read.argument(0, "f")]
    return len({known.value if (known := constant(each)) else each for each in paths}) == 1


def _resumes(program: Program, read: Op) -> bool:
    """A file that holds the optimizer's state is the program's own."""
    loads = (op for op in program.trace.named(".load_state_dict") if program.optimizers_of(op.args[0]))
    return any(_read_from(op.argument(1, "state_dict"))[0] is read for op in loads)
