"""Annotations for GitHub Actions."""

from __future__ import annotations

from ddpmigrate.report.rows import Report, Row
from ddpmigrate.report.terminal import printable

_LEVELS = {"blocker": "error", "warning": "warning", "note": "notice"}


def render(report: Report) -> str:
    return "".join(map(_annotation, report.rows))


def _annotation(row: Row) -> str:
    finding = row.finding
    file = _escape(finding.path).replace(":", "%3A").replace(",", "%2C")
    place = "" if row.cell else f",line={finding.line},col={finding.column}"
    message = _escape(f"{finding.code} {row.message_with_cell}\n{finding.remedy}")
    return f"::{_LEVELS[finding.severity]} title=ddpmigrate ({finding.code}),file={file}{place}::{message}\n"


def _escape(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
