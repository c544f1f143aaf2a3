"""Index, model, rules, plan: the steps from sources to a migration."""

from __future__ import annotations

import ast
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from codemods.findings import Finding, ProgramReport
from codemods.index.modules import Project
from codemods.lot import RenderError, plan_lot
from codemods.options import Options
from codemods.plan import ProgramPlan
from codemods.rules.project import UNREADABLE
from codemods.source import Source

__all__ = ["Migration", "RenderError", "plan_migration"]

_RECURSION_LIMIT = 8000


@dataclass
class Migration:
    programs: list[ProgramReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    _options: Options = field(default_factory=Options, repr=False)
    _lots: list[Callable[[], list[ProgramPlan]]] = field(default_factory=list, repr=False)  # those that have edits

    def render(self) -> dict[str, bytes]:
        """The new bytes of every changed or added file."""
        changed: dict[str, bytes] = {}
        with _deep_recursion():
            for plans in self._lots:
                changed |= _rendered(plans(), {**self._files, **changed}, self._options)
        return changed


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


def plan_migration(files: Mapping[str, bytes], options: Options, targets: Collection[str] | None = None) -> Migration:
    """`files` maps POSIX paths, relative to the project's root, to the bytes of its Python files.

    Only programs that contain one of `targets` (default: all) are planned, and those that share edits with them.
    """
    migration = Migration(_files=files, _options=options)
    findings: set[Finding] = set()
    with _deep_recursion():
        project = Project(files)
        lots = project.lots(targets)
        for entries in lots:
            plan = partial(plan_lot, project, entries, options, targets)
            plans = plan()
            migration.programs += map(_report, plans)
            findings.update(finding for each in plans for finding in each.findings(options))
            if any(each.edits(options) for each in plans):
                # One lot is in memory at a time, so each of several is planned again to be rendered.
                migration._lots.append(plan if len(lots) > 1 else plans.copy)
            del plans
    for path, error in project.errors.items():
        if (targets is None or path in targets) and options.reports(UNREADABLE.id):
            severity = "warning" if path in project.relevant else UNREADABLE.severity
            message = f"does not parse: {error.msg}"
            findings.add(Finding(path, error.lineno or 1, 1, UNREADABLE.id, severity, message, UNREADABLE.remedy))
    migration.programs.sort(key=lambda each: each.entry)
    migration.findings = sorted(findings)
    return migration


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
