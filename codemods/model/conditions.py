"""Conditions that tell apart the runs of one statement, such as its training and its evaluation runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from codemods.index.expectations import implied
from codemods.index.trace import Trace
from codemods.index.values import (
    Choice,
    Const,
    Function,
    Guard,
    Made,
    Object,
    Op,
    Place,
    Value,
    constant,
    options,
    origins,
    without_grad,
)
from codemods.model.facts import Pass
from codemods.model.program import Program

WITH_GRAD = "@torch.is_grad_enabled()"
Fact: TypeAlias = tuple[frozenset[str], bool]  # the gist of a test, and its outcome


def condition(trace: Trace, wanted: Sequence[Place], others: Sequence[Place]) -> str | None:
    """Code that is true at each of `wanted` and false at each of `others`; '' if there are no others."""
    if not others:
        return ""
    visible = [trace.variables(place) for place in (*wanted, *others)]
    for name in visible[0]:
        known = [constant(variables.get(name)) for variables in visible]
        values = [each.value for each in known if isinstance(each, Const)]
        yes, no = values[: len(wanted)], values[len(wanted) :]
        if len(values) < len(known) or any(value != yes[0] for value in yes) or yes[0] in no:
            continue
        if isinstance(yes[0], bool):
            if all(bool(value) != yes[0] for value in no):
                return name if yes[0] else f"not {name}"
        elif isinstance(yes[0], str) and yes[0].isidentifier():
            return f"{name} == {yes[0]!r}"
    if all(map(without_grad, others)) and not any(map(without_grad, wanted)):
        return WITH_GRAD
    for name in visible[0]:
        are_none = [is_none(variables.get(name)) for variables in visible]
        if are_none[0] is not None and are_none == [are_none[0]] * len(wanted) + [not are_none[0]] * len(others):
            return f"{name} is None" if are_none[0] else f"{name} is not None"
    return None


def is_none(value: Value | None) -> bool | None:
    """None unless that is sure."""
    if (known := constant(value)) is not None:
        return known.value is None
    made = [
        type(each) in (Object, Function) or (type(each) is Op and each.name.startswith("torch."))
        for each in options(value)
    ]
    return False if made and all(made) else None


def when_training(program: Program, walk: Pass) -> str | None:
    """The condition under which the statement of a training pass trains."""
    walks = [each for each in program.passes if each.op.node is walk.op.node]
    wanted = {each.op.place.time: each.op.place for each in walks if each in program.training_passes}
    others = [run for run in program.trace.runs[walk.op.place.statement] if run.time not in wanted and not run.dormant]
    is_mixed = any(each.op.place.time in wanted for each in walks if each not in program.training_passes)
    return None if is_mixed else condition(program.trace, list(wanted.values()), others)


def gist(test: Value | None) -> frozenset[str]:
    """The same for two evaluations of one test on the same settings."""
    return frozenset(map(_label, origins(test) if test else ()))


def _label(value: Value) -> str:
    """Two flags that branches set hold the same constants, so they are known by where that is."""
    if type(value) is Choice:
        return str(value.place)
    return repr(value) if type(value) is Const else getattr(value, "name", "")


def facts(outcomes: Iterable[tuple[Value, bool]]) -> set[Fact]:
    return {(gist(test), holds) for each in outcomes for test, holds in implied(*each).items()}


def facts_of(guards: Iterable[Guard]) -> set[Fact]:
    return facts((each.test, each.taken) for each in guards if not each.decided)


def needed_for(values: Iterable[Value], place: Place) -> set[Fact]:
    """What must hold for any of these to have been made, and is not known at `place`."""
    own = [{*each.place.guards} - {*place.guards} if isinstance(each, Made) else set() for each in values]
    return set.intersection(*map(facts_of, own)) - facts_of(place.guards) if own and all(own) else set()
