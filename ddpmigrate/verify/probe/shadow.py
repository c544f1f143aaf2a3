"""A stand-in for the whole file system, made of links to the real one and copied where it is written.

`<root>/home/me/x` stands for `/home/me/x`. The project is copied at the start, so that native code and shell
commands can write there too.
"""

from __future__ import annotations

import collections
import os
import shutil
from os import listdir, mkdir, rename, symlink, unlink  # bound now: `files` hooks these names later

MOST_ENTRIES = 4000
MOST_BYTES = 64 << 20
LARGEST_COPY = 4 << 20


def build(root: str, top: str, script: str) -> None:
    _open_folder(root, root)
    own(root, os.path.dirname(script))
    own(root, top)
    entries = size = 0
    folders = collections.deque([top])
    while folders and entries < MOST_ENTRIES:
        folder = folders.popleft()
        own(root, folder)
        for entry in os.scandir(folder):
            entries += 1
            if entry.is_dir(follow_symlinks=False):
                if _worth_copying(entry.path, root):
                    folders.append(entry.path)
            elif entry.is_file() and os.access(entry.path, os.R_OK):
                length = entry.stat().st_size
                if length <= LARGEST_COPY and size < MOST_BYTES:
                    size += length
                    unlink(root + entry.path)
                    shutil.copy(entry.path, root + entry.path)
                    os.chmod(root + entry.path, entry.stat().st_mode | 0o200)


def _worth_copying(folder: str, root: str) -> bool:
    if os.path.basename(folder).startswith(".") or root.startswith(folder + os.sep):
        return False
    try:
        names = listdir(folder)
    except OSError:
        return False
    return len(names) < MOST_ENTRIES and not {"pyvenv.cfg", "conda-meta"} & set(names)


def own(root: str, folder: str) -> None:
    """Makes each existing folder on the way to `folder` a real one in the shadow."""
    path = root
    for name in filter(None, folder.split(os.sep)):
        path = os.path.join(path, name)
        if os.path.islink(path) and os.path.isdir(path):
            _open_folder(root, path)


def _open_folder(root: str, path: str) -> None:
    target = os.sep if path == root else os.path.join(os.path.dirname(path), os.readlink(path))
    if target.startswith(root):  # a link that the script made
        return
    draft = f"{root}.draft"
    mkdir(draft)
    try:
        names = listdir(target)
    except PermissionError:
        names = []
    for name in names:
        symlink(os.path.join(target, name), os.path.join(draft, name))
    if path != root:
        unlink(path)
    rename(draft, path)
