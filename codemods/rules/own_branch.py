"""A script's own code for ranks begins to run, and must leave the training as DataParallel had it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import cast

from codemods.edits import Edit, KeepBlock, Replace, ReplaceStatement, parts
from codemods.findings import Code
from codemods.index.syntax import is_repeatable
from codemods.model.branch_code import exchanged_losses, only_alone, only_on_ranks
from codemods.model.branch_differences import differences
from codemods.model.branch_keys import other_keys
from codemods.model.branch_numbers import Correction, corrections
from codemods.model.group_numbers import GroupNumbers
from codemods.model.lone_changes import lone_changes, lone_evaluations
from codemods.model.program import Program
from codemods.rules.base import PARALLEL, At, Proposal, Rule, propose
from codemods.rules.lockstep import LONE_FORWARD, unwrapping
from codemods.rules.whole_batch import NEEDS_WHOLE_BATCH
from codemods.rules.wrapper_tests import STALE_TEST

BRANCH_FACTOR = Code(
    "DDP126",
    "ddp-branch-factor",
    "warning",
    "The script's two branches count the GPUs differently in a rate, a schedule's length or a loss. A schedule that "
    "is divided by the number of processes, for instance, now reaches zero long before the end.",
    "Give the number the value that it had beside DataParallel.",
)
LONE_CHANGE = Code(
    "DDP139",
    "rank-zero-steers",
    "blocker",
    "Beside DataParallel this test of the rank always passed. Now only rank 0 stops, or changes the rate, the model or "
    "the loss: the job hangs, or the models drift apart.",
    "Move this out of the test of the rank. The next rewrite makes the processes agree on what decides it.",
)
ONLY_ALONE = Code(
    "DDP194",
    "only-in-one-process",
    "warning",
    "This ran beside DataParallel, but the script's DDP branch skips it.",
    "Run it on rank 0 through `model.module`, or afterwards with plain python.",
)
ONLY_ON_RANKS = Code(
    "DDP128",
    "only-with-ranks",
    "warning",
    "This runs only in a process group. Synchronised BatchNorm, or an exchange in a model, changes the training. In an "
    "evaluation that every process runs in full, an exchange counts each sample once for each process.",
    "Keep it if that is what you want. Remove it to get the old results.",
)
CODES = (BRANCH_FACTOR, ONLY_ON_RANKS, LONE_CHANGE, ONLY_ALONE)


def _differences(program: Program) -> Iterator[Proposal]:
    for each in differences(program):
        doubt = ONLY_ALONE if each.place.dormant else ONLY_ON_RANKS
        yield propose(NEEDS_WHOLE_BATCH if each.is_sure else doubt, each, each.what)


def _keys(program: Program) -> Iterator[Proposal]:
    for each in other_keys(program):
        source, node = each.place.source, each.node
        edits = []
        if each.is_wrapped and each.written:
            edits = [Replace(source, node, "@unwrapped($model)", parts=parts(model=each.written))]
        elif isinstance(each.written, ast.Attribute) and each.written.attr == "module":
            edits = [Replace(source, node, "$model", parts=parts(model=each.written.value))]
        message = f"beside DataParallel these keys had {'no' if each.is_wrapped else 'a'} `module.`"
        yield propose(STALE_TEST, each, message, *edits, group=PARALLEL, exclusive=True)


def _factors(program: Program) -> Iterator[Proposal]:
    message = "this depends on the number of GPUs otherwise than it did beside DataParallel"
    for each in program.derive(corrections):
        if edit := _corrected(each):
            yield propose(BRANCH_FACTOR, each, message, edit, group=PARALLEL, exclusive=True)
        else:
            yield propose(NEEDS_WHOLE_BATCH, each, message)


def _corrected(each: Correction) -> Edit | None:
    source, node = each.place.source, each.node
    if each.small and isinstance(node, ast.expr):
        return Replace(source, node, "$it * @get_world_size()")
    if each.factor is None:
        return None
    statement = each.place.statement
    if isinstance(node, ast.BinOp):
        kept = node.left if each.factor else node.right
        targets = statement.targets if isinstance(statement, ast.Assign) and statement.value is node else []
        if list(map(ast.unparse, targets)) != [ast.unparse(kept)]:
            return Replace(source, node, "$kept", parts=parts(kept=kept))
    while _holds_only(outer := source.parents[statement], statement):
        statement = cast("ast.stmt", outer)
    if isinstance(statement, ast.If):
        return KeepBlock(source, statement, "orelse")  # nothing is left of it
    return ReplaceStatement(source, statement, "")


def _holds_only(outer: ast.AST, statement: ast.stmt) -> bool:
    if not isinstance(outer, (ast.If, ast.For)) or [statement] != outer.body + outer.orelse:
        return False
    return is_repeatable(outer.test if isinstance(outer, ast.If) else outer.iter)


def _skipped(program: Program) -> Iterator[Proposal]:
    for guard, what in only_alone(program).items():
        yield propose(ONLY_ALONE, At(guard.node, guard.place), f"under torchrun, {what} no longer runs")


def _woken(program: Program) -> Iterator[Proposal]:
    for op in exchanged_losses(program):
        yield propose(NEEDS_WHOLE_BATCH, op, "we cannot tell whether this exchange gives DataParallel's loss")
    for op in only_on_ranks(program):
        yield propose(ONLY_ON_RANKS, op, "beside DataParallel this exchanged nothing")


def _group_numbers(program: Program) -> Iterator[Proposal]:
    numbers = GroupNumbers(program)
    for op in numbers.uses():
        yield propose(NEEDS_WHOLE_BATCH, op, "beside DataParallel the rank was 0 here, and the number of ranks 1")
    for guard in numbers.woken_forks():
        yield propose(ONLY_ON_RANKS, At(guard.node, guard.place), "this now gives the data or the model another value")
    for op in numbers.woken_settings():
        yield propose(NEEDS_WHOLE_BATCH, op, "this loader shuffles or drops otherwise in a process group")
    for source, node in numbers.uses_in_datasets():
        yield Proposal(NEEDS_WHOLE_BATCH, source, node, "this dataset gives each process its own part of the samples")


def _on_rank_zero(program: Program) -> Iterator[Proposal]:
    for each in lone_changes(program):
        yield propose(LONE_CHANGE, each, f"rank 0 alone {each.what}")
    for op in lone_evaluations(program):
        if edits := unwrapping(program, op, moves_inputs=True):
            yield propose(LONE_FORWARD, op, "not all ranks get here", *edits, group=PARALLEL)
        else:
            yield propose(LONE_CHANGE, op, "not all ranks call the wrapper here")


def same_training(program: Program) -> Iterator[Proposal]:
    """Without a DDP branch, a script may still ask for its rank, or for the size of a group."""
    if not program.leaves_data_parallel or program.is_resumed:
        return
    rules: list[Rule] = [_factors, _differences, _keys, _woken, _group_numbers, _on_rank_zero]
    if program.has_ddp_branch:
        rules.append(_skipped)
    for rule in rules:
        yield from rule(program)
