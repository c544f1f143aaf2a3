"""What is known of a project once it has been read."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ddpmigrate.project.config import Config

Kind = Literal["python", "notebook", "launcher", "requirements"]

_KINDS = re.compile(
    r"(?P<python>.*\.py)|(?P<notebook>.*\.ipynb)|(?P<launcher>.*\.(?:sh|bash|slurm|sbatch|pbs))"
    r"|(?P<requirements>.*requirements.*\.txt|environment.*\.ya?ml|.*Dockerfile.*)",
    re.DOTALL,
)
_NAMES: dict[str | None, Kind] = {kind: kind for kind in ("python", "notebook", "launcher", "requirements")}


def kind_of(name: str) -> Kind | None:
    match = _KINDS.fullmatch(name)
    return _NAMES[match.lastgroup] if match else None


@dataclass
class Project:
    """Files are named by POSIX paths relative to `root`."""

    root: Path
    paths: list[Path]  # what the user named, resolved
    config: Config
    files: defaultdict[Kind, dict[str, bytes]] = field(default_factory=lambda: defaultdict(dict))
    targets: set[str] = field(default_factory=set)  # the Python files and notebooks at or below `paths`
    excluded: set[str] = field(default_factory=set)  # read only because another file imports them
    skipped: list[str] = field(default_factory=list)  # sentences for the summary

    def original(self, path: str) -> bytes | None:
        return next((files[path] for files in self.files.values() if path in files), None)
