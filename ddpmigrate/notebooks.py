"""Checks a notebook as the script that its cells make, and maps the findings back to the cells."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from codemods import Finding, Options, plan_migration
from codemods.source import Source
from ddpmigrate.codes import NOTEBOOK, UNREADABLE_NOTEBOOK, finding
from ddpmigrate.suppression import is_suppressed

_WORTH_CHECKING = re.compile(rb"DataParallel|data_parallel|DistributedSampler|GradScaler|\bapex\b|distributed")
_MAGIC = re.compile(r"^(\s*)(?:[\w, ]+=\s*)?(?:!(?!=)|%[%a-z]|\?).*|^(\s*)[\w.]+\?+$")
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time|capture|prun)")


@dataclass(frozen=True)
class CellFinding(Finding):
    """`line` counts from the top of the cell. Cells count from 1, Markdown included."""

    cell: int = 1
    source: str = ""


@dataclass(frozen=True)
class _Line:
    cell: int
    number: int
    text: str


def check_notebooks(notebooks: Mapping[str, bytes], sources: Mapping[str, bytes], options: Options) -> list[Finding]:
    """A notebook is never rewritten, so nothing in it is fixed and nothing blocks a rewrite."""
    findings: list[Finding] = []
    scripts: dict[str, tuple[str, list[_Line]]] = {}
    for path, data in notebooks.items():
        if _WORTH_CHECKING.search(data):
            lines = list(_python_lines(path, data, findings))
            scripts[f"{path.removesuffix('.ipynb')}_ipynb.py"] = path, lines
    if not scripts:
        return findings
    files = {name: "".join(f"{line.text}\n" for line in lines).encode() for name, (_, lines) in scripts.items()}
    migration = plan_migration({**sources, **files}, replace(options, select=(), partial=False), scripts)
    for name, (path, lines) in scripts.items():
        texts = [line.text for line in lines]
        found = [item for item in migration.findings if item.path == name]
        wraps = [number for number, text in enumerate(texts, 1) if re.match(r"[^#]*DataParallel\(", text)]
        if found and wraps and not is_suppressed(NOTEBOOK.id, texts, wraps[0], wraps[0]):
            found.append(finding(NOTEBOOK, path, wraps[0], 1, "DDP needs a script: this notebook is not rewritten"))
        findings += (_in_cell(item, path, lines[min(item.line, len(lines)) - 1]) for item in found)
    return [item for item in findings if options.reports(item.code)]


def _in_cell(item: Finding, path: str, line: _Line) -> CellFinding:
    severity = "warning" if item.severity == "blocker" else item.severity
    moved = replace(item, path=path, line=line.number, severity=severity, fixed=False)
    return CellFinding(**asdict(moved), cell=line.cell, source=line.text)


def _python_lines(path: str, data: bytes, findings: list[Finding]) -> Iterator[_Line]:
    try:
        cells = [("".join(cell["source"]), cell["cell_type"]) for cell in json.loads(data)["cells"]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        findings.append(finding(UNREADABLE_NOTEBOOK, path, 1, 1, f"this is not a version 4 notebook: {error!r}"))
        return
    for cell, (text, kind) in enumerate(cells, 1):
        if kind != "code" or _OTHER_LANGUAGE.match(text):
            continue
        written = re.split(r"\r\n|\r|\n", text)
        without_magics = [_MAGIC.sub(r"\1\2pass", line) for line in written]
        lines = next((lines for lines in (written, without_magics) if _parses(lines)), None)
        if lines is None:
            unread = finding(UNREADABLE_NOTEBOOK, path, 1, 1, "this cell is not Python, and was not checked")
            findings.append(_in_cell(unread, path, _Line(cell, 1, written[0])))
        yield from (_Line(cell, number, line) for number, line in enumerate(lines or [], 1))


def _parses(lines: list[str]) -> bool:
    try:
        Source("cell", "\n".join(lines).encode())
    except (SyntaxError, UnicodeError):
        return False
    return True
