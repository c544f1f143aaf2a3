"""An argument that a call gets through `*` or `**` is written nowhere that a rule could change it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace

from codemods.edits import SetArgument
from codemods.findings import Code
from codemods.index.syntax import argument_node
from codemods.model.program import Program
from codemods.rules.base import Proposal

HIDDEN_ARGUMENT = Code(
    "GEN007",
    "hidden-argument",
    "blocker",
    "The migration must change an argument of this call, and the call gets it through `*` or `**`.",
    "Write that argument out in the call, and run ddpmigrate again.",
)
CODES = (HIDDEN_ARGUMENT,)


def without_hidden_arguments(program: Program, proposals: Iterable[Proposal]) -> Iterator[Proposal]:
    """A finding that stands alone is left to a person. One that others depend on stops them all."""
    for proposal in proposals:
        hidden = [each for each in proposal.edits if type(each) is SetArgument and _is_hidden(program, each)]
        yield replace(proposal, edits=()) if hidden else proposal
        for edit in hidden if proposal.group else ():
            yield Proposal(HIDDEN_ARGUMENT, edit.source, edit.node, f"we must set `{edit.name}` here")


def _is_hidden(program: Program, edit: SetArgument) -> bool:
    call = edit.node
    if argument_node(call, edit.position, edit.name):
        return False
    is_spread = edit.position is not None and ast.Starred in map(type, call.args[: edit.position + 1])
    is_given = any(edit.name in op.kwargs for op in program.trace.by_node.get(call, ()))
    return is_spread or (is_given and any(each.arg is None for each in call.keywords))
