"""Conditions that tell apart the runs of one statement, such as its training and its evaluation runs."""

from __future__ import annotations

from collections.abc import Sequence

from codemods.index.trace import Trace
from codemods.index.values import Const, Function, Object, Op, Place, Value, constant, options, without_grad
from codemods.model.facts import Pass
from codemods.model.program import Program

WITH_GRAD = "@torch.is_grad_enabled()"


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
        is_none = [_is_none(variables.get(name)) for variables in visible]
        if is_none[0] is not None and is_none == [is_none[0]] * len(wanted) + [not is_none[0]] * len(others):
            return f"{name} is None" if is_none[0] else f"{name} is not None"
    return None


def _is_none(value: Value | None) -> bool | None:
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
