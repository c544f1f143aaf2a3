"""What makes the order of a later pass, or of a later batch, depend on more than the first seed."""

from __future__ import annotations

import ast

from codemods.index.trace import Trace
from codemods.index.values import Choice, Object, Op, Place, Value, is_op, origins
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.randomness import Randomness
from codemods.model.samplers import Drawing, samplers_given
from codemods.model.timeline import Timeline

_CHANGES = ("setitem", ".fill", "random.shuffle", "numpy.random.shuffle")
_METHODS = ("append", "extend", "insert", "remove", "pop", "clear", "sort", "reverse")


def order_change(program: Program, loader: Loader) -> Place | None:
    """Where the script restores a random state, or seeds or changes the loader's sampler while it trains."""
    timeline = program.derive(Timeline)
    for op in program.derive(Randomness).seeds:
        if op.name == "torch.set_rng_state" or timeline.in_training_loop(op.place):
            return op.place
    return next(iter(_changes(program, loader)), None)


def draws_step_by_step(program: Program, loader: Loader) -> bool:
    """Whether a sampler of the project's has a state that changes in the middle of a pass."""
    drawing = Drawing(samplers_given(loader))
    if drawing.goes_on_where_it_stopped:
        return True
    return drawing.is_lazy and any(map(program.derive(Timeline).in_batch_loop, _changes(program, loader)))


def _changes(program: Program, loader: Loader) -> list[Place]:
    """Where training changes the loader's sampler, or what that was made from."""
    trace, timeline, given = program.trace, program.derive(Timeline), samplers_given(loader)
    if not given or not timeline.training_loops:
        return []
    holders = {each for each in origins(*given) if isinstance(each, (Op, Object))} | {loader.value}
    start, end = timeline.training_loops[0].start, timeline.training_loops[-1].end
    changes = [(each.owner, each.place) for each in trace.writes_between(start, end) if each.node]
    ops = (op for op in trace.between(start, end) if op.name in _CHANGES or op.name.endswith("_"))
    changes += [(op.args[0], op.place) for op in ops if op.args]
    changes += _list_changes(trace, start, end)
    return [place for owner, place in changes if _is_part_of(owner, holders)]


def _list_changes(trace: Trace, start: int, end: int) -> list[tuple[Value, Place]]:
    """The trace applies these to the list, and records no op for them."""
    found = []
    for place in (each for each in trace.places if start < each.time < end):
        match place.statement:
            case ast.Expr(ast.Call(ast.Attribute(owner, method))) if method in _METHODS:
                found += [(value, place)] if (value := trace.value_of(owner, place)) else []
    return found


def _is_part_of(value: Value, holders: set[Value]) -> bool:
    owners = origins(value, stop=lambda each: not isinstance(each, Choice) and not is_op(each, "attr", "item"))
    return not holders.isdisjoint(owners)
