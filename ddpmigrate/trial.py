"""Hands programs to the verifier: two that the user names, or one and its rewrite in a scratch copy."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ddpmigrate import copies
from ddpmigrate import verify as verifier
from ddpmigrate.codes import NOT_VERIFIED, finding
from ddpmigrate.commands import Request, make_plans
from ddpmigrate.errors import Refusal
from ddpmigrate.plan import Plan, make_plan
from ddpmigrate.project import Flags
from ddpmigrate.report.rows import make_report, shown
from ddpmigrate.report.terminal import plain, progress, show
from ddpmigrate.report.text import finding_lines
from ddpmigrate.verify.verdict import obstacle

Format = Literal["text", "json", "markdown"]


def verify(old: Path, new: Path | None, settings: verifier.Settings, format: Format, plot: Path | None) -> int:
    for script in filter(None, (old, new)):
        if not script.is_file():
            raise Refusal(f"{script} is not a file. `verify` takes entry scripts; put their arguments after --")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise Refusal("--plot needs matplotlib: install ddpmigrate with its `plot` extra")
    if plot and not plot.parent.is_dir():
        raise Refusal(f"--plot: there is no folder {plot.parent}")
    verdict = _compare(old, new, settings) if new else _compare_with_rewrite(old, settings)
    print(verifier.render(verdict, format), end="", flush=True)
    if plot and verdict.steps:
        with _usage_errors():
            verifier.plot(verdict, plot)
    elif plot:
        show([plain(f"No step was compared, so {plot} was not drawn.")], sys.stderr)
    return verdict.exit_code


def keep_verified(plan: Plan, settings: verifier.Settings) -> Plan:
    """The part of `plan` whose programs were run and trained the same. The others get a blocker."""
    if not plan.migrated:
        return plan
    reasons = {}
    with _scratch_copy(plan) as copy_of:
        for entry in plan.migrated:
            old = plan.project.root / entry
            verdict = _compare(old, copy_of(old), settings)
            print(f"{shown(old)}:", verifier.render(verdict, "text"), sep="\n", file=sys.stderr)
            if verdict.exit_code:
                inconclusive = verdict.outcome == "inconclusive"
                reasons[entry] = "verification was inconclusive" if inconclusive else "it did not train the same"
    if not reasons:
        return plan
    kept = _separable_part(plan, [entry for entry in plan.migrated if entry not in reasons])
    dropped = [entry for entry in plan.migrated if entry not in kept.migrated]
    programs = [replace(item, status="needs-person") if item.entry in dropped else item for item in plan.programs]
    findings = [replace(item, fixed=item.fixed and item.path in kept.changes) for item in plan.findings]
    for entry in dropped:
        reason = reasons.get(entry, "it shares a changed file with a program that did not verify")
        findings.append(finding(NOT_VERIFIED, entry, 1, 1, f"the migration was not written: {reason}"))
    return Plan(plan.project, programs, findings, kept.changes)


def _separable_part(plan: Plan, entries: list[str]) -> Plan:
    """Those of `entries` that can be migrated without the others, to the very bytes that were run."""

    def stands_alone(part: Plan) -> bool:
        code = {path: data for path, data in part.changes.items() if path not in plan.project.files["launcher"]}
        return set(part.migrated) <= set(entries) and code.items() <= plan.changes.items()

    together = make_plan(plan.project, True, entries)
    if not stands_alone(together):
        separable = [entry for entry in entries if stands_alone(make_plan(plan.project, True, [entry]))]
        together = make_plan(plan.project, True, separable)
    return together if stands_alone(together) else Plan(plan.project)


def _compare_with_rewrite(old: Path, settings: verifier.Settings) -> verifier.Verdict:
    (plan,) = make_plans(Request([old], Flags()), render=True)
    old = old.resolve()
    status = {plan.project.root / program.entry: program.status for program in plan.programs}.get(old)
    if status == "migrated":
        with _scratch_copy(plan) as copy_of:
            return _compare(old, copy_of(old), settings)
    show(finding_lines(make_report([plan], with_fixed=False).rows), sys.stderr)
    if status == "needs-person":
        reason, advice = "cannot be migrated without a person", "Resolve its blockers, or name your migration as NEW."
    else:
        reason, advice = "is not an entry script that `rewrite` changes", "To check a migration, name OLD and NEW."
    return verifier.Verdict([obstacle("rewrite", f"{shown(old)} {reason}, so nothing was run", advice=advice)])


def _compare(old: Path, new: Path, settings: verifier.Settings) -> verifier.Verdict:
    with _usage_errors(), progress(f"Verifying {shown(old)}") as update:
        return verifier.verify(old, new, settings, Path.cwd(), update)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except verifier.UsageError as error:
        raise Refusal(str(error)) from error


@contextmanager
def _scratch_copy(plan: Plan) -> Iterator[Callable[[Path], Path]]:
    """A migrated copy. Gives the function that finds a script's twin in it."""
    top = start = copies.smallest_folder([plan])
    if Path.cwd().is_relative_to(plan.project.root):
        top, start = Path(os.path.commonpath([top, Path.cwd()])), Path.cwd()
    with tempfile.TemporaryDirectory(prefix="ddpmigrate-") as scratch:
        copy = copies.copy_among_links(plan, top, Path(scratch).resolve())
        # The verifier starts two scripts from the folders where their paths part, so they must part at `start`.
        twin = copy / start.relative_to(top)
        twin.mkdir(parents=True, exist_ok=True)
        twin.symlink_to(twin.rename(twin.with_name(f"{twin.name}-migrated")))
        yield lambda script: (copy / script.relative_to(top)).resolve()
