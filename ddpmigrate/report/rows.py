"""Programs and findings as the user sees them: paths from the working folder, with their source lines."""

from __future__ import annotations

import importlib.util
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from codemods import Finding, ProgramReport
from ddpmigrate.notebooks import CellFinding
from ddpmigrate.plan import Plan


@dataclass(frozen=True)
class Row:
    finding: Finding
    source: str
    cell: int | None

    @property
    def message_with_cell(self) -> str:
        """For the formats that can point at a line of a file only."""
        place = f"cell {self.cell}, line {self.finding.line}: " if self.cell else ""
        return f"{place}{self.finding.message}"


@dataclass(frozen=True)
class Report:
    programs: list[ProgramReport]
    rows: list[Row]


def shown(path: Path) -> str:
    try:
        return Path(os.path.relpath(path)).as_posix()
    except ValueError:  # another drive
        return path.as_posix()


def make_report(plans: Sequence[Plan], with_fixed: bool) -> Report:
    rows = [row for plan in plans for row in _rows(plan) if with_fixed or not row.finding.fixed]
    rows.sort(key=lambda row: (row.finding.path, row.cell or 0, row.finding))
    return Report([relocated(program, plan.project.root) for plan in plans for program in plan.programs], rows)


def relocated(program: ProgramReport, root: Path, copied: tuple[Path, Path] | None = None) -> ProgramReport:
    """The engine speaks from the root, and the user stands in the working folder. `copied` is a folder and its copy."""

    def place(path: Path) -> str:
        return shown(copied[1] / os.path.relpath(path, copied[0]) if copied else path)

    entry, launch = place(root / program.entry), program.launch
    if launch.endswith(" " + shlex.quote(program.entry)):
        launch = launch.removesuffix(shlex.quote(program.entry)) + shlex.quote(entry)
    elif launch and place(root) != ".":
        launch = f"cd {shlex.quote(place(root))} && {launch}"
    return replace(program, entry=entry, launch=launch)


def _rows(plan: Plan) -> Iterator[Row]:
    @cache
    def lines_of(path: str) -> list[str]:
        with suppress(SyntaxError, ValueError, LookupError):  # a file that is not text has no line to show
            return importlib.util.decode_source(plan.project.original(path) or b"").split("\n")
        return []

    paths = {path: shown(plan.project.root / path) for path in {finding.path for finding in plan.findings}}
    for finding in set(plan.findings):
        moved = replace(finding, path=paths[finding.path])
        if isinstance(finding, CellFinding):
            yield Row(moved, finding.source, finding.cell)
        else:
            yield Row(moved, "".join(lines_of(finding.path)[finding.line - 1 : finding.line]), None)
