"""The `.gitignore` files that are in force in a folder."""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Ignores:
    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()  # each with its folder; the innermost first

    def entering(self, folder: Path) -> Ignores:
        file = folder / ".gitignore"
        if not os.path.isfile(file):
            return self
        lines = os.fsdecode(file.read_bytes().removeprefix(BOM_UTF8)).splitlines()
        spec = GitIgnoreSpec([pattern for line in lines for pattern in _patterns(line)])
        return Ignores(((os.path.join(folder, ""), spec), *self.specs))

    def match(self, path: str) -> bool:
        """`path` is absolute. A folder's ends with a slash."""
        verdicts = (spec.check_file(path.removeprefix(folder)).include for folder, spec in self.specs)
        return next((verdict for verdict in verdicts if verdict is not None), False)


@cache
def _patterns(line: str) -> Sequence[Any]:
    line = re.sub(r"^(!?)\*+(/?)\s*$", r"\1?*\2", line)  # for pathspec, a bare `*` outranks a later `!*/`
    try:
        return GitIgnoreSpec.from_lines([line]).patterns
    except (ValueError, re.error):  # git passes over a malformed pattern
        return ()
