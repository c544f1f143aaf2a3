"""A verdict as text, JSON or Markdown."""

import dataclasses
import json
import math
import textwrap
from typing import Literal

from ddpmigrate.verify.verdict import Finding, Step, Verdict, Weight

FIRST_ROWS, LAST_ROWS = 6, 2
HEADINGS = ("step", "OLD loss", "NEW loss", "gradient error")
HEADLINES = {
    "equivalent": "Equivalent: NEW trains as OLD does.",
    "different": "Different: NEW does not train as OLD does.",
    "inconclusive": "Inconclusive: this is not a pass.",
}


def render(verdict: Verdict, format: Literal["text", "json", "markdown"]) -> str:
    return {"text": _text, "json": _json, "markdown": _markdown}[format](verdict)


def _rows(steps: list[Step]) -> list[tuple[str, ...]]:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    rows: list[tuple[str, ...]] = [
        (str(step.number), cell(step.old_loss, ".6f"), cell(step.new_loss, ".6f"), cell(step.gradient_error, ".1e"))
        for step in steps
    ]
    if len(rows) <= FIRST_ROWS + LAST_ROWS + 1:
        return rows
    worst = max(range(len(steps)), key=lambda index: steps[index].gradient_error or 0)
    shown = sorted({*range(FIRST_ROWS), worst, *range(len(rows) - LAST_ROWS, len(rows))})
    gap = ("...", "", "", "")
    return [
        row for index in shown for row in ([rows[index]] if not index or index - 1 in shown else [gap, rows[index]])
    ]


def _lists(verdict: Verdict) -> list[tuple[str, list[str]]]:
    lists = [("Compared", verdict.compared), ("Replaced", verdict.replaced), ("Never reached", verdict.unreached)]
    return [(title, items) for title, items in lists if items]


def _ordered(verdict: Verdict) -> list[Finding]:
    return sorted(verdict.findings, key=lambda finding: list(Weight).index(finding.weight))


def _text(verdict: Verdict) -> str:
    blocks = [verdict.ran]
    if verdict.steps:
        table = (f"{a:>6}{b:>14}{c:>14}{d:>16}".rstrip() for a, b, c, d in (HEADINGS, *_rows(verdict.steps)))
        blocks.append("\n".join(table))
    blocks += ["\n".join([f"{title}:", *(f"  {item}" for item in items)]) for title, items in _lists(verdict)]
    for finding in _ordered(verdict):
        head = f"{finding.where + ': ' if finding.where else ''}{finding.weight.value}: {finding.message}"
        blocks.append("\n".join(filter(None, [head, textwrap.indent(finding.advice, "  ")])))
    return "\n\n".join(filter(None, [*blocks, HEADLINES[verdict.outcome]])) + "\n"


def _markdown(verdict: Verdict) -> str:
    blocks = [f"### {HEADLINES[verdict.outcome]}", verdict.ran]
    for finding in _ordered(verdict):
        where = f" at `{finding.where}`" if finding.where else ""
        blocks.append(f"**{finding.weight.value.capitalize()}**{where}: {finding.message}")
        blocks.append(f"```\n{finding.advice}\n```" if "\n" in finding.advice else finding.advice)
    if verdict.steps:
        rows = (HEADINGS, ("--:",) * len(HEADINGS), *_rows(verdict.steps))
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    blocks += ["\n".join([f"**{title}**", *(f"- {item}" for item in items)]) for title, items in _lists(verdict)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _json(verdict: Verdict) -> str:
    def finite(step: Step) -> dict[str, float | None]:
        fields = dataclasses.asdict(step).items()
        return {name: value if value is not None and math.isfinite(value) else None for name, value in fields}

    document = {
        "version": 1,
        "verdict": verdict.outcome,
        "ran": verdict.ran,
        "findings": [{**dataclasses.asdict(finding), "weight": finding.weight.value} for finding in _ordered(verdict)],
        "steps": [finite(step) for step in verdict.steps],
        "compared": verdict.compared,
        "replaced": verdict.replaced,
        "unreached": verdict.unreached,
    }
    return json.dumps(document, indent=2) + "\n"
