"""Migrated copies of a project, for `rewrite --out` and for `verify`. Datasets and checkpoints are not copied."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddpmigrate.errors import Refusal
from ddpmigrate.plan import Plan
from ddpmigrate.project.walk import is_clutter

# Beyond these, a file or a folder without code counts as data.
MAX_COPIED_BYTES = 20_000_000
MAX_COPIED_FILES = 1_000
_LINKED_LEVELS = 2


def smallest_folder(plans: Sequence[Plan]) -> Path:
    """The folder that holds what the user named, all that its programs import, and all that changes."""
    folders = [path if path.is_dir() else path.parent for plan in plans for path in plan.project.paths]
    for plan in plans:
        files = [
            *plan.changes,
            *(file for program in plan.programs for file in (program.entry, *program.files)),
        ]
        folders += ((plan.project.root / file).parent for file in files)
    return Path(os.path.commonpath(folders))


def write_out(plans: Sequence[Plan], top: Path, out: Path) -> list[Path]:
    """Makes `out` a migrated copy of `top`, or leaves it as it was. Returns the data that was left out."""
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. No file was changed")
    try:
        return _copy_migrated(plans, top, out)
    except BaseException as error:
        shutil.rmtree(out, ignore_errors=True)
        if existed:
            out.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise Refusal(f"cannot write {out}: {error}. No file was changed") from error
        raise


def copy_among_links(plan: Plan, top: Path, scratch: Path) -> Path:
    """A migrated copy of `top` in `scratch`. Its data and its surroundings are linked, so `../data` is there too."""
    around = top.parents[:_LINKED_LEVELS]
    base = (top, *around)[-1]
    home = scratch / "copy"
    left_out = _copy_migrated([plan], top, home / top.relative_to(base))
    neighbours = [path for folder in around if os.access(folder, os.R_OK) for path in folder.iterdir()]
    for path in (*left_out, *neighbours):
        if not top.is_relative_to(path):
            (home / path.relative_to(base)).symlink_to(path)
    return home / top.relative_to(base)


def _copy_migrated(plans: Sequence[Plan], top: Path, out: Path) -> list[Path]:
    """Copies `top` to `out` with the plans' changes. Returns the data that was left out."""
    changes = {plan.project.root / path: data for plan in plans for path, data in plan.changes.items()}
    code = {plan.project.root / path for plan in plans for path in plan.project.files["python"]} | changes.keys()
    with_code = {folder for file in code for folder in file.parents}
    out = out.resolve()
    left_out = []

    def copy(folder: Path) -> None:
        entries = list(os.scandir(folder))
        (out / folder.relative_to(top)).mkdir(parents=True, exist_ok=True)
        for entry in entries:
            path, copied = Path(entry.path), out / Path(entry.path).relative_to(top)
            if path == out or path in changes:
                continue
            if entry.is_symlink():
                real = Path(os.path.realpath(path))
                copied.symlink_to(os.path.relpath(real, folder) if real.is_relative_to(top) else real)
            elif entry.is_dir() and path not in with_code and is_clutter(entry):
                continue
            elif path not in code and path not in with_code and _is_data(path):
                left_out.append(path)
            elif entry.is_dir():
                copy(path)
            elif entry.is_file() and entry.name != ".git":
                shutil.copy2(path, copied)

    copy(top)
    for file, data in changes.items():
        (out / file.relative_to(top)).write_bytes(data)
        if file.exists():
            shutil.copymode(file, out / file.relative_to(top))
    return sorted(left_out)


def _is_data(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return True
    total = 0
    for count, size in enumerate(_sizes(str(path)), 1):
        total += size
        if count > MAX_COPIED_FILES or total > MAX_COPIED_BYTES:
            return True
    return False


def _sizes(path: str) -> Iterator[int]:
    if os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK):
        with os.scandir(path) as entries:
            for entry in entries:
                yield from _sizes(entry.path)
    else:
        yield os.lstat(path).st_size
