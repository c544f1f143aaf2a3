"""Our own JSON. Fields may be added, but never removed or renamed."""

from __future__ import annotations

import json

from ddpmigrate.report.rows import Report

_FINDING_FIELDS = ("code", "severity", "path", "line", "column", "message", "remedy", "fixed")


def render(report: Report) -> str:
    programs = [{"entry": item.entry, "status": item.status, "launch": item.launch} for item in report.programs]
    findings = [
        {**{name: getattr(row.finding, name) for name in _FINDING_FIELDS}, "cell": row.cell} for row in report.rows
    ]
    return json.dumps({"version": 1, "programs": programs, "findings": findings}, indent=2) + "\n"
