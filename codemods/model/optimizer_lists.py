"""Steps in a loop over optimizers, whose variable names only one of them."""

from __future__ import annotations

from collections.abc import Collection

from codemods.index.values import Loop, Object, Place, Value, members, options
from codemods.model.program import Program


def steps_each(receiver: Value | None, loops: Collection[Loop]) -> bool:
    """Whether one of the loops steps several optimizers in turn."""
    stepped = {*options(receiver)}
    return len(stepped) > 1 and any(stepped <= {*members(options(each.element), depth=1)} for each in loops)


def listing_of(program: Program, receiver: Value | None, place: Place) -> str | None:
    """An expression that walks just these optimizers."""
    for text, value in program.trace.spellings(place):
        if options(value) and all(_holds_only(each, options(receiver)) for each in options(value)):
            kinds = {getattr(each, "kind", "") == "dict" for each in options(value)}
            if {*members([value], depth=1)} >= {*options(receiver)} and len(kinds) == 1:
                return f"{text}.values()" if True in kinds else text
    return None


def _holds_only(value: Value, optimizers: Collection[Value]) -> bool:
    if type(value) is not Object or value.kind not in ("list", "tuple", "dict"):
        return False
    return all(each in optimizers for each in members(value.contents(), depth=0))
