"""SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
import re
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from codemods import Code
from ddpmigrate.codes import CODES
from ddpmigrate.report.rows import Report, Row

_LEVELS = {"blocker": "error", "warning": "warning", "note": "note"}


def render(report: Report) -> str:
    driver = {"name": "ddpmigrate", "version": version("ddpmigrate"), "rules": [_rule(code) for code in CODES.values()]}
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": [_result(r) for r in report.rows]}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(code: Code) -> dict[str, Any]:
    return {
        "id": code.id,
        "name": code.name,
        "shortDescription": _message(code.name.replace("-", " ")),
        "fullDescription": _message(code.why),
        "help": _message(code.remedy),
        "defaultConfiguration": {"level": _LEVELS[code.severity]},
    }


def _result(row: Row) -> dict[str, Any]:
    finding = row.finding
    location: dict[str, Any] = {"artifactLocation": {"uri": quote(os.fsencode(finding.path))}}
    location["region"] = {"startLine": 1} if row.cell else {"startLine": finding.line, "startColumn": finding.column}
    return {
        "ruleId": finding.code,
        "level": _LEVELS[finding.severity],
        "message": _message(f"{row.message_with_cell}\n{finding.remedy}"),
        "locations": [{"physicalLocation": location}],
    }


def _message(text: str) -> dict[str, str]:
    """In SARIF, `{0}` is a placeholder and `heads[0](x)` a link."""
    text = text.replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"\[([^\[\]]*)\](?=\()", r"\\[\1\\]", text)}
