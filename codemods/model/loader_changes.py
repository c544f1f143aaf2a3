"""What a script does to a loader, or to its dataset, after making it.

A `DistributedSampler` asks for the length only once, and `shard` gives a copy with another batch sampler.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator

from codemods.index.trace import Trace, between
from codemods.index.values import Function, Object, Op, Value, inputs, members, options, root_of
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.unfollowed import classes_of, code_run, names_read

_RESIZING = (".append", ".extend", ".insert", ".pop", ".remove", ".clear", ".update", ".drop", "delitem")
_PER_SAMPLE = ("transform", "target_transform", "transforms")  # of torchvision's datasets
_REPLACED_BY_SHARD = ("batch_sampler", "generator")


def may_change_size(program: Program, loader: Loader) -> bool:
    measured = _measured(loader)
    walks = [each.op.place for each in program.passes if each.loader is loader]
    repeats = {loop for place in walks for loop in place.loops if loop.start > loader.init.time}
    end = max([*(place.time for place in walks), *(loop.end for loop in repeats)], default=0)

    def matters(owner: Value, key: Hashable) -> bool:
        names = measured[owner]
        return key is None or (key not in _PER_SAMPLE if names is None else key in names)

    changes = _changes(program.trace, program.trace.end_of(loader.init.place), end)
    return any(owner in measured and matters(owner, key) for owner, key in changes)


def _changes(trace: Trace, start: int, end: int) -> Iterator[tuple[Value, Hashable]]:
    """What changes, and under which name if any."""
    for write in (each for each in trace.writes_between(start, end) if each.node):
        if write.owner.time <= start:
            yield write.owner, write.key
        elif write.key not in _PER_SAMPLE:
            yield root_of(write.owner), None
    yield from ((each, None) for each in trace.containers_changed(start + 1, end))
    for op in between(trace.named(*_RESIZING), start, end):
        yield from ((part, None) for each in options(op.args[0]) for part in (each, root_of(each)))


def _measured(loader: Loader) -> dict[Value, set[str] | None]:
    """All that the dataset's length may come from, each with the names that matter, or None if any may."""
    found: dict[Value, set[str] | None] = {}
    pending = list(options(loader.argument("dataset")))
    for value in pending:
        if value in found or type(value) not in (Op, Object):
            continue
        code = [each for cls in classes_of(value) for each in code_run(cls, "__len__")]
        found[value] = names = _attributes_in(code) if code and not any(map(_asks_base, code)) else None
        parts = [each for key, each in value.slots.items() if names is None or key in names]
        if type(value) is Object or getattr(value, "name", "").startswith("torch.utils.data."):
            parts += inputs(value)
        for function in code:
            read, scope = names_read(function.node), function.scope
            found[scope] = read | (found.get(scope) or set())
            parts += [scope.slots[name] for name in read if name in scope.slots]
        pending += members(parts, depth=0)
    return found


def _attributes_in(code: list[Function]) -> set[str]:
    return {node.attr for each in code for node in each.nodes if type(node) is ast.Attribute}


def _asks_base(method: Function) -> bool:
    """Whether it calls the method of its own name on a base class."""
    name = getattr(method.node, "name", "")
    return any(
        type(node) is ast.Attribute and node.attr == name and type(node.value) is not ast.Attribute
        for node in method.nodes
    )


def settings_read(program: Program, loader: Loader) -> set[object]:
    """Of those that change when a loader is rebuilt for one rank."""
    reads = (op for op in program.trace.named("setting") if loader.value in options(op.args[0]))
    return {getattr(op.args[1], "value", None) for op in reads}


def uses_replaced_part(program: Program, loader: Loader) -> bool:
    """Whether the script needs the loader as it made it, so that only a loop may have the copy."""
    return not settings_read(program, loader).isdisjoint(_REPLACED_BY_SHARD) or gets_seeds_later(program, loader)


def gets_collate_later(program: Program, loader: Loader) -> bool:
    return _is_assigned(program, loader, "collate_fn")


def gets_seeds_later(program: Program, loader: Loader) -> bool:
    return any(_is_assigned(program, loader, name) for name in ("worker_init_fn", "generator"))


def _is_assigned(program: Program, loader: Loader, name: str) -> bool:
    writes = (each for each in program.trace.writes_to(name) if each.node and each.time > loader.init.time)
    return any(each.owner is loader.value for each in writes)


def outgrows_copy(program: Program, loader: Loader) -> bool:
    """Whether a copy would give other batches: a subclass has begun its walk already, or what it reads changes."""
    code = [each for cls in classes_of(loader.value) for each in code_run(cls, "__iter__")]
    if code and not any(map(_asks_base, code)):
        return True
    first = min((each.op.time for each in program.passes if each.loader is loader), default=0)
    writes = (each for name in {"collate_fn", *_attributes_in(code)} for each in program.trace.writes_to(name))
    return any(
        each.node and each.owner is loader.value and (each.time > first or each.place.loops != loader.init.place.loops)
        for each in writes
    )
