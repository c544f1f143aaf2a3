"""The `.gitignore` files that are in force in a folder."""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Ignores:
    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()  # each with its folder; the innermost first

    def entering(self, folder: Path) -> Ignores:
        file = folder / ".gitignore"
        if not os.path.isfile(file):
            return self
        lines = []
        for line in os.fsdecode(file.read_bytes().removeprefix(BOM_UTF8)).splitlines():
            with suppress(ValueError, re.error):  # git passes over a malformed pattern
                GitIgnoreSpec.from_lines([line])
                lines.append(line)
        return Ignores(((os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines)), *self.specs))

    def match(self, path: str) -> bool:
        """`path` is absolute. A folder's ends with a slash."""
        verdicts = (spec.check_file(path.removeprefix(folder)).include for folder, spec in self.specs)
        return next((verdict for verdict in verdicts if verdict is not None), False)
