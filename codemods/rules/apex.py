"""Takes a program off apex. The parts are converted first; the scaler's route and the imports depend on them all."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.model.amp_names import apex_names
from codemods.model.amp_route import SHARED, Route
from codemods.model.amp_setup import setups
from codemods.model.program import Program
from codemods.rules.apex_amp import initialize
from codemods.rules.apex_casts import casts
from codemods.rules.apex_fused import fused
from codemods.rules.apex_imports import cleaned_up
from codemods.rules.apex_masters import masters
from codemods.rules.apex_parallel import parallel
from codemods.rules.apex_route import own_route, routed
from codemods.rules.apex_state import state
from codemods.rules.apex_steps import steps
from codemods.rules.base import Proposal


def leave_apex(program: Program) -> Iterator[Proposal]:
    if not program.derive(apex_names).bindings:
        return
    proposals = list(routed(program, program.derive(_conversions), _agreed_route(program)))
    yield from proposals
    yield from cleaned_up(program, proposals)


def _conversions(program: Program) -> list[Proposal]:
    return [each for rule in (initialize, steps, masters, state, casts, parallel, fused) for each in rule(program)]


def _preferred_route(program: Program) -> Route:
    return own_route(program, program.derive(_conversions))


def _agreed_route(program: Program) -> Route:
    """Programs that share an edited file must reach the scaler in one way."""
    route = program.derive(_preferred_route)
    files = {edit.source for proposal in program.derive(_conversions) for edit in proposal.edits}
    for other in program.others if route.home != SHARED else ():
        shares_files = any(each.source in files for each in other.trace.modules.values())
        if shares_files and other.derive(setups) and _disagrees(route, other):
            return own_route(program, program.derive(_conversions), private=False)
    return route


def _disagrees(route: Route, other: Program) -> bool:
    shared = [each for each in (*route.scalers, *route.flags) if each in other.trace.runs]
    shares_setup = any(setup.place.statement in other.trace.runs for setup in route.leading)
    if not (shared or shares_setup):
        return False
    theirs = other.derive(_preferred_route)
    differs = any(
        route.scalers.get(each) != theirs.scalers.get(each) or route.flags.get(each) != theirs.flags.get(each)
        for each in shared
    )
    is_same = (route.home, route.anchor, route.parameters) == (theirs.home, theirs.anchor, theirs.parameters)
    return differs or (shares_setup and not is_same)
