"""Hands programs to the verifier: two that the user names, or one and its rewrite in a scratch copy."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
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

INCONCLUSIVE = 3

Format = Literal["text", "json", "markdown"]


def verify(old: Path, new: Path | None, settings: verifier.Settings, format: Format, plot: Path | None) -> int:
    for script in filter(None, (old, new, settings.setup)):
        if not script.is_file():
            raise Refusal(f"{script} is not a file. `verify` takes entry scripts; put their arguments after --")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise Refusal("--plot needs matplotlib: install ddpmigrate with its `plot` extra")
    if plot and not plot.parent.is_dir():
        raise Refusal(f"--plot: there is no folder {plot.parent}")
    if new:
        verdict = _compare(old, new, settings)
    else:
        (plan,) = make_plans(Request([old], Flags()), render=True)
        entry = old.resolve().relative_to(plan.project.root).as_posix()
        if entry not in plan.migrated:
            return _nothing_to_compare(plan, entry, format)
        with _scratch_copy(plan) as (top, copy):
            verdict = _compare(old.resolve(), copy / old.resolve().relative_to(top), settings)
    print(verifier.render(verdict, format).rstrip("\n"), flush=True)
    if plot:
        verifier.plot(verdict, plot)
    return verdict.exit_code


def keep_verified(plan: Plan, settings: verifier.Settings) -> Plan:
    """The part of `plan` whose programs were run and trained the same. The others get a blocker."""
    if not plan.migrated:
        return plan
    reasons = {}
    with _scratch_copy(plan) as (top, copy):
        for entry in plan.migrated:
            old = plan.project.root / entry
            verdict = _compare(old, copy / old.relative_to(top), settings)
            print(f"{shown(old)}:", verifier.render(verdict, "text"), sep="\n", file=sys.stderr)
            if verdict.exit_code:
                inconclusive = verdict.exit_code == INCONCLUSIVE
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


def _compare(old: Path, new: Path, settings: verifier.Settings) -> verifier.Verdict:
    try:
        with progress(f"Verifying {shown(old)}") as update:
            return verifier.verify(old, new, settings, Path.cwd(), update)
    except verifier.UsageError as error:
        raise Refusal(str(error)) from error


@contextmanager
def _scratch_copy(plan: Plan) -> Iterator[tuple[Path, Path]]:
    """The folder that was copied, and its migrated copy. Large data is linked."""
    top = copies.smallest_folder([plan])
    if Path.cwd().is_relative_to(plan.project.root):
        top = Path(os.path.commonpath([top, Path.cwd()]))
    with tempfile.TemporaryDirectory(prefix="ddpmigrate-") as scratch:
        copy = Path(scratch).resolve() / f"{top.name}-migrated"
        for data in copies.copy_migrated([plan], top, copy):
            (copy / data.relative_to(top)).symlink_to(data)
        yield top, copy


def _nothing_to_compare(plan: Plan, entry: str, format: Format) -> int:
    name = shown(plan.project.root / entry)
    if plan.blocked:
        reason = f"{name} cannot be migrated without a person. Resolve its blockers, or name your own migration as NEW."
    else:
        reason = f"`rewrite` finds no program to migrate in {name}. To check a finished migration, name OLD and NEW."
    show(finding_lines(make_report([plan], with_fixed=False).rows), sys.stderr)
    if format == "json":
        print(json.dumps({"version": 1, "verdict": "inconclusive", "reason": reason}, indent=2))
    else:
        show([plain(f"Inconclusive: nothing was compared. {reason}")], sys.stdout)
    return INCONCLUSIVE
