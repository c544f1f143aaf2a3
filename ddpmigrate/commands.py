"""What `check`, `diff` and `rewrite` do. Each returns its exit status."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from codemods.jobs import batches
from ddpmigrate import copies, workspace
from ddpmigrate.errors import Refusal
from ddpmigrate.locking import locked
from ddpmigrate.plan import Plan, make_plan
from ddpmigrate.project import Flags, Project, find_roots, load_projects, project_of_one_file
from ddpmigrate.report.patch import patch_folder, print_patch
from ddpmigrate.report.rows import Report, make_report, relocated, shown
from ddpmigrate.report.summary import summary_lines
from ddpmigrate.report.terminal import plain, progress, show
from ddpmigrate.report.text import finding_lines
from ddpmigrate.workers import in_workers

if TYPE_CHECKING:
    from ddpmigrate.verify import Settings


@dataclass(frozen=True)
class Request:
    paths: Sequence[Path]
    flags: Flags
    stdin_filename: Path | None = None
    format: str = "text"

    @property
    def from_stdin(self) -> bool:
        return Path("-") in self.paths


def check(request: Request) -> int:
    plans = make_plans(request, render=False)
    report = make_report(plans, with_fixed=True)
    _print_findings(report, request.format, sys.stdout)
    show(summary_lines("check", plans, report.programs), sys.stderr)
    return int(any(row.finding.severity != "note" for row in report.rows))


def diff(request: Request) -> int:
    plans = make_plans(request, render=True)
    report = make_report(plans, with_fixed=False)
    print_patch(plans)
    _print_findings(report, "text", sys.stderr)
    show(summary_lines("diff", plans, report.programs), sys.stderr)
    if patch_folder(plans) != Path.cwd():
        _say(f"The patch applies in {patch_folder(plans)}.")
    return int(any(plan.changes or plan.blocked for plan in plans))


def rewrite(request: Request, out: Path | None, verify: Settings | None) -> int:
    if request.from_stdin and (out or verify or request.format != "text"):
        raise Refusal("standard input is rewritten to standard output, so --out, --verify and --format do not apply")
    roots = [] if request.from_stdin else find_roots(request.paths)
    with locked(list(filter(workspace.was_interrupted, roots)) if out else roots):
        for root in filter(workspace.was_interrupted, roots):
            workspace.recover(root)
            _say(f"Cleaned up after an interrupted rewrite in {root}.")
        return _rewrite(request, out, verify)


def _rewrite(request: Request, out: Path | None, verify: Settings | None) -> int:
    plans = make_plans(request, render=True)
    if verify:
        from ddpmigrate.trial import keep_verified

        plans = [keep_verified(plan, verify) for plan in plans]
    report = make_report(plans, with_fixed=False)
    programs, remarks = report.programs, []
    if request.from_stdin:
        sys.stdout.buffer.write(_only_file(plans[0]))
    elif out and plans:
        top = copies.smallest_folder(plans)
        left_out = copies.write_out(plans, top, out)
        programs = [relocated(program, plan.project.root, (top, out)) for plan in plans for program in plan.programs]
        remarks = [f"{out} is a migrated copy of {top}."]
        remarks += (f"Not copied, because of its size: {shown(path)}" for path in left_out)
    else:
        try:
            workspace.write_in_place(plans)
        except (KeyboardInterrupt, SystemExit):
            _say(f"Interrupted. {workspace.progress_of(plans)}")
            raise
    try:
        _print_findings(report, request.format, sys.stderr if request.from_stdin else sys.stdout)
        show([*summary_lines("rewrite", plans, programs), *map(plain, remarks)], sys.stderr)
    except Exception as error:
        raise Refusal(f"the rewrite is done, but its report could not be printed: {error}") from error
    return int(any(plan.blocked for plan in plans))


def make_plans(request: Request, render: bool) -> list[Plan]:
    with progress("Reading the project") as update:
        projects = _load(request)
        update("Following the training code")
        sized = [(project, sum(map(len, project.files["python"].values()))) for project in projects]
        jobs = [partial(_plan_each, batch, render) for batch in batches(sized)]
        return [plan for plans in in_workers(jobs) for plan in plans]


def _plan_each(projects: list[Project], render: bool) -> list[Plan]:
    return [make_plan(project, render) for project in projects]


def _load(request: Request) -> list[Project]:
    if request.from_stdin:
        if len(request.paths) > 1:
            raise Refusal("standard input (-) cannot be mixed with other paths")
        return [project_of_one_file(request.stdin_filename or Path("stdin.py"), sys.stdin.buffer.read(), request.flags)]
    if request.stdin_filename:
        raise Refusal("--stdin-filename goes with the path -")
    projects = load_projects(request.paths, request.flags)
    for project in projects:
        if workspace.was_interrupted(project.root):
            raise Refusal(
                f"a rewrite in {project.root} was interrupted, or is writing just now. "
                "`ddpmigrate rewrite` completes an interrupted one"
            )
    return projects


def _only_file(plan: Plan) -> bytes:
    name = plan.project.paths[0].name
    if others := plan.changes.keys() - {name}:
        raise Refusal(f"this migration also adds {', '.join(sorted(others))}. Name the file, not standard input")
    return plan.changes.get(name, plan.project.original(name) or b"")


def _print_findings(report: Report, format: str, stream: TextIO) -> None:
    if format == "text":
        show(finding_lines(report.rows), stream)
    else:
        print(importlib.import_module(f"ddpmigrate.report.{format}").render(report), end="", file=stream, flush=True)


def _say(sentence: str) -> None:
    show([plain(sentence)], sys.stderr)
