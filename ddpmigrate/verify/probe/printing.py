"""Records what a script reports after an evaluation, by print, by logging, to a text file or to a tracker."""

from __future__ import annotations

import builtins
import contextlib
import io
import json
import logging
import sys
from typing import Any

from . import loaders
from .patching import Hook, around, hook_caller
from .state import is_project, run, site

LONGEST = 2000

evaluated = False  # since the last backward


def wanted() -> bool:
    """Lines from within a pass show running values, which may rightly be one rank's."""
    return run.rank == 0 and not loaders.in_a_pass() and (evaluated or loaders.after_unused_pass())


def report(text: str) -> None:
    if wanted() and any(character.isdigit() for character in text):
        run.emit("line", text=text[:LONGEST].replace(run.root + run.job.top, ""), site=site())


class ReportingFile(io.TextIOWrapper):
    def write(self, text: str) -> int:
        if wanted() and is_project(sys._getframe(1).f_code.co_filename):
            report(text)
        return super().write(text)


def _open(real: Hook, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
    plain = real(file, mode, *args, **options)
    if type(plain) is not io.TextIOWrapper or not set(mode) & set("wa") or len(args) > 2:
        return plain
    settings = {key: getattr(plain, key) for key in ("encoding", "errors", "line_buffering")}
    reporting = ReportingFile(plain.detach(), newline=options.get("newline"), **settings)
    vars(reporting)["mode"] = mode
    return reporting


def install() -> None:
    around(builtins, "open")(_open)

    @around(builtins, "print")
    def show(real: Hook, *values: Any, **options: Any) -> None:
        if wanted() and is_project(hook_caller()):
            report(" ".join(map(str, values)))
        real(*values, **options)

    @around(logging.Logger, "callHandlers")
    def log(real: Hook, logger: Any, record: logging.LogRecord) -> None:
        real(logger, record)
        if wanted() and site():
            with contextlib.suppress(TypeError, ValueError):  # logging too survives a bad format
                report(record.getMessage())

    @around(json, "dump")
    def dump(real: Hook, obj: Any, *args: Any, **options: Any) -> None:
        if wanted() and is_project(hook_caller()):
            report(str(obj))
        real(obj, *args, **options)
