"""With several processes a wrap is always made, and the code that goes by the same test must know."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache

from codemods.edits import Replace, parts
from codemods.findings import Code
from codemods.index.syntax import block_of
from codemods.index.values import (
    Guard,
    Object,
    options,
)
from codemods.model.facts import may_be
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.synchrony import Synchrony
from codemods.model.wrap_tests import may_skip, settings_of
from codemods.model.wrap_use import WrapUse
from codemods.model.wrappers import asks_for_gpu, is_moved_before, later_move
from codemods.rules.base import PARALLEL, At, Proposal, propose
from codemods.source import Source

SKIPPED_WRAP = Code(
    "DDP102",
    "skipped-wrap",
    "warning",
    "If a test of the device or the GPU count skips the wrap, each process trains a model of its own, with no error.",
    "Wrap whenever there are several processes, and look for `.module` on the same condition.",
)
CODES = (SKIPPED_WRAP,)


def unskipped(program: Program, use: WrapUse) -> Iterator[Proposal]:
    if not use.forwards:
        return
    rivals = [
        other
        for other in program.derive(Synchrony).uses.values()
        if other is not use and (other.forwards or other.is_hidden) and other.weights & use.weights
    ]
    forced: list[Guard] = []
    for test in may_skip(program, use.wrap, [each.wrap for each in rivals]):
        guard = test.guard
        if test.written and all(guard in rival.wrap.place.guards for rival in rivals):
            for term in (terms := test.to_force()):
                # A test inside a forced one may rely on that, so with several processes it must not be evaluated.
                yield _force(guard, term, guard.taken, "this test can skip the wrap", comes_first=bool(forced))
            forced += [guard] if terms else []
        elif not isinstance(guard.node, ast.Call):
            calls = [(op.place.source, op.node) for op in use.forwards if isinstance(op.node, ast.Call)]
            edits = [Replace(source, call.func, "@synchronised($it)") for source, call in calls]
            message = "some options skip every wrap, which the script now refuses"
            yield propose(SKIPPED_WRAP, use.wrap, message, *edits, group=PARALLEL)
    yield from _unwrappings(program, use, forced) if forced else ()
    yield from _moves(program, for_gpus) if (for_gpus := list(filter(asks_for_gpu, forced))) else ()


def _moves(program: Program, forced: list[Guard]) -> Iterator[Proposal]:
    """Several processes on a CPU now take the branch that was for GPUs. A wrap's own move goes into the wrap."""
    unmoved = (each for each in program.data_parallel_wraps if not is_moved_before(program, each))
    moves = filter(None, (later_move(program, each) for each in unmoved))
    taken = {move.call for move in moves if move.is_chained or move.is_next}
    for op in program.trace.named(".cuda"):
        is_inside = any(guard in op.place.guards and guard.place.frame is op.place.frame for guard in forced)
        is_overridden = any(
            type(each) is Object and each.cls and each.cls.member("cuda") for each in options(op.args[0])
        )
        is_plain = len(op.args) == 1 and not op.kwargs and not is_overridden
        if (
            is_inside
            and is_plain
            and op.node not in taken
            and isinstance(op.node, ast.Call)
            and (moved := operand_node(op, 0))
        ):
            edit = Replace(op.place.source, op.node, "$moved.to(@local_device())", parts=parts(moved=moved))
            yield propose(SKIPPED_WRAP, op, "this now runs on a CPU too", edit, group=PARALLEL)


def _force(guard: Guard, test: ast.expr, outcome: bool, message: str, comes_first: bool = False) -> Proposal:
    terms = ["$it", "@get_world_size() > 1" if outcome else "@get_world_size() == 1"]
    code = (" or " if outcome else " and ").join(terms[::-1] if comes_first else terms)
    edit = Replace(guard.place.source, test, code)
    return propose(SKIPPED_WRAP, At(test, guard.place), message, edit, group=PARALLEL)


def _unwrappings(program: Program, use: WrapUse, forced: list[Guard]) -> Iterator[Proposal]:
    """As in `model.module if args.parallel else model`."""
    settings = set().union(*(settings_of(guard.test) for guard in forced))
    mentions = cache(lambda source: "module" in source.text)
    agreeing: set[ast.AST] = set()
    for guard in program.trace.guards:
        node = guard.node
        if guard.place.time < use.wrap.value.time or not isinstance(node, (ast.If, ast.IfExp)):
            continue
        if guard.decided or guard.dormant or guard.place.context.module_calls or not mentions(guard.place.source):
            continue
        if (asked := settings_of(guard.test)) and asked <= settings:
            if_true, if_false = (_unwraps(program, use, guard, arm) for arm in _arms(guard.place.source, node))
            if if_true != if_false:
                is_inner = any(each.node in agreeing for each in guard.place.guards)
                yield _force(guard, node.test, if_true, "this test must agree with the wrap's", comes_first=is_inner)
                agreeing.add(node)


def _arms(source: Source, node: ast.If | ast.IfExp) -> tuple[list[ast.stmt] | ast.expr, ...]:
    if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return) and not node.orelse:
        block = block_of(source, node)
        return node.body, block[block.index(node) + 1 :]
    return node.body, node.orelse


def _unwraps(program: Program, use: WrapUse, guard: Guard, arm: list[ast.stmt] | ast.expr) -> bool:
    nodes = [node for each in (arm if isinstance(arm, list) else [arm]) for node in ast.walk(each)]
    owners = (node.value for node in nodes if type(node) is ast.Attribute and node.attr == "module")
    takes_module = any(may_be(program.trace.value_of(each, guard.place), use.wrap.value) for each in owners)
    return takes_module or any(map(_prefixes_a_key, nodes))


def _prefixes_a_key(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(ast.Constant("module."), ast.Add()) | ast.JoinedStr([ast.Constant("module."), *_]):
            return True
    return False
