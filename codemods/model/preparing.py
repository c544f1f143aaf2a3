"""How the other ranks keep in step when rank 0 alone runs a command, or changes a folder or a file."""

from __future__ import annotations

import ast

from codemods.blocks import statements
from codemods.index.expectations import is_parsed_arguments
from codemods.index.libraries import gives_unseen
from codemods.index.syntax import goes_on
from codemods.index.values import Op, Place, all_origins, is_op
from codemods.model.access import Access, allows_existing, spelling
from codemods.model.effects import Effects
from codemods.model.facts import is_statement
from codemods.model.file_calls import UNSENDABLE
from codemods.model.launch import all_ranks_meet
from codemods.model.program import Program

_STEERING = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Break, ast.Continue, ast.Return)


def is_awaited(program: Program, preparation: Access) -> bool:
    """Not in a thread, say, or on the way out after an error that one rank may have alone."""
    handlers = (guard.node for guard in preparation.place.guards if isinstance(guard.node, ast.ExceptHandler))
    return all(map(goes_on, handlers)) and all_ranks_meet(program, preparation.place)


def awaited(program: Program) -> list[Access]:
    """All that the other ranks wait for while rank 0 does it."""
    preparations = (each for each in program.derive(Effects).preparations if is_awaited(program, each))
    return [*preparations, *program.derive(shared_outcomes)]


def shared_outcomes(program: Program) -> list[Access]:
    """The calls whose result, or whose error, decides how every rank goes on."""
    effects = program.derive(Effects)
    found = [each for each in effects.preparations if not is_statement(each.op) or survives_errors(each.place)]
    if program.leaves_data_parallel:
        found += [each for each in effects.writes if _error_steers(effects, each)]
        found += [each for each in effects.folders if not allows_existing(each) and _refusal_matters(program, each)]
    calls = (each for each in found if isinstance(each.node, ast.Call) and each.op.name not in UNSENDABLE)
    return [each for each in calls if effects.on_every_rank(each) and is_awaited(program, each)]


def attempt_around(place: Place) -> ast.Try | None:
    parent = place.source.parents[place.statement]
    return parent if isinstance(parent, ast.Try) and place.statement in parent.body and parent.handlers else None


def survives_errors(place: Place) -> bool:
    blocks = place.context.blocks
    handlers = (each for block in blocks if isinstance(block.node, ast.Try) for each in block.node.handlers)
    return any(map(goes_on, handlers)) or any(is_op(block.value, "contextlib.suppress") for block in blocks)


def _error_steers(effects: Effects, access: Access) -> bool:
    """Whether the function's own `try` does more on an error, or without one, than to say so."""
    blocks = (each.node for each in access.place.context.blocks if each.place.frame is access.place.frame)
    for attempt in (each for each in blocks if isinstance(each, ast.Try) and any(map(goes_on, each.handlers))):
        waits = {each.place.statement for each in effects.preparations}
        ways = [*attempt.body, *attempt.orelse, *(each for handler in attempt.handlers for each in handler.body)]
        later = (each for each in statements(ways) if each.lineno > access.place.statement.lineno)
        if any(isinstance(each, _STEERING) or each in waits for each in later):
            return True
    return False


def _refusal_matters(program: Program, folder: Access) -> bool:
    """If every rank made the folder, all but one would be told that it is there."""
    effects = program.derive(Effects)
    if attempt := attempt_around(folder.place):
        ends = not all(map(goes_on, attempt.handlers))
        return ends or _error_steers(effects, folder) or _handler_asks_more(program, folder, attempt)
    return effects.refuses_reuse(folder) and survives_errors(folder.place)


def _handler_asks_more(program: Program, folder: Access, attempt: ast.Try) -> bool:
    """Than what the error was, and whether the folder is there: for an option, or for what the folder holds."""
    inside = set(statements([each for handler in attempt.handlers for each in handler.body]))
    tests = [guard.test for guard in program.trace.guards if guard.node in inside]
    probes = program.derive(Effects).probes
    own = {each.op for each in probes if spelling(each.path) == spelling(folder.path)}
    behind = all_origins(tests, last=own) - own
    return any(map(is_parsed_arguments, behind)) or any(each.op in behind for each in probes)


def may_undo_its_cause(program: Program, preparation: Access) -> bool:
    """Whether it is the first after a failure, or a look into a file, that a slow rank would find mended."""
    guards, effects = preparation.place.guards, program.derive(Effects)
    if any(each.place.guards == guards and each.op.time < preparation.op.time for each in effects.preparations):
        return False
    reads = {each.op for each in effects.reads} - {each.op for each in effects.probes}  # rank 0 probes for all
    behind = all_origins((guard.test for guard in guards), ends=("attr", "item", "each", "call", "output"))
    looks = (op for op in behind if type(op) is Op and "." in op.name and (op in reads or _may_look(op)))
    return any(isinstance(guard.node, ast.ExceptHandler) for guard in guards) or any(looks)


def _may_look(op: Op) -> bool:
    return gives_unseen(op.name) and not op.name.startswith(("helper.", "argparse.", "pathlib.", "glob.", "sys."))
