"""Plans some programs together: those that share files must agree on their edits."""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from codemods.findings import Finding, ProgramReport
from codemods.index.follow import follow, not_followed
from codemods.index.foresight import Foresight
from codemods.index.limits import MAX_REFUSALS, TooComplex, limited_searches
from codemods.index.modules import Project
from codemods.index.trace import Trace, free_traces
from codemods.model.amp_names import apex_names
from codemods.model.own_switches import dormant_branches, in_our_group, unfinished_branch
from codemods.model.parameters import forget_modules
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.unreached import foreign_wraps, unreached_wraps
from codemods.options import Options
from codemods.plan import ProgramPlan, accepted, findings_of, settle_shared_code
from codemods.rules import RULES
from codemods.rules.base import Proposal
from codemods.rules.called_aside import without_edits_aside
from codemods.rules.helper_gpus import with_own_gpu
from codemods.rules.hidden_arguments import without_hidden_arguments
from codemods.rules.project import whole_program
from codemods.source import Source

_OF_INTEREST = ("apex.*", "torch.utils.data.DistributedSampler", "torch.cuda.amp.*", "torch.amp.*")


class RenderError(Exception):
    """We failed on a file, or our output failed its own check. The message names the file."""


@dataclass
class Outcome:
    programs: list[ProgramReport]
    findings: set[Finding]
    followed: set[str]  # files
    has_edits: bool
    changed: dict[str, bytes] | None


@dataclass
class Lot:
    """`is_kept`: its plans stay in memory. One of several lots is planned again if it is rendered later."""

    project: Project
    entries: list[str]
    options: Options
    targets: Collection[str] | None
    is_kept: bool
    _kept: list[ProgramPlan] | None = None

    def outcome(self, will_render: bool) -> Outcome:
        plans = self._plans()
        findings = {finding for plan in plans for finding in findings_of(plan.proposals, self.options)}
        has_edits = any(plan.edits(self.options) for plan in plans)
        changed = _rendered(plans, self.project.files, self.options) if has_edits and will_render else None
        return Outcome(list(map(_report, plans)), findings, self.project.followed, has_edits, changed)

    def render(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        return _rendered(self._plans(), files, self.options)

    def _plans(self) -> list[ProgramPlan]:
        plans = self._kept or plan_lot(self.project, self.entries, self.options, self.targets)
        self._kept = plans if self.is_kept else None
        return plans


def _report(plan: ProgramPlan) -> ProgramReport:
    with _blaming(plan.program.entry.path):
        return plan.report()


def _rendered(plans: list[ProgramPlan], files: Mapping[str, bytes], options: Options) -> dict[str, bytes]:
    from codemods.rewrite import EditError  # libcst is slow to import
    from codemods.rewrite.project import render_plans

    try:
        changed = render_plans([plan for plan in plans if plan.edits(options)], files, options)
    except EditError as error:
        raise RenderError(str(error)) from error
    for path, data in changed.items():
        try:
            Source(path, data)
        except SyntaxError as error:
            raise RenderError(f"{path}: our rewrite of it does not parse ({error})") from error
    return changed


def plan_lot(
    project: Project, entries: list[str], options: Options, targets: Collection[str] | None
) -> list[ProgramPlan]:
    if project.is_large:
        project.turn_to(entries)
        gc.collect()  # the lot before this one, unless that had a process of its own
    plans = []
    for program, is_of_interest in _programs(project, entries, options, targets).items():
        with _blaming(program.entry.path):
            if is_of_interest or program.derive(unreached_wraps):
                plans.append(ProgramPlan(program, accepted(_proposals(program), options)))
    settle_shared_code(plans)
    for plan in plans:
        with _blaming(plan.program.entry.path):
            if _trains_nothing(plan.program):
                plan.proposals = [replace(each, edits=()) for each in plan.proposals]
    forget_modules()
    return _concerned(plans, targets)


def _proposals(program: Program) -> list[Proposal]:
    try:
        if not program.trace.gave_up:
            with limited_searches():
                proposed = without_edits_aside(program, (each for rule in RULES for each in rule(program)))
                return with_own_gpu(program, list(without_hidden_arguments(program, proposed)))
    except RecursionError:
        program.trace.gave_up = ("one of its values is computed in too many steps", program.trace.places[-1])
    except TooComplex as error:
        program.trace.gave_up = (str(error), program.trace.places[-1])
    return list(whole_program(program))


def _programs(
    project: Project, entries: list[str], options: Options, targets: Collection[str] | None
) -> dict[Program, bool]:
    """Each with whether it does anything that we look at."""
    runners: dict[ast.stmt, list[Program]] = {}
    programs: list[Program] = []
    make = partial(Program, options=options, runners=runners, project=project, programs=programs)
    found = {}
    # After too many refusals the rest are not tried, so those that were asked for go first, and then the outermost.
    by_priority = sorted(entries, key=lambda path: (targets is not None and path not in targets, path.count("/")))
    for source in filter(None, map(project.source, by_priority)):
        with _blaming(source.path):
            reason = _why_hopeless(project, source, programs)
            program = make(not_followed(project, source, reason)) if reason else _followed(project, source, make)
            is_of_interest = _is_parallel_or_mixed(program) or _mentions_ranks(program)
            if (program.trace.gave_up and program.trace.is_large) or (project.is_folded and _is_bystander(program)):
                program = make(program.trace.footprint())
                forget_modules()
                free_traces()
        project.followed.update(program.trace.modules)
        programs.append(program)
        found[program] = is_of_interest
    programs.sort(key=lambda each: each.entry.path)
    for program in programs:
        for statement in program.trace.runs:
            runners.setdefault(statement, []).append(program)
    return {program: found[program] for program in programs}


def _why_hopeless(project: Project, entry: Source, earlier: list[Program]) -> str | None:
    ends = [(each.entry.path, each.trace.gave_up[1].source.path) for each in earlier if each.trace.gave_up]
    files = project.closure(entry.path) if len(ends) >= MAX_REFUSALS else set()
    refused = [script for script, path in ends if path in files and path != script]
    if len(refused) < MAX_REFUSALS:
        return None
    return f"{', '.join(refused[:MAX_REFUSALS])} went beyond the limits in files that it imports"


def _followed(project: Project, entry: Source, make: Callable[[Trace], Program]) -> Program:
    assumptions: dict[ast.AST, bool] = {}
    foresight = Foresight()
    program = make(follow(project, entry, assumptions, foresight))
    for find in () if program.trace.gave_up else (unfinished_branch, dormant_branches, in_our_group):
        if found := find(program):
            assumptions |= found
            is_large = program.trace.is_large
            del program
            if is_large:
                forget_modules()
                free_traces()
            program = make(follow(project, entry, assumptions, foresight))
    return program


def _mentions_ranks(program: Program) -> bool:
    return bool(program.trace.named("torch.distributed.*", dormant=True))


def _is_parallel_or_mixed(program: Program) -> bool:
    trace = program.trace
    imports_apex = any(each.name.partition(".")[0] == "apex" for each in trace.imports)
    return bool(
        program.all_wraps
        or program.derive(foreign_wraps)
        or imports_apex
        or trace.gave_up
        or trace.named(*_OF_INTEREST, dormant=True)
    )


def _is_bystander(program: Program) -> bool:
    """Whether all that matters about a program is which statements it runs."""
    if _mentions_ranks(program) and (program.runs_on_ranks or program.backwards or program.derive(Ranks).collectives):
        return False
    return not (_is_parallel_or_mixed(program) or program.loaders or program.trace.unreadable)


def _trains_nothing(program: Program) -> bool:
    """A tool may start a process group for purposes of its own."""
    uses_a_model = program.all_wraps or program.backwards or program.optimizers or program.passes
    return not (uses_a_model or program.derive(apex_names).bindings)


def _concerned(plans: list[ProgramPlan], targets: Collection[str] | None) -> list[ProgramPlan]:
    """The programs that were asked for, and those that run a file which is edited for them."""
    chosen = [plan for plan in plans if targets is None or _may_run(plan.program.trace, targets)]
    for plan in chosen:
        edited = {edit.source.path for edit in plan.wanted}
        chosen += [other for other in plans if other not in chosen and edited & {e.source.path for e in other.wanted}]
    return sorted(chosen, key=lambda plan: plan.program.entry.path)


def _may_run(trace: Trace, files: Collection[str]) -> bool:
    return not trace.unfinished.union(trace.modules).isdisjoint(files)


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RenderError(f"{path}: we failed to analyse it ({type(error).__name__}: {error})") from error
