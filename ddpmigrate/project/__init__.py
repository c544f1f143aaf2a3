"""Finds the projects that the given paths belong to, and reads them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ddpmigrate.errors import Refusal
from ddpmigrate.project.config import Flags, load_config
from ddpmigrate.project.files import Project, kind_of
from ddpmigrate.project.root import find_root
from ddpmigrate.project.walk import read_project

__all__ = ["Flags", "Project", "find_roots", "load_projects", "project_of_one_file"]


def find_roots(paths: Sequence[Path]) -> list[Path]:
    """A root that lies inside another counts as part of it."""
    roots = {find_root(folder) for folder in {_folder_of(_resolve(path)) for path in paths}}
    return sorted(root for root in roots if roots.isdisjoint(root.parents))


def load_projects(paths: Sequence[Path], flags: Flags) -> list[Project]:
    targets = sorted({_resolve(path) for path in paths})
    projects = []
    for root in find_roots(targets):
        inside = [target for target in targets if target.is_relative_to(root)]
        home = Path(os.path.commonpath([_folder_of(target) for target in inside]))
        projects.append(read_project(root, inside, load_config(root, home, flags)))
    return projects


def project_of_one_file(path: Path, data: bytes, flags: Flags) -> Project:
    """The project that standard input stands for. Only its settings come from the disk."""
    path = path.parent.resolve() / path.name
    config = load_config(find_root(path.parent) if path.parent.is_dir() else path.parent, path.parent, flags)
    project = Project(path.parent, [path], config)
    project.files[kind_of(path.name) or "python"][path.name] = data
    if not config.excludes(str(path)):
        project.targets.add(path.name)
    return project


def _folder_of(target: Path) -> Path:
    return target if target.is_dir() else target.parent


def _resolve(path: Path) -> Path:
    if not path.exists():
        raise Refusal(f"{path} does not exist")
    if not path.is_file() and not path.is_dir():
        raise Refusal(f"{path} is neither a file nor a folder. To read from a pipe, use the path -")
    real = path.resolve()
    if path.is_symlink() and path.is_file() and not real.is_relative_to(find_root(path.parent.resolve())):
        raise Refusal(f"{path} is a link that leads out of its project. To migrate that file, name {real}")
    return real
