"""Flags, `[tool.ddpmigrate]` and the project's requirements become options, in that order of precedence."""

from __future__ import annotations

import difflib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from codemods import Options
from ddpmigrate.codes import CODES
from ddpmigrate.errors import Refusal
from ddpmigrate.project.requirements import required_torch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {"select": list, "ignore": list, "exclude": list, "target-torch": str, "sync-bn": bool}
_EXPECTED = {list: "a list of strings", str: 'a string, such as "2.4"', bool: "true or false"}


@dataclass(frozen=True)
class Flags:
    """None stands for a flag that was not given."""

    select: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    target_torch: str | None = None
    sync_bn: bool | None = None
    partial: bool = False


@dataclass(frozen=True)
class Config:
    options: Options
    exclude: GitIgnoreSpec
    exclude_base: str  # the folder that patterns with a slash start from, with its own final slash

    def excludes(self, path: str) -> bool:
        """`path` is absolute. A folder's ends with a slash."""
        return bool(self.exclude.patterns) and self.exclude.match_file(path.removeprefix(self.exclude_base))


def load_config(root: Path, home: Path, flags: Flags) -> Config:
    """The nearest settings at or above `home`, the folder that holds what the user named."""
    folders = [folder for folder in (home, *home.parents) if folder.is_relative_to(root)]
    table, base = next(((table, folder) for folder in folders if (table := _table(folder))), ({}, root))
    release = flags.target_torch or table.get("target-torch")
    options = Options(
        target_torch=_release(release) if release else next(filter(None, map(required_torch, folders)), None),
        sync_bn=table.get("sync-bn", False) if flags.sync_bn is None else flags.sync_bn,
        partial=flags.partial,
        select=_prefixes(flags.select or table.get("select", [])),
        ignore=_prefixes(flags.ignore or table.get("ignore", [])),
    )
    patterns = [os.fsdecode(pattern.encode()) for pattern in table.get("exclude", [])]  # as the walk spells names
    if flags.exclude:
        patterns = _split(flags.exclude)
        base = Path.cwd() if home.is_relative_to(Path.cwd()) or Path.cwd().is_relative_to(root) else home
    try:
        spec = GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", pattern) for pattern in patterns)
    except (ValueError, re.error) as error:
        raise Refusal(f"exclude takes patterns as in .gitignore: {error}") from error
    return Config(options, spec, os.path.join(base, ""))


def _table(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    if not file.is_file():
        return {}
    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool")
    except ValueError as error:
        raise Refusal(f"{file} is not valid TOML in UTF-8: {error}") from error
    table = tools.get("ddpmigrate", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise Refusal(f"{file}: tool.ddpmigrate must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(_KEYS)}."
            raise Refusal(f"{file}: unknown key {key!r} in [tool.ddpmigrate]. {hint}")
        items = value if isinstance(value, list) else []
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in items):
            raise Refusal(f"{file}: {key} in [tool.ddpmigrate] must be {_EXPECTED[_KEYS[key]]}")
    return table


def _release(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:\.(\d+))?(?:\.\d+)?(?:\+\w+)?", text.strip())
    if not match:
        raise Refusal(f"target-torch must be a release, such as 2.4, not {text!r}")
    return int(match[1]), int(match[2] or 0)


def _split(values: Sequence[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def _prefixes(values: Sequence[str]) -> tuple[str, ...]:
    prefixes = tuple(value.upper() for value in _split(values))
    for prefix in prefixes:
        if not any(code.startswith(prefix) for code in CODES):
            raise Refusal(f"no code starts with {prefix!r}. `ddpmigrate explain` lists them all")
    return prefixes
