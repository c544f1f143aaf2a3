"""Replaces a project's files, all or none.

1. A journal in the project's root lists the files.
2. Each new version is written beside its file. Then each old version is copied beside it too.
3. The new versions are renamed into place.
4. `_settle` removes the leftovers. After an error it first puts the old versions back, and so it does after a kill
   that left a new version waiting.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ddpmigrate.errors import Refusal
from ddpmigrate.plan import Plan

JOURNAL = ".ddpmigrate-journal"


def write_in_place(plans: Sequence[Plan]) -> None:
    changes = [
        (plan.project.root / path, plan.project.original(path), data)
        for plan in plans
        for path, data in plan.changes.items()
    ]
    begun: list[Path] = []
    is_done = False
    try:
        for file, old, _ in changes:
            _require_no_leftovers(file)
            _require_replaceable(file, old)
        for plan in plans:
            if plan.changes:
                file = plan.project.root / JOURNAL
                with open(file, "xb") as journal:
                    begun.append(plan.project.root)
                    _write_through(journal, _journal_of(plan))
        for file, _, new in changes:
            _write_beside(file, "new", new)
        for file, old, _ in changes:
            if old is not None:
                _write_beside(file, "old", old)
                shutil.copystat(file, _beside(file, "old"))
        for file, old, _ in changes:
            _require_replaceable(file, old)
            os.replace(_beside(file, "new"), file)
        is_done = True
    except OSError as error:
        raise Refusal(f"cannot write {file}: {error.strerror}. No file was changed") from error
    finally:
        for root in begun:
            _settle(root, undo=not is_done)


def progress_of(plans: Sequence[Plan]) -> str:
    """What an interruption has left on the disk, as a sentence."""
    if any(was_interrupted(plan.project.root) for plan in plans):
        return "Run `ddpmigrate rewrite` again to complete the rewrite."
    written = (_holds(plan.project.root / path, data) for plan in plans for path, data in plan.changes.items())
    return "The rewrite was already complete." if any(written) else "No file was changed."


def was_interrupted(root: Path) -> bool:
    return (root / JOURNAL).exists()


def recover(root: Path) -> None:
    """Undoes a rewrite that was killed before its last file was in place."""
    _settle(root, undo=False)


def _journal_of(plan: Plan) -> bytes:
    return json.dumps({path: _digest(data) for path, data in plan.changes.items()}).encode()


def _holds(file: Path, data: bytes) -> bool:
    return file.is_file() and file.read_bytes() == data


def _require_no_leftovers(file: Path) -> None:
    """Those of a rewrite that had another root, so that we have not seen its journal."""
    for copy in (_beside(file, "new"), _beside(file, "old")):
        if os.path.lexists(copy):
            root = next(filter(was_interrupted, file.parents), None)
            advice = f"Run `ddpmigrate rewrite {root}` first" if root else "Move it away"
            raise Refusal(f"{copy} is left from an interrupted rewrite. {advice}. No file was changed")


def _require_replaceable(file: Path, old: bytes | None) -> None:
    if old is None:
        if os.path.lexists(file):
            raise Refusal(f"the migration adds {file}, which is already there. No file was changed")
    elif not _holds(file, old):
        raise Refusal(f"{file} was edited while it was being migrated. No file was changed; run the command again")
    elif not os.access(file, os.W_OK):
        raise Refusal(f"{file} is read-only. No file was changed; make it writable, or use --out")


def _write_beside(file: Path, version: str, data: bytes) -> None:
    copy = _beside(file, version)
    with open(copy, "xb") as stream:
        if file.exists():
            if hasattr(os, "chown"):
                with suppress(PermissionError):  # only root can give a file away
                    os.chown(copy, file.stat().st_uid, file.stat().st_gid)
            shutil.copymode(file, copy)
        _write_through(stream, data)


def _write_through(stream: BinaryIO, data: bytes) -> None:
    stream.write(data)
    stream.flush()
    os.fsync(stream.fileno())


def _settle(root: Path, undo: bool) -> None:
    try:
        digests = {root / path: digest for path, digest in json.loads((root / JOURNAL).read_bytes()).items()}
    except ValueError:
        digests = {}  # the journal itself was cut short, so nothing else was begun
    digests = {file: digest for file, digest in digests.items() if file.resolve().is_relative_to(root)}
    if undo or any(_beside(file, "new").exists() for file in digests):
        for file, digest in digests.items():
            if not _beside(file, "new").exists():
                _put_back(file, digest)
    for version in ("old", "new"):
        for file in digests:
            _beside(file, version).unlink(missing_ok=True)
    (root / JOURNAL).unlink()


def _put_back(file: Path, new_digest: str) -> None:
    old = _beside(file, "old")
    if file.is_file() and _digest(file.read_bytes()) == new_digest:
        if old.exists():
            os.replace(old, file)
        else:
            file.unlink()
    elif old.exists():
        raise Refusal(
            f"{file} was edited after an interrupted rewrite had replaced it. Its original is {old}: "
            "carry your edits over to that, rename it back, and run `ddpmigrate rewrite` again"
        )


def _beside(file: Path, version: str) -> Path:
    return file.with_name(f".{file.name}.ddpmigrate-{version}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
