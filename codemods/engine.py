from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from codemods.findings import Finding, ProgramReport
from codemods.options import Options


class RenderError(Exception):
    """Our own output failed its check. The message names the file."""


@dataclass
class Migration:
    programs: list[ProgramReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def render(self) -> dict[str, bytes]:
        """The new bytes of every changed or added file."""
        raise NotImplementedError


def plan_migration(files: Mapping[str, bytes], options: Options, targets: Collection[str] | None = None) -> Migration:
    """`files` maps POSIX paths, relative to the project's root, to the bytes of its Python files.

    Only programs that contain one of `targets` (default: all) are planned.
    """
    raise NotImplementedError
