"""No edit that deals with the other ranks goes into a function that a library also calls for one rank alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from codemods.edits import Edit, helpers_in
from codemods.findings import Code
from codemods.helpers import uses_group
from codemods.index.syntax import statement_of
from codemods.model.called_aside import is_called_aside
from codemods.model.program import Program
from codemods.rules.base import Proposal

CALLED_ASIDE = Code(
    "GEN008",
    "called-for-one-rank",
    "blocker",
    "The migration must make the processes agree here. But a dataset, an optimizer or a custom `backward` calls this "
    "function too, in each process for itself. It would hang there, or mix the processes' samples.",
    "Give one of the two callers a function of its own, and run ddpmigrate again.",
)
CODES = (CALLED_ASIDE,)


def without_edits_aside(program: Program, proposals: Iterable[Proposal]) -> Iterator[Proposal]:
    """A finding that stands alone is left to a person. One that others depend on stops them all."""
    for proposal in proposals:
        if not any(_is_aside(program, each) for each in proposal.edits):
            yield proposal
            continue
        message = f"{proposal.message}, and a library also calls this function for each process alone"
        yield replace(proposal, edits=(), message=message)
        if proposal.group:
            yield Proposal(CALLED_ASIDE, proposal.source, proposal.node, "a library also calls this function")


def _is_aside(program: Program, edit: Edit) -> bool:
    node, helpers = getattr(edit, "node", None), helpers_in(edit)
    if node is None or not helpers or statement_of(edit.source, node) not in program.trace.runs:
        return False
    return is_called_aside(program, edit.source, node) and any(map(uses_group, helpers))
