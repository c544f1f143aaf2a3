"""What makes the order of a later pass, or of a later batch, depend on more than the first seed."""

from __future__ import annotations

import ast

from codemods.index.trace import Trace
from codemods.index.values import Choice, Class, Function, Object, Op, Place, Value, is_op, origins
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.randomness import Randomness
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import classes_of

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
    lazy = [cls for cls in classes_of(*origins(*_samplers(loader))) if _draws_lazily(cls)]
    if not lazy:
        return False
    timeline = program.derive(Timeline)
    return any(map(_keeps_its_place, lazy)) or any(map(timeline.in_batch_loop, _changes(program, loader)))


def _drawing_methods(cls: Class) -> list[ast.AST]:
    return [each.node for name in ("__iter__", "__next__") if type(each := cls.member(name)) is Function]


def _draws_lazily(cls: Class) -> bool:
    return bool(cls.member("__next__")) or any(map(_yields, _drawing_methods(cls)))


def _keeps_its_place(cls: Class) -> bool:
    methods = _drawing_methods(cls)
    named = {node.attr for each in methods for node in ast.walk(each) if type(node) is ast.Attribute}
    own = (each.node for each in cls.slots.values() if type(each) is Function)
    return any(map(_assigns_own, (*methods, *(each for each in own if getattr(each, "name", "") in named))))


def _yields(function: ast.AST) -> bool:
    return any(isinstance(each, (ast.Yield, ast.YieldFrom, ast.GeneratorExp)) for each in ast.walk(function))


def _assigns_own(method: ast.AST) -> bool:
    """Whether it assigns an attribute or an item of one, or takes an element out of one."""
    for node in ast.walk(method):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                return True
            case ast.Attribute(changed, "pop" | "popleft") | ast.Subscript(changed, ctx=ast.Store()):
                while type(changed) is ast.Subscript:
                    changed = changed.value
                if type(changed) is ast.Attribute:
                    return True
    return False


def _samplers(loader: Loader) -> list[Value]:
    return [each for name in ("sampler", "batch_sampler") if (each := loader.argument(name))]


def _changes(program: Program, loader: Loader) -> list[Place]:
    """Where training changes the loader's sampler, or what that was made from."""
    trace, timeline, given = program.trace, program.derive(Timeline), _samplers(loader)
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
