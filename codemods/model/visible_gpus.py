"""When a program chooses its visible GPUs, and whether a late choice can be made before the group starts."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import NamedTuple

from codemods.index.libraries import gives_unseen
from codemods.index.syntax import last_name
from codemods.index.trace import Trace
from codemods.index.values import Const, Guard, Lib, Op, Place, Value, Write, all_origins, inputs, slot_name
from codemods.model.program import Program
from codemods.model.timeline import exclusive

USES_GPU = (".cuda", ".to", "torch.cuda.set_device", "torch.cuda.current_device", "torch.load", "torch.cuda.Stream")
_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES")
_PURE_CALLS = ("str", "map", "len", "range", "join", "format", "split", "strip", "replace")
_ONLY_READ = (*(f".{name}" for name in _PURE_CALLS), ".get", ".items", ".keys", ".values", ".startswith", ".lower")
_ONLY_SHOW = ("logging.", "loguru.", "pprint.", "json.dump", "yaml.dump", "yaml.safe_dump", "pickle.dump")


class Choosing(NamedTuple):
    """`tests` are those around the assignment that the group's start is not under."""

    statement: ast.Assign
    tests: list[tuple[ast.expr, bool]]


def choices_of_gpus(program: Program) -> list[Write]:
    """The assignments of CUDA_VISIBLE_DEVICES before training."""
    end, writes = program.backwards[0].op.time, program.trace.writes_to(("[]", "CUDA_VISIBLE_DEVICES"))
    return [each for each in writes if each.node and isinstance(each.owner, Lib) and each.time < end]


def last_choice(program: Program, talks: list[Op]) -> Write | None:
    """Leaving out one that repeats an early line instead of all that talked before, as for another experiment."""
    choices = choices_of_gpus(program)
    early = {write.node for write in choices if write.time < talks[0].time}
    for write in reversed(choices):
        earlier = [op for op in talks if op.time < write.time]
        if not (write.node in early and earlier and all(exclusive(op.place, write.place) for op in earlier)):
            return write
    return None


def choices_to_advance(trace: Trace, start: Place, last: Write) -> list[Choosing]:
    """Those from `start` to `last`, if all give the same at `start`, and none came too late for CUDA before."""
    asking = (op for op in trace.named("torch.cuda.*") if "seed" not in op.name)
    if any(op.time < last.time for op in (*asking, *trace.named_or_given(USES_GPU, "device"))):
        return []
    writes = (each for name in _VARIABLES for each in trace.writes_to(("[]", name)))
    late = [each for each in writes if each.node and type(each.owner) is Lib and start.time < each.time <= last.time]
    found = [_choosing(trace, start, each.place) for each in sorted(late, key=lambda each: each.time)]
    return [each for each in found if each] if all(found) else []


def _choosing(trace: Trace, start: Place, place: Place) -> Choosing | None:
    statement, guards = place.statement, [each for each in place.guards if each not in start.guards]
    is_alone = type(statement) is ast.Assign and len(statement.targets) == len(trace.runs[statement]) == 1
    if (
        type(statement) is not ast.Assign
        or not is_alone
        or place.loops
        or not _is_same_at(trace, start, place, statement)
    ):
        return None
    tests = [_test_at(trace, start, guard) for guard in guards]
    return Choosing(statement, [each for each in tests if each]) if all(tests) else None


def _test_at(trace: Trace, start: Place, guard: Guard) -> tuple[ast.expr, bool] | None:
    if type(guard.node) is ast.If and _is_same_at(trace, start, guard.place, guard.node.test):
        return guard.node.test, guard.taken
    return None


def _is_same_at(trace: Trace, start: Place, place: Place, code: ast.AST) -> bool:
    """Whether `code`, which runs at `place`, only computes, and from what is there at `start` already."""
    nodes, then, now = list(ast.walk(code)), trace.variables(start), trace.variables(place)
    names = {each.id for each in nodes if type(each) is ast.Name}
    names -= {each.id for each in nodes if type(each) is ast.Name and type(each.ctx) is ast.Store}
    callees = (last_name(each.func) for each in nodes if type(each) is ast.Call)
    is_pure = all(name in _PURE_CALLS for name in callees) and ast.NamedExpr not in map(type, nodes)
    calls_project = any(frame.call in nodes for frame in trace.frames)
    if place.source is not start.source or not is_pure or calls_project:
        return False
    if any(then.get(name) is not now.get(name) for name in names):
        return False
    keys = {getattr(each, "attr", None) or getattr(each, "value", None) for each in nodes}
    held = {now[name] for name in names & now.keys()}
    for _ in keys:
        held |= {part for each in held for key, part in each.slots.items() if slot_name(key) in keys}
    return not _may_change(trace, all_origins(held), keys, start.time, place.time)


def _may_change(trace: Trace, values: set[Value], keys: set[object], start: int, end: int) -> bool:
    values = {each for each in values if type(each) not in (Const, Lib)}
    tables = [*trace.named("builtins.vars"), *(each.slots.get("__dict__") for each in values)]
    values |= {each for each in tables if type(each) is Op and not values.isdisjoint(each.args[:1])}
    names = (slot_name(each.key) for each in trace.writes_between(start, end) if each.owner in values)
    return (
        any(name in keys or not str(name).isidentifier() for name in names)
        or any(not values.isdisjoint(_open_to_change(op)) for op in trace.between(start, end))
        or not values.isdisjoint(trace.containers_changed(start, end))
    )


def _open_to_change(op: Op) -> Iterable[Value]:
    if op.name.startswith(".") or op.name == "setitem":
        return () if op.name in _ONLY_READ else (op.args[0], op.kwargs.get("namespace", op))
    is_unseen = gives_unseen(op.name) and not op.name.startswith(_ONLY_SHOW)
    return (each for each in inputs(op) if is_unseen and each.slots)
