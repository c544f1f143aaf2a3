"""Keeps two rewrites out of one project. The lock is on the folder itself, so a kill leaves none behind."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ddpmigrate.errors import Refusal


@contextmanager
def locked(roots: Sequence[Path]) -> Iterator[None]:
    """The folders above a root get a shared lock, as another rewrite may take one of them for its root."""
    with ExitStack() as held:
        for folder in sorted({folder for root in roots for folder in (root, *root.parents)}):
            with suppress(OSError):  # a folder that we may not list, or a file system without locks
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                _lock(descriptor, folder, is_exclusive=folder in roots)
        yield


def _lock(descriptor: int, folder: Path, is_exclusive: bool) -> None:
    import fcntl  # not on Windows, which cannot open a folder and so never gets here

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"another rewrite is at work in {folder}. No file was changed") from None
