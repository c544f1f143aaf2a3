"""What a project's requirement lists say about torch and apex."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from codemods import Finding
from codemods.source import MAX_BYTES
from ddpmigrate.codes import APEX_REQUIREMENT, finding

_LISTS = ("*requirements*.txt", "requirements/*.txt", "environment*.y*ml", "pyproject.toml", "setup.py", "setup.cfg")
# pip's `torch<3,>=2.4`, conda's `pytorch=2.4` and Poetry's `torch = "^2.4"` or `torch = {version = "^2.4"}`.
_TORCH_FLOOR = re.compile(
    r"""(?<![\w.-])(?:py)?torch(?:\[[\w, -]*\])?[ \t(]*
        (?:(?:<=?|!=)[\w.* ]+,\ *)*
        (?:=\ *(?:\{[^}\n]*?version\ *=\ *)?["'][\^~>= ]*|===?|>=?|~=|=)\ *
        (\d+)(?:\.(\d+))?""",
    re.VERBOSE | re.IGNORECASE,
)
_APEX = re.compile(r"(?<![a-z0-9])apex(?![a-z0-9])", re.IGNORECASE)


def required_torch(folder: Path) -> tuple[int, int] | None:
    """The oldest release of torch that a list in `folder` names. `setup.py` is searched, never run."""
    files = (file for pattern in _LISTS for file in folder.glob(pattern) if file.is_file())
    lists = (file.read_bytes() for file in files if file.stat().st_size <= MAX_BYTES)
    floors = (_TORCH_FLOOR.findall(line) for data in lists for line in _lines(data))
    return min(((int(major), int(minor or 0)) for found in floors for major, minor in found), default=None)


def apex_requirements(lists: dict[str, bytes]) -> Iterator[Finding]:
    """The first mention of apex in each requirements file or Dockerfile."""
    for path, data in lists.items():
        for number, line in enumerate(_lines(data), 1):
            if match := _APEX.search(line):
                yield finding(APEX_REQUIREMENT, path, number, match.start() + 1, "apex is installed here")
                break


def _lines(data: bytes) -> list[str]:
    return [line.partition("#")[0] for line in data.decode("utf-8-sig", "replace").split("\n")]
