"""Decides, from the rules' proposals, which programs are migrated and with which edits."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from codemods.edits import Comment, Edit
from codemods.findings import SUPPRESSION, Finding, ProgramReport, Status
from codemods.index.names import SPAWNS
from codemods.index.syntax import statement_of
from codemods.model.launch import trains_in
from codemods.model.program import Program
from codemods.options import Options
from codemods.rules.base import PARALLEL, Proposal
from codemods.rules.project import SHARED_CODE

TODO = "TODO(ddpmigrate):"


@dataclass(eq=False)
class ProgramPlan:
    program: Program
    proposals: list[Proposal] = field(default_factory=list)

    @property
    def blockers(self) -> list[Proposal]:
        return [each for each in self.proposals if each.code.severity == "blocker"]

    @property
    def wanted(self) -> list[Edit]:
        return [edit for each in self.proposals for edit in each.edits]

    @property
    def status(self) -> Status:
        return "needs-person" if self.blockers else "migrated" if self.wanted else "unchanged"

    def edits(self, options: Options) -> list[Edit]:
        if not self.blockers:
            return self.wanted
        return [*self.wanted, *_todos(self.blockers)] if options.partial else []

    def report(self) -> ProgramReport:
        program, entry = self.program, self.program.entry
        spawns = any(not program.leaves_data_parallel or trains_in(program, op) for op in program.trace.named(*SPAWNS))
        command = (
            ["torchrun", "--standalone", "--nproc_per_node=gpu"] if program.runs_on_ranks and not spawns else ["python"]
        )
        is_module = any(isinstance(each, ast.ImportFrom) and each.level for each in entry.tree.body)
        target = entry.path.removesuffix(".py").replace("/", ".") if is_module else entry.path
        # Without `--`, torchrun takes a script's `--n` or `--log` for an abbreviation of its own options.
        command += [*["-m"] * is_module, *["--"] * (command[0] == "torchrun"), target]
        needs_torchrun = program.leaves_data_parallel and command[0] == "torchrun"
        return ProgramReport(entry.path, self.status, shlex.join(command), needs_torchrun, tuple(program.trace.modules))


def findings_of(proposals: list[Proposal], options: Options) -> Iterator[Finding]:
    for each in proposals:
        code = each.code
        if options.reports(code.id) or code.severity == "blocker":
            line, column = _position(each)
            fixed = bool(each.edits) and code.severity != "blocker"
            yield Finding(each.source.path, line, column + 1, code.id, code.severity, each.message, code.remedy, fixed)


def _position(proposal: Proposal) -> tuple[int, int]:
    node = proposal.node
    located = node if isinstance(node, (ast.expr, ast.stmt)) else statement_of(proposal.source, node)
    return located.lineno, proposal.source.column(located)


def _is_silenced(proposal: Proposal, options: Options) -> bool:
    """`--select` hides a finding, but only naming it lifts a blocker."""
    if proposal.code.id.startswith(options.ignore):
        return True
    if "ddpmigrate:" not in proposal.source.text:
        return False
    first = _position(proposal)[0]
    is_compound = hasattr(proposal.node, "body") and isinstance(proposal.node, ast.stmt)
    last = first if is_compound else getattr(proposal.node, "end_lineno", None) or first
    if proposal.node in proposal.source.parents:
        first = min(first, statement_of(proposal.source, proposal.node).lineno)
    comments = (SUPPRESSION.search(proposal.source.comments.get(line, "")) for line in range(first, last + 1))
    return any(proposal.code.id in re.split(r"[,\s]+", comment[1]) for comment in comments if comment)


def accepted(proposals: list[Proposal], options: Options) -> list[Proposal]:
    proposals = list(dict.fromkeys(proposals))
    silenced = [each for each in proposals if _is_silenced(each, options)]
    unwanted = silenced + [each for each in proposals if not options.reports(each.code.id)]
    broken = {each.group for each in unwanted if each.edits and each.group}
    # A program that keeps DataParallel has no use for rank guards either.
    unwanted += [each for each in proposals if PARALLEL in broken and each.code.id.startswith("DDP")]
    return [
        replace(each, edits=()) if each in unwanted or each.group in broken else each
        for each in proposals
        if each not in silenced
    ]


def settle_shared_code(plans: list[ProgramPlan]) -> None:
    """Block each program whose edits would change another one."""
    changed = True
    while changed:
        changed = False
        for plan in (each for each in plans if each.status == "migrated"):
            if blocker := next(_clashes(plan, plans), None):
                plan.proposals.append(blocker)
                changed = True
    partial = [each for each in plans if each.blockers and each.program.options.partial]
    for plan, proposals in [(each, list(_without_contested(each, plans))) for each in partial]:
        plan.proposals = proposals


def _without_contested(plan: ProgramPlan, plans: list[ProgramPlan]) -> Iterator[Proposal]:
    """`--partial` leaves to a person what two programs would replace differently."""
    others = (each for other in plans if other is not plan for each in other.proposals if each.exclusive)
    theirs = [each for each in others if each.edits]
    for proposal in plan.proposals:
        if proposal.exclusive and any(each.node is proposal.node and each.edits != proposal.edits for each in theirs):
            yield Proposal(SHARED_CODE, proposal.source, proposal.node, "the scripts that run this need it to differ")
        else:
            yield proposal


def _clashes(plan: ProgramPlan, plans: list[ProgramPlan]) -> Iterator[Proposal]:
    unfinished = [each.program for each in plans if each.program.trace.unfinished]
    for proposal in plan.proposals:
        for edit in proposal.edits:
            node = getattr(edit, "node", None)
            if node is None:
                continue
            others = plan.program.others_at(statement_of(edit.source, node))
            for other in (each for each in plans if each.program in others):
                name = other.program.entry.path
                if other.blockers:
                    message = f"{name} runs this line too, and needs a person"
                elif proposal.exclusive and other.program.runs_on_ranks and edit not in other.wanted:
                    message = f"{name} runs this line too, and needs it to be different"
                else:
                    continue
                yield Proposal(SHARED_CODE, edit.source, node, message)
            for program in (each for each in unfinished if edit.source.path in each.trace.unfinished):
                message = f"{program.entry.path} may run this line too, and was not followed to its end"
                yield Proposal(SHARED_CODE, edit.source, node, message)


def _todos(blockers: list[Proposal]) -> Iterator[Edit]:
    for blocker in blockers:
        if blocker.node not in blocker.source.parents:
            continue
        statement = statement_of(blocker.source, blocker.node)
        above = blocker.source.lines[max(statement.lineno - 6, 0) : statement.lineno - 1]
        if not any(f"{TODO} {blocker.code.id}" in line for line in above):
            yield Comment(blocker.source, statement, f"{TODO} {blocker.code.id} {blocker.message}")
