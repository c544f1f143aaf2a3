"""Imports of apex, the guards and flags around them, and whatever no other rule could convert."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.edits import DropImport, Edit, Enclose, Insert, KeepBlock, Replace, ReplaceStatement, parts
from codemods.index.syntax import enclosing, is_repeatable
from codemods.model.amp_guards import Availability, availability, is_in_todays_apex
from codemods.model.amp_names import Binding, Use, apex_names
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, say
from codemods.rules.base import Proposal
from codemods.source import Source

_NEEDS_ITS_CONTEXT = ("initialize", "init", "scale_loss", "FP16_Optimizer")


@dataclass(frozen=True)
class _Removals:
    """What the edits so far take out of the source."""

    edits: list[Edit]

    def cover(self, source: Source, node: ast.AST) -> bool:
        path = set(enclosing(source, node))
        for edit in (each for each in self.edits if getattr(each, "node", None) in path):
            if isinstance(edit, Replace | ReplaceStatement) and "$it" not in edit.code:
                survivors: list[ast.AST] = [part for name, part in edit.parts if f"${name}" in edit.code]
            elif isinstance(edit, KeepBlock) and not isinstance(edit.node, ast.Try):
                survivors = getattr(edit.node, edit.block)
            else:
                continue
            if path.isdisjoint(survivors):
                return True
        return False

    def swap(self, binding: Binding) -> bool:
        """Whether the name now comes from torch."""
        inserts = (each for each in self.edits if isinstance(each, Insert) and each.node is binding.statement)
        return any(each.code.startswith("from ") and each.code.endswith(f" {binding.name}") for each in inserts)

    def empty(self, statement: ast.stmt) -> bool:
        own = [edit for edit in self.edits if getattr(edit, "node", None) is statement]
        if any(isinstance(edit, Insert) for edit in own):
            return False
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return {edit.alias for edit in own if isinstance(edit, DropImport)} == set(statement.names)
        kept = [getattr(statement, edit.block) for edit in own if isinstance(edit, KeepBlock)]
        if kept and isinstance(statement, ast.Try):
            kept = [[*statement.body, *statement.orelse, *statement.finalbody]]
        is_removed = any(isinstance(edit, ReplaceStatement) and not edit.code for edit in own)
        return is_removed or any(all(map(self.empty, block)) for block in kept)


def cleaned_up(program: Program, proposals: list[Proposal]) -> Iterator[Proposal]:
    apex, guards = program.derive(apex_names), program.derive(availability)
    edits = [edit for proposal in proposals for edit in proposal.edits]
    folded = list(_folded(guards))
    removals = _Removals([*edits, *folded])
    mentioned = {
        proposal.node
        for proposal in proposals
        if proposal.code in (codes.KEPT, codes.NO_COUNTERPART, codes.NOT_FOLLOWED)
    }
    needed: set[Binding] = set()
    for use in apex.uses:
        is_gone = guards.is_dead(use.source, use.node) or removals.cover(use.source, use.node)
        if is_gone or all(map(removals.swap, use.bindings)) or _is_left_to_others(program, use):
            continue
        needed.update(use.bindings)
        if mentioned.isdisjoint((use.node, use.call)):
            yield _leftover(program, use)
    leaving = [each for each in apex.bindings if each not in needed]
    if not leaving:
        return
    staying = {each.dotted for each in apex.bindings if each in needed or removals.swap(each)}
    dropped = [*leaving, *(each for each in apex.relays if each.dotted not in staying)]
    cleanup: list[Edit] = [DropImport(each.source, each.statement, each.alias) for each in dropped]
    cleanup += [*folded, *(KeepBlock(source, node) for source, node in guards.tries), *_flags(guards)]
    cleanup += _emptied(_Removals([*edits, *cleanup]))
    for binding in leaving:
        edits_here = (
            cleanup if binding is leaving[0] else [DropImport(binding.source, binding.statement, binding.alias)]
        )
        yield Proposal(
            codes.IMPORT, binding.source, binding.statement, "apex is no longer needed here", tuple(edits_here), GROUP
        )


def unreached_import(source: Source, statement: ast.stmt) -> Proposal:
    return Proposal(codes.UNREACHED, source, statement, "we cannot see what runs this import of apex")


def _is_left_to_others(program: Program, use: Use) -> bool:
    """Shared code that only other programs run is converted with them."""
    runs_it = [use.statement in each.trace.runs for each in (program, *program.others)]
    return use.member in _NEEDS_ITS_CONTEXT and not runs_it[0] and any(runs_it)


def _leftover(program: Program, use: Use) -> Proposal:
    name = ast.unparse(use.node)
    if is_in_todays_apex(use.name):
        return say(codes.KEPT, use, f"`{name}` stays, as torch has no equivalent")
    if use.name.count(".") < 2:
        return say(
            codes.NOT_FOLLOWED,
            use,
            f"the module `{name}` is handed on as a value, and what is done with it cannot be rewritten",
        )
    if use.member in _NEEDS_ITS_CONTEXT:
        is_reached = use.statement in program.trace.runs
        problem = (
            "has no `amp.initialize` that we can see"
            if is_reached and use.call
            else f"is not reached from {program.entry.path} in a way that we can follow"
        )
        return say(codes.NOT_FOLLOWED, use, f"`{name}` {problem}")
    return say(codes.NO_COUNTERPART, use, f"`{name}` is gone from apex, and torch has nothing for this use of it")


def _folded(guards: Availability) -> Iterator[Edit]:
    """Each test for apex takes the outcome that it had with apex installed."""
    for answer, (source, _) in guards.answers.items():
        node = answer
        while isinstance(parent := source.parents[node], ast.expr) and guards.truth(parent) is not None:
            node = parent
        known = guards.truth(node)
        if isinstance(parent, ast.If):
            yield KeepBlock(source, parent, "body" if known else "orelse")
        elif isinstance(parent, ast.IfExp) and parent.test is node:
            yield Replace(source, parent, "$arm", parts=parts(arm=parent.body if known else parent.orelse))
        elif isinstance(parent, ast.Assert) and known:
            yield ReplaceStatement(source, parent, "")
        elif isinstance(parent, ast.BoolOp):
            yield _without_answers(guards, source, parent)
        elif not any((source, parent) in flag.assignments for flag in guards.flags):
            yield Replace(source, node, str(known))


def _without_answers(guards: Availability, source: Source, test: ast.BoolOp) -> Edit:
    rest = {f"term{n}": each for n, each in enumerate(test.values) if guards.truth(each) is None}
    outer = source.parents[test]
    if isinstance(outer, ast.BoolOp) and isinstance(check := source.parents[outer], ast.Assert) and len(rest) == 1:
        terms = {ast.unparse(each) for each in outer.values}  # as in `assert not fp16 or fp16 and HAS_APEX`
        if isinstance(outer.op, ast.Or) and f"not {ast.unparse(*rest.values())}" in terms:
            return ReplaceStatement(source, check, "")
    joint = " and " if isinstance(test.op, ast.And) else " or "
    return Replace(source, test, joint.join(f"${name}" for name in rest), parts=parts(**rest))


def _flags(guards: Availability) -> Iterator[Edit]:
    for flag in guards.flags:
        yield from (ReplaceStatement(source, statement, "") for source, statement in flag.assignments)
        yield from (DropImport(*relay) for relay in flag.relays)


def _emptied(removals: _Removals) -> list[Edit]:
    """An `if` whose body has gone goes too."""
    found: list[Edit] = []
    pending = [
        (edit.source, edit.node)
        for edit in removals.edits
        if isinstance(edit, DropImport | KeepBlock | ReplaceStatement)
    ]
    for source, statement in pending:
        choice = source.parents[statement]
        done = _Removals([*removals.edits, *found])
        if not isinstance(choice, ast.If) or any(isinstance(e, KeepBlock) and e.node is choice for e in done.edits):
            continue
        if not is_repeatable(choice.test) or not all(map(done.empty, choice.body)):
            continue
        found.append(KeepBlock(source, choice, "orelse"))
        pending.append((source, choice))
        if not all(map(done.empty, choice.orelse)):
            test = choice.test
            is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
            header, operand = (
                ("if $test:", test.operand) if isinstance(test, ast.UnaryOp) and is_negated else ("if not $test:", test)
            )
            found.append(Enclose(source, choice.orelse[0], choice.orelse[-1], header, parts=parts(test=operand)))
    return found
