"""The tests that steer training. Each is given with whether ranks that differ on it would hang or drift apart."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.index.names import STOPS
from codemods.index.syntax import goes_on
from codemods.index.trace import OptionalItems
from codemods.index.values import Guard, Loop, Object, Op, Place, Value, all_origins, is_op, members, options, reached
from codemods.model.effects import Effects
from codemods.model.file_races import FileRaces
from codemods.model.launch import rank_guards
from codemods.model.own_gradients import weight_gradients
from codemods.model.program import Program
from codemods.model.state_changes import new_data, state_changes
from codemods.model.timeline import Timeline


def common_loops(program: Program) -> set[Loop]:
    """Those that every rank must go round equally often."""
    return {loop for op in _exchanges(program) for loop in op.place.loops} | program.derive(_driving_loops)


def _driving_loops(program: Program) -> set[Loop]:
    """Those that take from a generator which trains. The trace has its work where it is made."""
    frames = {place.frame for each in program.backwards for place in each.op.place.stack()}
    generators = {each.result for each in frames if each.yields}
    if not generators:
        return set()

    def drives(value: Value | None) -> bool:
        return not generators.isdisjoint(reached(options(value), _walked_by))

    asking = (op for op in program.trace.named("builtins.next", ".send") if drives(op.argument(0)))
    return {each for each in program.trace.loops if drives(each.over)}.union(*(op.place.loops for op in asking))


def _walked_by(iterator: Value) -> list[Value]:
    if type(iterator) is Object and iterator.init:
        return members(iterator.init.args, depth=0)
    return members(iterator.args, depth=0) if type(iterator) is Op and iterator.name.startswith("itertools.") else []


def _exchanges(program: Program) -> list[Op]:
    return [*program.lockstep, *program.forwards_of_copies, *program.derive(weight_gradients)]


def decisions(program: Program) -> dict[Guard, bool]:
    effects = program.derive(Effects)
    recording = {guard: False for each in (*effects.writes, *effects.opened) for guard in each.place.guards}
    deciding = {guard: True for place in _common_places(program) for guard in place.guards}
    distinct: dict[object, tuple[Guard, bool]] = {}
    for guard, must_agree in (recording | deciding).items():
        if not rank_guards(program, guard.place):
            distinct.setdefault((guard.test, guard.node, must_agree), (guard, must_agree))
    return dict(distinct.values())


def _common_places(program: Program) -> list[Place]:
    """Those that every rank must reach if one does."""
    trace, timeline, loops = program.trace, program.derive(Timeline), common_loops(program)
    ops = [*_exchanges(program), *trace.named(".step", ".load_state_dict", ".requires_grad_")]
    ops += [*new_data(program), *program.derive(FileRaces).meetings]
    ops += [op for op in trace.named(*STOPS) if timeline.in_training_loop(op.place)]
    changes = (
        each for each in program.derive(state_changes) if each.sets_rate or timeline.in_training_loop(each.place)
    )
    places = [*(op.place for op in ops), *(each.place for each in changes)]
    for leaving in trace.exits:
        own = [loop for loop in leaving.place.loops if loop.place.frame is leaving.place.frame]
        left = own if isinstance(leaving.node, ast.Return) else [] if isinstance(leaving.node, ast.Raise) else own[-1:]
        is_way_out = isinstance(leaving.node, ast.Raise) and _is_caught(leaving.place, loops)
        places += [leaving.place] if is_way_out or loops.intersection(left) else []
    return places


def _is_caught(raising: Place, loops: set[Loop]) -> bool:
    """Whether an error is a way to leave a step or a loop, and does not end the job."""
    tries = [block.node for block in raising.context.blocks if isinstance(block.node, ast.Try)]
    is_suppressed = any(is_op(block.value, "contextlib.suppress") for block in raising.context.blocks)
    is_handled = any(goes_on(each) for node in tries for each in node.handlers)
    return not loops.isdisjoint(raising.loops) and (is_handled or is_suppressed)


def choices_of_items(program: Program, results: Iterable[Value]) -> dict[Guard, bool]:
    """As in `if mask.any(): losses.append(...)`, for the containers that flow into some results."""
    trace, timeline = program.trace, program.derive(Timeline)
    loops = timeline.training_loops
    writes = trace.writes_between(loops[0].start, loops[-1].end) if loops else []
    added = trace.optional_items + [
        OptionalItems(owner, [new], [each for each in place.guards if each.place.time > owner.time])
        for owner, key, new, _, place, node, _ in writes
        if node and new and type(key) is tuple and type(owner) is Object
    ]
    added = [each for each in added if loops and any(timeline.in_batch_loop(guard.place) for guard in each.guards)]
    needed = all_origins(results, ends=("output",)) if added else set()
    found: dict[Guard, bool] = {}
    for container, items, guards in added:
        is_in_loss = not program.gradient_path.isdisjoint(items) and container.time > loops[0].start
        if is_in_loss or container in needed or any(each in needed and each.time > container.time for each in items):
            found |= {
                each: is_in_loss or found.get(each, False) for each in guards if not rank_guards(program, each.place)
            }
    return found
