"""Reads a project's files.

Ignored, excluded and linked paths are set aside. They are read after all if the project imports them: a program is
migrated whole, and many a `.gitignore` lists a `data/` or `models/` that holds code.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from codemods.source import MAX_BYTES
from ddpmigrate.errors import Refusal
from ddpmigrate.project.config import Config
from ddpmigrate.project.files import Kind, Project, kind_of
from ddpmigrate.project.gitignore import Ignores
from ddpmigrate.project.imports import imported_paths

MAX_NOTEBOOK_BYTES = 200_000_000  # they hold their pictures
MAX_FOLDER_DEPTH = 100
_NEVER_SOURCE = {"__pycache__", "node_modules", "site-packages"}


def read_project(root: Path, paths: list[Path], config: Config) -> Project:
    walk = _Walk(Project(root, paths, config))
    walk.enter("", Ignores(), is_target=root in paths)
    walk.read_what_is_imported()
    return walk.project


def is_clutter(folder: os.DirEntry[str]) -> bool:
    """Hidden folders, caches and environments."""
    return (
        folder.name.startswith(".")
        or folder.name in _NEVER_SOURCE
        or any(os.path.exists(os.path.join(folder.path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    )


@dataclass
class _Aside:
    entry: os.DirEntry[str]
    path: str
    excluded: bool


class _Walk:
    def __init__(self, project: Project) -> None:
        self.project = project
        named = [path.relative_to(project.root) for path in project.paths]
        self.named = {path.as_posix() for path in named}
        self.on_the_way = self.named | {parent.as_posix() for path in named for parent in path.parents}
        self.aside: list[_Aside] = []

    def enter(self, prefix: str, ignores: Ignores, is_target: bool) -> None:
        folder = self.project.root / prefix
        if prefix.count("/") > MAX_FOLDER_DEPTH:
            top = self.project.root / prefix.partition("/")[0]
            raise Refusal(f"{top} holds folders more than {MAX_FOLDER_DEPTH} deep. Leave it out with --exclude")
        if not os.access(folder, os.R_OK | os.X_OK):
            self.project.skipped.append(f"{prefix} cannot be read.")
            return
        entries = [entry for entry in os.scandir(folder) if self._matters(entry, prefix + entry.name)]
        ignores = ignores.entering(folder)
        for entry in sorted(entries, key=lambda entry: entry.name):
            path = prefix + entry.name
            slash = "/" if entry.is_dir() else ""
            ignored = ignores.match(entry.path + slash)
            excluded = self.project.config.excludes(entry.path + slash)
            if excluded or entry.is_symlink() or (ignored and path not in self.on_the_way):
                self.aside.append(_Aside(entry, path, excluded))
            elif slash:
                self.enter(path + slash, Ignores() if ignored else ignores, is_target or path in self.named)
            else:
                self._read(entry, path, is_target or path in self.named)

    def _matters(self, entry: os.DirEntry[str], path: str) -> bool:
        if path in self.on_the_way:
            return True
        if entry.is_symlink() and not os.path.exists(entry.path):
            return False
        return not is_clutter(entry) if entry.is_dir() else kind_of(entry.name) is not None and entry.is_file()

    def _read(self, entry: os.DirEntry[str], path: str, is_target: bool) -> None:
        kind = kind_of(entry.name) or _kind_by_shebang(entry)
        if kind is None:
            self.project.skipped.append(f"{path} is not a Python file.")
        elif kind != "notebook" or is_target:
            limit = MAX_NOTEBOOK_BYTES if kind == "notebook" else MAX_BYTES
            size = entry.stat().st_size
            if size > limit and kind != "python":
                self.project.skipped.append(f"{path} is larger than {limit:,} bytes, and was not read.")
                return
            with open(entry.path, "rb") as file:
                # One byte past the limit is enough for the engine to refuse the file.
                self.project.files[kind][path] = file.read(limit + 1 if size > limit else -1)
            if is_target and kind in ("python", "notebook"):
                self.project.targets.add(path)

    def read_what_is_imported(self) -> None:
        sources = self.project.files["python"]
        scanned: set[str] = set()
        names: set[str] = set()
        while self.aside:
            for path in sources.keys() - scanned:
                scanned.add(path)
                names.update(part for dotted in imported_paths(sources[path]) for part in dotted.split("."))
            wanted = [item for item in self.aside if item.entry.name.removesuffix(".py") in names]
            if not wanted:
                break
            self.aside = [item for item in self.aside if item.entry.name.removesuffix(".py") not in names]
            for item in wanted:
                self._read_aside(item)

    def _read_aside(self, item: _Aside) -> None:
        real = Path(item.entry.path).resolve()
        if not real.is_relative_to(self.project.root):
            self.project.skipped.append(f"{item.path} is a link that leads out of the project, and was not followed.")
        elif item.entry.is_file():
            self._read(item.entry, item.path, is_target=False)
            if item.excluded:
                self.project.excluded.add(item.path)
        elif not any(real == parent.resolve() for parent in Path(item.entry.path).parents):  # a link in a circle
            self._set_contents_aside(item)

    def _set_contents_aside(self, folder: _Aside) -> None:
        """Only what is imported by name is read, so a dataset below an imported package is never walked."""
        if not os.access(folder.entry.path, os.R_OK | os.X_OK):
            return
        for entry in os.scandir(folder.entry.path):
            item = _Aside(entry, f"{folder.path}/{entry.name}", folder.excluded)
            if not self._matters(entry, item.path):
                continue
            if entry.name.endswith(".py"):
                self._read_aside(item)
            else:
                self.aside.append(item)


def _kind_by_shebang(entry: os.DirEntry[str]) -> Kind | None:
    if not entry.is_file():
        return None
    with open(entry.path, "rb") as file:
        first = file.readline(200)
    return "python" if first.startswith(b"#!") and b"python" in first else None
