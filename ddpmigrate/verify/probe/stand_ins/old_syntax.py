"""Lets OLD pass `async=`, which no Python that can run the probe reads. torch 0.4 renamed it."""

from __future__ import annotations

import io
import re
import sys
from typing import Any

from ..patching import Hook, around
from ..state import is_project, run

ASYNC_ARGUMENT = re.compile(rb"([(,]\s*)async(\s*=)")


def install() -> None:
    if not run.job.is_old:
        return

    @around(io, "open_code")  # for the script
    @around(sys.modules["_io"], "open_code")  # for what it imports
    def open_code(real: Hook, path: str) -> Any:
        if not (is_project(path) and path.endswith(".py")):
            return real(path)
        with real(path) as file:
            source, count = ASYNC_ARGUMENT.subn(rb"\1non_blocking\2", file.read())
        if count:
            run.replaced("`async=` in OLD, by `non_blocking=`")
        return io.BytesIO(source)
