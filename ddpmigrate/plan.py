"""Everything that is to be said and done about one project: the engine's plan, and what surrounds the programs."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from codemods import Finding, Migration, ProgramReport, RenderError, plan_migration
from codemods.engine import plan_in_lots
from codemods.jobs import is_large
from ddpmigrate.errors import Refusal, internal_error
from ddpmigrate.launch import migrate_launchers
from ddpmigrate.notebooks import check_notebooks
from ddpmigrate.project import Project
from ddpmigrate.project.requirements import apex_requirements
from ddpmigrate.workers import in_workers

_MAX_BLOCKS = 8_000_000  # about 700 MB


@dataclass
class Plan:
    project: Project
    programs: list[ProgramReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    changes: dict[str, bytes] = field(default_factory=dict)  # the new bytes of changed and added files

    @property
    def migrated(self) -> list[str]:
        return [program.entry for program in self.programs if program.status == "migrated"]

    @property
    def blocked(self) -> bool:
        return any(program.status == "needs-person" for program in self.programs) or any(
            finding.severity == "blocker" for finding in self.findings
        )


def make_plan(project: Project, render: bool, targets: Collection[str] | None = None) -> Plan:
    """Without `render` there are no changes, and libcst is not loaded. `targets` narrows the project's own."""
    sources, options = project.files["python"], project.config.options
    targets = sources.keys() & project.targets if targets is None else targets
    notebooks = {path: data for path, data in project.files["notebook"].items() if path in project.targets}
    with _engine_at_work():
        plan = Plan(project, findings=check_notebooks(notebooks, sources, options))
        if not targets:
            return plan
        if is_large(sources.values()):
            migration = _with_room(partial(plan_in_lots, sources, options, targets, in_workers, render))
        else:
            migration = _with_room(partial(plan_migration, sources, options, targets))
        plan.programs = list(migration.programs)
        plan.findings += (
            item for item in migration.findings if item.severity == "blocker" or item.path not in project.excluded
        )
        launchers, found = migrate_launchers(project.files["launcher"], plan.programs, sources, options)
        if plan.migrated:
            found += apex_requirements(project.files["requirements"])
        plan.findings += (item for item in found if options.reports(item.code))
        if render and any(program.status != "unchanged" for program in plan.programs):
            plan.changes = _by_real_path(project, {**migration.render(), **launchers})
    return plan


def _by_real_path(project: Project, changes: dict[str, bytes]) -> dict[str, bytes]:
    """A file that was read through a link is changed where it really is, so that the link stays one."""
    real_changes: dict[str, bytes] = {}
    for path, data in sorted(changes.items()):
        original = project.original(path)
        if path in project.excluded:
            raise Refusal(f"{path} is excluded, but a program that imports it cannot be migrated unless it changes")
        if data == original:
            continue
        real = (project.root / path).resolve()
        if not real.is_relative_to(project.root):
            raise Refusal(f"{path} would have to be written through a link that leads out of the project")
        name = real.relative_to(project.root).as_posix()
        if real_changes.setdefault(name, data) != data:
            raise Refusal(f"{name} is imported under two names, through a link, and they need different changes")
        if original is not None and project.original(name) is None:
            project.files["python"][name] = original
    return real_changes


def _with_room(work: Callable[[], Migration]) -> Migration:
    return work()


# CPython keeps frames in blocks of 16 KB, and maps or unmaps one whenever a call crosses an edge, as the engine's
# recursion does all the time. One huge frame gets a block with megabytes to spare for all that it calls.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=600_000)


@contextmanager
def _engine_at_work() -> Iterator[None]:
    gc.disable()  # planning makes millions of objects and frees none, so every collection is wasted
    if sys.getallocatedblocks() > _MAX_BLOCKS:  # what earlier projects have left
        gc.unfreeze()
        gc.collect()
    gc.freeze()  # a worker that looked at these objects would have to copy them
    try:
        yield
    except RenderError as error:
        raise Refusal(internal_error(str(error))) from error
    finally:
        gc.freeze()
        gc.enable()
