"""Findings for people."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ddpmigrate.report.rows import Row
from ddpmigrate.report.terminal import Line, plain, printable

STYLES = {"blocker": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_WIDEST_SOURCE = 200


def finding_lines(rows: Iterable[Row]) -> Iterator[Line]:
    for row in rows:
        finding, style = row.finding, STYLES[row.finding.severity]
        cell = f"cell {row.cell}:" if row.cell else ""
        place = f"{finding.path}:{cell}{finding.line}:{finding.column}: "
        yield [(place, "bold"), (finding.code, style), (f" {finding.message}", "")]
        if row.source.strip():
            number = f"{finding.line:>5} | "
            source = row.source if len(row.source) <= _WIDEST_SOURCE else row.source[:_WIDEST_SOURCE] + "..."
            yield [(number, "dim"), (source, "")]
            if finding.column <= len(source):
                indent = re.sub(r"[^\t]", " ", printable(source[: finding.column - 1]))
                yield [("| ".rjust(len(number)), "dim"), (f"{indent}^", style)]
        fixed = ", which `rewrite` fixes" if finding.fixed else ""
        yield [(f"  {finding.severity}{fixed}: ", style), (finding.remedy, "")]
        yield plain("")
