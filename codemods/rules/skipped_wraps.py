"""With several processes a wrap is always made, and the code that goes by the same test must know."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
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
from codemods.model.wrap_tests import WrapTest, may_skip, settings_of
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
    forced: list[WrapTest] = []
    for test in may_skip(program, use.wrap, [each.wrap for each in rivals]):
        guard = test.guard
        if test.written and all(guard in rival.wrap.place.guards for rival in rivals):
            for term in (terms := test.to_force()):
                # A test inside a forced one may rely on that, so with several processes it must not be evaluated.
                yield _force(guard, term, guard.taken, "this test can skip the wrap", comes_first=bool(forced))
            forced += [test] if terms else []
        elif not isinstance(guard.node, ast.Call):
            calls = [(op.place.source, op.node) for op in use.forwards if isinstance(op.node, ast.Call)]
            edits = [Replace(source, call.func, "@synchronised($it)") for source, call in calls]
            message = "some options skip every wrap, which the script now refuses"
            yield propose(SKIPPED_WRAP, use.wrap, message, *edits, group=PARALLEL)
    yield from _unwrappings(program, use, forced) if forced else ()
    for_gpus = [each.guard for each in forced if asks_for_gpu(each.guard)]
    yield from _moves(program, for_gpus) if for_gpus else ()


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


def _unwrappings(program: Program, use: WrapUse, forced: list[WrapTest]) -> Iterator[Proposal]:
    """As in `model.module if args.parallel else model`, and in `if args.parallel: key = key[7:]`."""
    settings = set().union(*(settings_of(each.guard.test) for each in forced))
    mentions = cache(lambda source: "module" in source.text or "[7:]" in source.text)
    agreeing: set[ast.AST] = set()
    for guard in program.trace.guards:
        node = guard.node
        if guard.place.time < use.wrap.value.time or not isinstance(node, (ast.If, ast.IfExp)):
            continue
        if guard.decided or guard.dormant or guard.place.context.module_calls or not mentions(guard.place.source):
            continue
        if settings.isdisjoint(asked := settings_of(guard.test)):
            continue
        arms = [[*_nodes(arm)] for arm in _arms(guard.place.source, node)]
        if_true, if_false = (any(_unwraps(program, use, guard, each) for each in arm) for arm in arms)
        if asked <= settings and if_true != if_false:
            terms = [(node.test, if_true)]
        elif if_true or if_false or any(_minds_wrapper(program, use, guard, each) for arm in arms for each in arm):
            terms = [each for test in forced for each in test.repeats(guard)]
        else:
            continue
        is_inner = any(each.node in agreeing for each in guard.place.guards)
        yield from (_force(guard, *each, "this test must agree with the wrap's", is_inner) for each in terms)
        agreeing.update([node] if terms else ())


def _arms(source: Source, node: ast.If | ast.IfExp) -> tuple[Sequence[ast.AST], ...]:
    if isinstance(node, ast.IfExp):
        return [node.body], [node.orelse]
    if isinstance(node.body[-1], ast.Return) and not node.orelse:
        block = block_of(source, node)
        return node.body, block[block.index(node) + 1 :]
    return node.body, node.orelse


def _nodes(arm: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (node for each in arm for node in ast.walk(each))


def _unwraps(program: Program, use: WrapUse, guard: Guard, node: ast.AST) -> bool:
    match node:
        case ast.BinOp(ast.Constant("module."), ast.Add()) | ast.JoinedStr([ast.Constant("module."), *_]):
            return True
        case ast.Attribute(owner, "module"):
            return may_be(program.trace.value_of(owner, guard.place), use.wrap.value)
    return False


def _minds_wrapper(program: Program, use: WrapUse, guard: Guard, node: ast.AST) -> bool:
    """Whether it spells or cuts off the prefix of a key, or takes a layer as if there were no wrapper."""
    match node:
        case ast.Constant(str(text)):
            return text.partition(".")[0] == "module"
        case ast.Slice(ast.Constant(7), None):
            return True
        case ast.Attribute(owner, name) if any(name in each.slots for each in options(use.wrap.module)):
            return may_be(program.trace.value_of(owner, guard.place), use.wrap.value)
    return False
