"""Conditions that tell apart the runs of one statement, such as its training and its evaluation runs."""

from __future__ import annotations

from collections.abc import Sequence

from codemods.index.trace import Trace
from codemods.index.values import Const, Place, constant, without_grad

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
    return None
