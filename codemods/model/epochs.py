"""Where `set_epoch` can go: a statement that runs once before each pass, and sees the loader and a counter."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.syntax import enclosing
from codemods.index.values import Loop, Op, Place, Value, constant, is_op, options
from codemods.model.facts import Pass
from codemods.model.program import Program

_COUNTERS = ("builtins.range", "itertools.count", "tqdm.trange")


@dataclass(frozen=True)
class EpochSite:
    place: Place
    loader: str
    counter: str | None


def repeating_loop(each: Pass) -> Loop | None:
    loops = each.op.place.loops
    return loops[-1] if loops else None


def recurs(program: Program, each: Pass) -> bool:
    """Whether a function that calls itself repeats the pass over one loader."""
    frames = (place.frame for place in each.op.place.stack() if place.frame.time > each.loader.init.time)
    return any(frame.function and frame.function.node in program.trace.recursive for frame in frames)


def epoch_sites(program: Program, each: Pass) -> list[EpochSite]:
    """Innermost first. Every run of such a statement has this kind of loader under that name."""
    trace, loop = program.trace, repeating_loop(each)
    found = []
    for place in reversed(each.op.place.stack()):
        if loop is not None and loop not in place.loops:
            break
        if isinstance(place.statement, ast.While) or is_deferred(place, each.op):
            continue
        runs = [run for run in trace.runs.get(place.statement, ()) if not run.dormant]
        spelled = [dict(trace.spellings(run)) for run in runs]
        mine = dict(trace.spellings(place))
        loader = next(
            (
                text
                for text, value in mine.items()
                if options(value) == [each.loader.value] and all(_is_alike(other.get(text), each) for other in spelled)
            ),
            None,
        )
        counter = next((text for text, value in mine.items() if loop and is_counter(value, loop)), None)
        if loader is not None:
            counter = (
                counter if len(each.op.place.loops) == 1 or program.is_distributed else None
            )  # it starts afresh in an outer loop
            found.append(EpochSite(place, loader, counter))
    return found


def _is_alike(value: Value | None, each: Pass) -> bool:
    return bool(options(value)) and all(
        getattr(option, "node", None) is each.loader.init.node for option in options(value)
    )


def is_deferred(place: Place, op: Op) -> bool:
    """A comprehension may make many passes in one statement."""
    around = enclosing(place.source, op.node) if place.source is op.place.source else ()
    return any(isinstance(node, ast.Lambda) for node in around) or (
        place.time == op.place.time and bool(op.place.loops) and op.place.loops[-1].place.time == place.time
    )


def is_counter(value: Value, loop: Loop) -> bool:
    """Whether `value` is the loop's own running number."""
    if isinstance(value, Op) and value.name in ("+", "-") and constant(value.args[1]):
        return is_counter(value.args[0], loop)
    if len(options(value)) != 1 or options(value) != options(loop.element):
        return False
    element = options(value)[0]
    return isinstance(element, Op) and element.name == "each" and is_op(element.args[0], *_COUNTERS)
