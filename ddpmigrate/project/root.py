"""Where a project begins."""

from __future__ import annotations

import os
import re
from itertools import pairwise, takewhile
from pathlib import Path

from codemods.source import MAX_BYTES
from ddpmigrate.project.gitignore import Ignores
from ddpmigrate.project.imports import imported_paths

_VERSION_CONTROL = (".git", ".hg")
_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
# Many projects have a stray `__init__.py` or `sys.path.append("..")` at their top, which these files give away.
_FRONT_MATTER = (*_PACKAGING, ".gitignore", "requirements.txt", "README.md", "README.rst", "LICENSE")
_LOOSE_LEVELS = 3  # how far above a folder of loose scripts we look
_REACHES_UP = re.compile(rb"""["']\.\.["'/]|dirname\([\w.]*dirname\(|\.parent\.parent|\.parents\[|\bpardir\b""")


def find_root(folder: Path) -> Path:
    """The checkout around `folder`. Without one, the nearest packaged project, widened as far as its imports ask."""
    ladder = _folder_and_private_parents(folder)
    own = ladder
    checkout = next((step for step in ladder if _holds(step, _VERSION_CONTROL)), None)
    if checkout:
        ignored = _ignored_step(ladder[: ladder.index(checkout) + 1])
        if ignored is None:
            return checkout
        own = ladder[: ladder.index(ignored) + 1]
    root = next((step for step in own if _holds(step, _PACKAGING)), folder)
    while (wider := _wider(root, ladder[ladder.index(root) + 1 :])) is not None:
        root = wider
    return root


def _folder_and_private_parents(folder: Path) -> list[Path]:
    """Stops below the folders that hold everybody's things, even if dotfiles have made one of them a checkout."""
    places = os.path.expanduser("~"), "/tmp", *filter(None, map(os.getenv, ("TMPDIR", "TEMP")))
    shared = {Path(os.path.realpath(place)) for place in places}
    shared |= {parent for path in shared for parent in path.parents}
    shared |= {parent for parent in folder.parents if parent.name in ("", "site-packages", "dist-packages")}
    return [folder, *takewhile(lambda parent: parent not in shared, folder.parents)]


def _ignored_step(ladder: list[Path]) -> Path | None:
    """The outermost folder that the checkout at the ladder's top ignores, and which is thus no part of it."""
    ignores = Ignores()
    for parent, folder in pairwise(reversed(ladder)):
        ignores = ignores.entering(parent)
        if ignores.match(f"{folder}/"):
            return folder
    return None


def _holds(folder: Path, names: tuple[str, ...]) -> bool:
    return any(os.path.exists(folder / name) for name in names)


def _wider(root: Path, parents: list[Path]) -> Path | None:
    if not parents:
        return None
    sources = _scripts_in(root)
    reaches_up = any(b"sys.path" in text and _REACHES_UP.search(text) for text in sources)
    is_top = _holds(root, _FRONT_MATTER) and not _holds(parents[0], _FRONT_MATTER)
    if (reaches_up or _holds(root, ("__init__.py",))) and not is_top:
        return parents[0]
    names = {path.partition(".")[0] for source in sources for path in imported_paths(source)}
    missing = [name for name in names if name and not _supplies(root, name)]
    for parent in parents[:_LOOSE_LEVELS]:
        prefix = ".".join(root.relative_to(parent).parts) + "."
        uses_root = any(path.startswith(prefix) for text in _scripts_in(parent) for path in imported_paths(text))
        if uses_root or any(_supplies(parent, name) for name in missing):
            return parent
    return None


def _scripts_in(folder: Path) -> list[bytes]:
    files = (path for path in folder.glob("*.py") if path.is_file() and not path.is_symlink())
    return [path.read_bytes() for path in files if os.access(path, os.R_OK) and path.stat().st_size <= MAX_BYTES]


def _supplies(folder: Path, name: str) -> bool:
    """A neighbouring checkout that happens to be called `apex` is no package."""
    package = folder / name
    if _holds(folder, (f"{name}.py",)):
        return True
    return os.path.isdir(package) and not _holds(package, _VERSION_CONTROL + _PACKAGING) and any(package.rglob("*.py"))
