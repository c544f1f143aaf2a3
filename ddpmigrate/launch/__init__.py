"""Turns the shell lines that start a migrated script into `torchrun` lines, and reports those that it cannot."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

from codemods import Finding, Options, ProgramReport
from ddpmigrate.errors import Refusal, internal_error


def migrate_launchers(
    scripts: Mapping[str, bytes], programs: Sequence[ProgramReport], sources: Collection[str], options: Options
) -> tuple[dict[str, bytes], list[Finding]]:
    """The new bytes of the scripts that change, and the findings. `sources` are all the project's Python files."""
    entries = {p.entry: p for p in programs if p.status == "migrated" and p.launch.startswith("torchrun")}
    names = {(path.parent.name if path.stem == "__main__" else path.stem) for path in map(PurePosixPath, entries)}
    changes: dict[str, bytes] = {}
    findings: list[Finding] = []
    for path, data in scripts.items():
        if any(name.encode(errors="surrogateescape") in data for name in names):
            from ddpmigrate.launch.script import migrate_script

            try:
                new, found = migrate_script(path, data, entries, sources, options)
            except Exception as error:
                raise Refusal(internal_error(f"{path}: {type(error).__name__}: {error}")) from error
            findings += found
            if new != data:
                changes[path] = new
    return changes, findings
