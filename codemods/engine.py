"""Index, model, rules, plan: the steps from sources to a migration."""

from __future__ import annotations

import ast
import gc
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from codemods.findings import Finding, ProgramReport
from codemods.index.follow import follow
from codemods.index.memory import TooComplex
from codemods.index.modules import Project
from codemods.model.launch import dormant_branches
from codemods.model.parameters import forget_modules
from codemods.model.program import Program
from codemods.model.unreached import unreached_wraps
from codemods.options import Options
from codemods.plan import ProgramPlan, accepted, settle_shared_code
from codemods.rules import RULES
from codemods.rules.base import Proposal
from codemods.rules.project import UNREADABLE, whole_program
from codemods.source import Source

_RECURSION_LIMIT = 8000
_OF_INTEREST = (
    "apex.*",
    "torch.distributed.*",
    "torch.utils.data.DistributedSampler",
    "torch.cuda.amp.*",
    "torch.amp.*",
)


class RenderError(Exception):
    """We failed on a file, or our output failed its own check. The message names the file."""


@dataclass
class Migration:
    programs: list[ProgramReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    _options: Options = field(default_factory=Options, repr=False)
    _batches: Callable[[], Iterable[list[ProgramPlan]]] = field(default=list, repr=False)

    def render(self) -> dict[str, bytes]:
        """The new bytes of every changed or added file."""
        changed: dict[str, bytes] = {}
        with _deep_recursion():
            for batch in self._batches():
                changed |= _rendered(
                    [plan for plan in batch if plan.edits(self._options)], {**self._files, **changed}, self._options
                )
                del batch
        return changed


def _rendered(plans: list[ProgramPlan], files: Mapping[str, bytes], options: Options) -> dict[str, bytes]:
    if not plans:
        return {}
    from codemods.rewrite import EditError  # libcst is slow to import
    from codemods.rewrite.project import render_plans

    try:
        changed = render_plans(plans, files, options)
    except EditError as error:
        raise RenderError(str(error)) from error
    for path, data in changed.items():
        try:
            Source(path, data)
        except SyntaxError as error:
            raise RenderError(f"{path}: our rewrite of it does not parse ({error})") from error
    return changed


def plan_migration(files: Mapping[str, bytes], options: Options, targets: Collection[str] | None = None) -> Migration:
    """`files` maps POSIX paths, relative to the project's root, to the bytes of its Python files.

    Only programs that contain one of `targets` (default: all) are planned, and those that share edits with them.
    """
    reports: list[ProgramReport] = []
    findings: set[Finding] = set()
    with _deep_recursion():
        project = Project(files)
        batches = project.batches(targets)

        def planned() -> Iterator[list[ProgramPlan]]:
            for entries in batches:
                yield _plans(project, entries, options, targets)
                if len(batches) > 1:
                    project.forget(entries)
                    forget_modules()
                    gc.collect()

        kept = []
        for plans in planned():
            reports += map(_report, plans)
            findings.update(finding for plan in plans for finding in plan.findings(options))
            # A project of several batches is planned again to be rendered, so that one batch is in memory at a time.
            kept += [plans] if len(batches) == 1 else []
            del plans
    for path, error in project.errors.items():
        if (targets is None or path in targets) and options.reports(UNREADABLE.id):
            severity = "warning" if path in project.relevant else UNREADABLE.severity
            message = f"does not parse: {error.msg}"
            findings.add(Finding(path, error.lineno or 1, 1, UNREADABLE.id, severity, message, UNREADABLE.remedy))
    has_edits = any(each.status == "migrated" or options.partial for each in reports)
    return Migration(
        sorted(reports, key=lambda each: each.entry),
        sorted(findings),
        files,
        options,
        planned if has_edits and not kept else kept.copy,
    )


def _plans(
    project: Project, entries: list[str], options: Options, targets: Collection[str] | None
) -> list[ProgramPlan]:
    plans = [ProgramPlan(program) for program in _programs(project, entries, options) if _is_of_interest(program)]
    for plan in plans:
        with _blaming(plan.program.entry.path):
            plan.proposals = accepted(_proposals(plan.program), options)
    settle_shared_code(plans)
    return _concerned(plans, targets)


def _proposals(program: Program) -> list[Proposal]:
    try:
        if not program.trace.gave_up:
            return [each for rule in RULES for each in rule(program)]
    except RecursionError:
        program.trace.gave_up = ("one of its values is computed in too many steps", program.trace.places[-1])
    except TooComplex as error:
        program.trace.gave_up = (str(error), program.trace.places[-1])
    return list(whole_program(program))


def _programs(project: Project, entries: list[str], options: Options) -> list[Program]:
    runners: dict[ast.stmt, list[Program]] = {}
    programs: list[Program] = []
    for source in filter(None, map(project.source, entries)):
        with _blaming(source.path):
            program = Program(follow(project, source), options, runners, project, programs)
            if assumptions := dormant_branches(program):
                program = Program(follow(project, source, assumptions), options, runners, project, programs)
        for statement in program.trace.runs:
            runners.setdefault(statement, []).append(program)
        programs.append(program)
    return programs


def _is_of_interest(program: Program) -> bool:
    trace = program.trace
    imports_apex = any(each.name.partition(".")[0] == "apex" for each in trace.imports)
    has_wraps = bool(program.all_wraps) or bool(program.derive(unreached_wraps))
    return bool(has_wraps or imports_apex or trace.gave_up or trace.named(*_OF_INTEREST, dormant=True))


def _concerned(plans: list[ProgramPlan], targets: Collection[str] | None) -> list[ProgramPlan]:
    """The programs that were asked for, and those that run a file which is edited for them."""
    chosen = [plan for plan in plans if targets is None or not plan.program.trace.modules.keys().isdisjoint(targets)]
    for plan in chosen:
        edited = {edit.source.path for edit in plan.wanted}
        chosen += [other for other in plans if other not in chosen and edited & {e.source.path for e in other.wanted}]
    return sorted(chosen, key=lambda plan: plan.program.entry.path)


def _report(plan: ProgramPlan) -> ProgramReport:
    program, entry = plan.program, plan.program.entry
    spawns = bool(program.trace.named("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes"))
    command = (
        ["torchrun", "--standalone", "--nproc_per_node=gpu"] if program.runs_on_ranks and not spawns else ["python"]
    )
    is_module = any(isinstance(each, ast.ImportFrom) and each.level for each in entry.tree.body)
    target = entry.path.removesuffix(".py").replace("/", ".") if is_module else entry.path
    # Without `--`, torchrun takes a script's `--n` or `--log` for an abbreviation of its own options.
    command += [*["-m"] * is_module, *["--"] * (command[0] == "torchrun"), target]
    needs_torchrun = program.leaves_data_parallel and command[0] == "torchrun"
    return ProgramReport(entry.path, plan.status, shlex.join(command), needs_torchrun, tuple(program.trace.modules))


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RenderError(f"{path}: we failed to analyse it ({type(error).__name__}: {error})") from error
