"""What the rules say about a project."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

Severity = Literal["blocker", "warning", "note"]
Status = Literal["migrated", "unchanged", "needs-person"]

SUPPRESSION = re.compile(r"#\s*ddpmigrate:\s*ignore\[([^\]]*)\]")


@dataclass(frozen=True)
class Code:
    """One kind of finding. `explain` and the rules page are generated from these."""

    id: str
    name: str
    severity: Severity
    why: str
    remedy: str


@dataclass(frozen=True, order=True)
class Finding:
    path: str
    line: int
    column: int  # from 1, in characters
    code: str
    severity: Severity
    message: str
    remedy: str
    fixed: bool = False  # `rewrite` takes care of it


@dataclass(frozen=True)
class ProgramReport:
    entry: str
    status: Status
    launch: str  # the command that starts the program once it is migrated
    needs_torchrun: bool  # plain python used every GPU, and now uses one
    files: tuple[str, ...] = ()
