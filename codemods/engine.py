"""Index, model, rules, plan: the steps from sources to a migration."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from codemods.findings import Finding, ProgramReport
from codemods.index.modules import Project
from codemods.jobs import Runner, in_turn
from codemods.lot import Lot, RenderError
from codemods.model.amp_names import bindings_in
from codemods.model.unreached import may_wrap, written_wraps
from codemods.options import Options
from codemods.plan import accepted, findings_of
from codemods.rules.apex_imports import unreached_import
from codemods.rules.base import Proposal
from codemods.rules.limits import unreached
from codemods.rules.project import UNREADABLE
from codemods.source import Source

__all__ = ["Migration", "RenderError", "plan_migration"]

_RECURSION_LIMIT = 8000


@dataclass
class Migration:
    programs: list[ProgramReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    _files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # The lots that have edits, each with its new files if it has been rendered already.
    _lots: list[tuple[Lot, dict[str, bytes] | None]] = field(default_factory=list, repr=False)

    def render(self) -> dict[str, bytes]:
        """The new bytes of every changed or added file."""
        changed: dict[str, bytes] = {}
        with _deep_recursion():
            for lot, ahead in self._lots:
                # Lots in one folder may both add to its module of helpers.
                if ahead is not None and changed.keys().isdisjoint(ahead):
                    changed |= ahead
                else:
                    changed |= lot.render({**self._files, **changed})
        return changed


def plan_migration(files: Mapping[str, bytes], options: Options, targets: Collection[str] | None = None) -> Migration:
    """`files` maps POSIX paths, relative to the project's root, to the bytes of its Python files.

    Only programs that contain one of `targets` (default: all) are planned, and those that share edits with them.
    """
    return plan_in_lots(files, options, targets, in_turn, will_render=False)


def plan_in_lots(
    files: Mapping[str, bytes], options: Options, targets: Collection[str] | None, run: Runner, will_render: bool
) -> Migration:
    """With `will_render`, each lot is rendered while it is in memory, and need not be planned a second time."""
    with _deep_recursion():
        project = Project(files, run)
        groups = project.lots(targets)
        lots = [Lot(project, entries, options, targets, is_kept=len(groups) == 1) for entries in groups]
        outcomes = run([partial(lot.outcome, will_render) for lot in lots])
    programs = sorted((each for outcome in outcomes for each in outcome.programs), key=lambda each: each.entry)
    findings = set(_unreadable(project, options, targets)).union(*(outcome.findings for outcome in outcomes))
    project.followed.update(*(outcome.followed for outcome in outcomes))
    for stray in _strays(project, programs, targets):  # one at a time, as each holds its file's tree
        findings.update(findings_of(accepted([stray], options), options))
    edited = [(lot, outcome.changed) for lot, outcome in zip(lots, outcomes, strict=True) if outcome.has_edits]
    return Migration(programs, sorted(findings), files, edited)


def _unreadable(project: Project, options: Options, targets: Collection[str] | None) -> Iterator[Finding]:
    for path, error in project.errors.items():
        if (targets is None or path in targets) and options.reports(UNREADABLE.id):
            severity = "warning" if path in project.relevant else UNREADABLE.severity
            message = f"does not parse: {error.msg}"
            yield Finding(path, error.lineno or 1, 1, UNREADABLE.id, severity, message, UNREADABLE.remedy)


def _strays(project: Project, programs: list[ProgramReport], targets: Collection[str] | None) -> Iterator[Proposal]:
    """In code that no program runs, unless in a way that we do not follow."""
    asked = (project.files.keys() if targets is None else project.files.keys() & targets) - project.errors.keys()
    for path in (each for each in asked - project.followed if may_wrap(project, each)):
        source = Source(path, project.files[path])
        yield from (unreached(source, each) for each in written_wraps(project, source))
    for path in asked.difference(*(program.files for program in programs)):
        if b"apex" in project.files[path] and "apex" not in path.split("/"):  # a project may carry a copy of it
            source = Source(path, project.files[path])
            yield from (unreached_import(source, each.statement) for each in bindings_in(source))


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
