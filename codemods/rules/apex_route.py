"""Makes the scaler, and fills in how each edit reaches it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from codemods.edits import AddParameter, Edit, Enclose, Insert, SetArgument
from codemods.index.syntax import statement_of
from codemods.model.amp_route import Route, Site, conjunction, find_route
from codemods.model.amp_setup import FP16_OPTIMIZERS, Setup, fixed_scale, initial_scale, loss_scale
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import ENABLED, OR_ALREADY, SCALER, amp_call, say
from codemods.rules.base import Proposal


def own_route(program: Program, proposals: list[Proposal], private: bool = True) -> Route:
    edits = [edit for proposal in proposals for edit in proposal.edits]
    scalers, flags = ([_site(edit) for edit in edits if hole in _code(edit)] for hole in (SCALER, ENABLED))
    return find_route(program, dict.fromkeys(scalers), dict.fromkeys(flags), private)


def routed(program: Program, proposals: list[Proposal], route: Route) -> Iterator[Proposal]:
    for proposal in proposals:
        yield replace(proposal, edits=tuple(_filled(edit, route) for edit in proposal.edits))
    for setup in route.leading if route.home else ():
        edits = [*_definition(program, setup, route)]
        edits += [AddParameter(source, function, "%scaler") for function, source in route.parameters.items()]
        edits += [SetArgument(source, call, "%scaler", text) for call, (source, text) in route.arguments.items()]
        yield say(codes.INITIALIZE, setup, "one GradScaler takes over the loss scale", *edits)
        if loss_scale(setup) is not None:
            yield say(codes.DIFFERS, setup, "with a fixed loss scale, a step whose gradients overflow is now skipped")


def _code(edit: Edit) -> str:
    return edit.header if isinstance(edit, Enclose) else getattr(edit, "code", "")


def _site(edit: Edit) -> Site:
    return edit.source, statement_of(edit.source, edit.node)  # type: ignore[union-attr]


def _filled(edit: Edit, route: Route) -> Edit:
    code = _code(edit)
    if SCALER not in code and ENABLED not in code:
        return edit
    statement = _site(edit)[1]
    flag = route.flags.get(statement)
    code = code.replace(SCALER, route.scalers.get(statement, ""))
    code = (
        code.replace(ENABLED, f"enabled={flag}")
        if flag
        else re.sub(f"(, )?{ENABLED}({re.escape(OR_ALREADY)})?", "", code)
    )
    return replace(edit, **{"header" if isinstance(edit, Enclose) else "code": code})  # type: ignore[arg-type]


def _definition(program: Program, setup: Setup, route: Route) -> Iterator[Edit]:
    statement, tests = setup.place.statement, []
    if route.anchor and route.lifted is not None and _is_known_early(setup):
        statement, tests = route.anchor, route.lifted
    elif route.anchor:
        yield Insert(setup.source, route.anchor, f"{route.home} = {amp_call(program, 'GradScaler', 'enabled=False')}")
    yield Insert(setup.source, statement, f"{route.home} = {_scaler(program, setup, tests)}")
    limits = {"fixed": None if fixed_scale(program) else loss_scale(setup)}
    limits |= {"smallest": setup.written("min_loss_scale"), "largest": setup.written("max_loss_scale")}
    if given := "".join(f", {name}={ast.unparse(node)}" for name, node in limits.items() if node):
        yield Insert(setup.source, statement, f"@limit_loss_scale({route.home}{given})")


def _is_known_early(setup: Setup) -> bool:
    """Whether the loss scale can be worked out even where mixed precision is off."""
    limits = (loss_scale(setup), setup.written("min_loss_scale"), setup.written("max_loss_scale"), initial_scale(setup))
    return not any(isinstance(node, ast.Name) for limit in limits if limit for node in ast.walk(limit))


def _scaler(program: Program, setup: Setup, tests: list[ast.expr]) -> str:
    flag, fixed, start = conjunction([*tests, *setup.terms]), fixed_scale(program), initial_scale(setup)
    arguments = [f"init_scale={fixed or ast.unparse(start)}"] if start else [f"init_scale={fixed}"] if fixed else []
    if setup.kind in FP16_OPTIMIZERS and not fixed and (settings := setup.written("dynamic_loss_args")):
        names = {"init_scale": "init_scale", "scale_window": "growth_interval"}
        pairs = zip(getattr(settings, "keys", ()), getattr(settings, "values", ()), strict=True)
        arguments = [f"{names[k.value]}={ast.unparse(v)}" for k, v in pairs if getattr(k, "value", None) in names]
    return amp_call(program, "GradScaler", *arguments, f"enabled={flag}" if flag else "")
