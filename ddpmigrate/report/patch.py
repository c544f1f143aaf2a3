"""A patch that `git apply` accepts. It is made of bytes, so every encoding and line end passes through."""

from __future__ import annotations

import difflib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddpmigrate.plan import Plan
from ddpmigrate.report.terminal import show

_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def patch_folder(plans: Sequence[Plan]) -> Path:
    """Where the patch applies. `git apply` refuses paths with `..`, so that is not always the working folder."""
    if all((plan.project.root / path).is_relative_to(Path.cwd()) for plan in plans for path in plan.changes):
        return Path.cwd()
    return Path(os.path.commonpath([plan.project.root for plan in plans]))


def print_patch(plans: Sequence[Plan]) -> None:
    folder = patch_folder(plans)
    lines = [
        line
        for plan in plans
        for path, new in plan.changes.items()
        for line in _diff((plan.project.root / path).relative_to(folder).as_posix(), plan.project.original(path), new)
    ]
    if sys.stdout.isatty():
        texts = (line.decode(errors="replace").rstrip("\r\n") for line in lines)
        show(([(text, _STYLES.get(text[:1], ""))] for text in texts), sys.stdout)
    else:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()


def _diff(path: str, old: bytes | None, new: bytes) -> Iterator[bytes]:
    # No `diff --git` line: with one, git would read the paths from the top of the checkout, and skip them in silence.
    before = b"/dev/null" if old is None else _header(f"a/{path}")
    old_lines, new_lines = io.BytesIO(old or b"").readlines(), io.BytesIO(new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, before, _header(f"b/{path}")):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _header(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = re.sub(rb'["\\\x00-\x1f]', lambda match: b"\\%03o" % match[0][0], name)
    if escaped != name:
        return b'"' + escaped + b'"'
    return name + b"\t" if b" " in name else name
