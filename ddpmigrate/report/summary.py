"""The last lines of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from codemods import ProgramReport
from ddpmigrate.plan import Plan
from ddpmigrate.report.terminal import Line, plain
from ddpmigrate.report.text import STYLES

Command = Literal["check", "diff", "rewrite"]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def summary_lines(command: Command, plans: Sequence[Plan], programs: Sequence[ProgramReport]) -> Iterator[Line]:
    yield from (plain(sentence) for plan in plans for sentence in plan.project.skipped)
    for program in programs:
        if program.status == "migrated":
            status = "migrated" if command == "rewrite" else "would be migrated"
            start = [(". Start it with: ", ""), (program.launch, "bold")] if program.launch else []
            yield [(f"{program.entry}: ", "bold"), (status, "green"), *start]
        elif program.status == "needs-person":
            yield [(f"{program.entry}: ", "bold"), ("needs a person", STYLES["blocker"])]
    yield plain(f"{_files(command, plans)}. {_findings(command, plans)}.")
    blocked = any(program.status == "needs-person" for program in programs)
    if blocked and not any(plan.project.config.options.partial for plan in plans):
        yield plain(
            "A blocked program is left untouched. `rewrite --partial` makes the other edits and marks the rest."
        )
    if any(_adds(plan, b"cuda.amp") for plan in plans):
        yield plain("Mixed precision is spelled torch.cuda.amp. For torch.amp, pass --target-torch 2.4 or later.")


def _files(command: Command, plans: Sequence[Plan]) -> str:
    read = sum(len(plan.project.targets) for plan in plans)
    changed = sum(len(plan.changes) for plan in plans)
    if not read:
        return "No Python files to read"
    if command == "check":
        return f"Checked {count(read, 'file')}"
    if not changed:
        return f"Read {count(read, 'file')} and {'changed' if command == 'rewrite' else 'would change'} none"
    return f"{'Changed' if command == 'rewrite' else 'Would change'} {count(changed, 'file')}"


def _findings(command: Command, plans: Sequence[Plan]) -> str:
    findings = [finding for plan in plans for finding in set(plan.findings)]
    fixed = sum(finding.fixed for finding in findings)
    listed = Counter(finding.severity for finding in findings if command == "check" or not finding.fixed)
    rest = ", ".join(count(number, severity) for severity, number in sorted(listed.items(), key=_gravest_first))
    if command == "check":
        return f"{rest}; `rewrite` fixes {fixed}" if fixed else rest or "No findings"
    done = f"{count(fixed, 'finding')} {'fixed' if command == 'rewrite' else 'would be fixed'}"
    return f"{done}; {rest or 'none'} left" if fixed else rest or "No findings"


def _gravest_first(item: tuple[str, int]) -> int:
    return list(STYLES).index(item[0])


def _adds(plan: Plan, text: bytes) -> bool:
    return any(
        data.count(text) > (plan.project.original(path) or b"").count(text) for path, data in plan.changes.items()
    )
