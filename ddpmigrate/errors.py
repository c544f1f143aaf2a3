"""Failures that end a command with exit status 2."""

from __future__ import annotations

import traceback


class Refusal(Exception):
    """The command cannot be carried out. The message says why, and what to change."""


def describe_crash(error: Exception, paths: list[str]) -> str:
    """Words for a fault of ours. They name the file that was being worked on, or else `paths`."""
    from codemods.source import Source

    where = ", ".join(paths)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            source = value if isinstance(value, Source) else getattr(value, "__dict__", {}).get("source")
            if isinstance(source, Source):
                where = source.path
    return (
        f"internal error while working on {where}: {type(error).__name__}: {error}\n"
        "No file was changed. Set DDPMIGRATE_TRACEBACK=1 to get the details for a bug report."
    )
