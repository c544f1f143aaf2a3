"""Sends the script's file operations to the shadow, and records who wrote and read what."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import hashlib
import io
import os
import pathlib
import shutil
import sys
import threading
from itertools import takewhile
from typing import Any, Iterator

from . import shadow
from .patching import Hook, around, hook_caller, torch
from .state import PROBE, is_project, run, setting, site, stack

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
SYSTEM = ("/dev/", "/proc/", "/sys/")


class Mode(threading.local):
    redirecting = True
    recording = True


mode = Mode()


@contextlib.contextmanager
def locked() -> Iterator[None]:
    with setting(mode, redirecting=False), open(run.path("lock", 0), "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _real_name(path: Any) -> str | None:
    """The absolute name that a path stands for, or None for what is not the user's."""
    if not mode.redirecting or not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
        return None
    name = os.path.abspath(os.fsdecode(path))
    if name.startswith(run.root + os.sep):
        name = name[len(run.root) :]
    return None if name.startswith((*SYSTEM, os.path.dirname(run.job.folder) + os.sep)) else name


def shown(path: Any) -> str:
    name = _real_name(path) or os.fsdecode(path)
    top = next((top for top in (run.job.top, *run.job.tops) if name.startswith(top + os.sep)), None)
    return name if top is None else os.path.relpath(name, top)


def record(action: str, path: Any) -> None:
    name = shown(path)
    is_plumbing = name.endswith((".py", ".pyc", ".lock")) or "site-packages" in name
    if mode.recording and not is_plumbing and not _is_loading_a_library():
        run.emit_once("file", action=action, path=name, at=run.syncs, site=site())


def _is_loading_a_library() -> bool:
    """What it writes then, as matplotlib does its list of fonts on a new machine, the script cannot guard."""
    inner = takewhile(lambda code: not is_project(code.co_filename), (frame.f_code for frame in stack()))
    modules = (code.co_filename for code in inner if code.co_name == "<module>")
    return any("-packages" + os.sep in name and not name.startswith(PROBE) for name in modules)


def for_reading(path: Any) -> Any:
    name = _real_name(path)
    if name is None or not os.path.isabs(path):
        return path
    with setting(mode, redirecting=False):
        untouched = not os.path.realpath(os.path.dirname(run.root + name)).startswith(run.root)
    return name if untouched else run.root + name


def for_writing(path: Any, action: str = "write", content: str = "keep") -> Any:
    """`content` says what becomes of a file that is still the user's: keep (a copy), drop, or link (as it is)."""
    name = _real_name(path)
    if name is None:
        return path
    record(action, path)
    target = run.root + name
    with locked():
        shadow.own(run.root, os.path.dirname(name))
        if content != "link" and os.path.islink(target):
            source = os.path.realpath(target)
            if os.path.isdir(source):
                shadow.own(run.root, name)
            elif not source.startswith((run.root, *SYSTEM)):
                os.unlink(target)
                if os.path.isfile(source):
                    shutil.copyfile(source, target) if content == "keep" else open(target, "w").close()
    return target


def _maker_note(path: Any) -> str:
    return run.path("made-" + hashlib.md5(os.fsencode(shown(path))).hexdigest(), 0)


def _made_by_a_peer_just_now(path: Any) -> bool:
    if run.ranks == 1 or _real_name(path) is None:
        return False
    try:
        rank, sync = map(int, os.readlink(_maker_note(path)).split())
    except OSError:
        return False
    return rank != run.rank and sync == run.syncs and not os.path.lexists(f"{_maker_note(path)}-{run.rank}")


def install() -> None:
    _hook_opening()
    _hook_changes()
    _hook_queries()
    accessor = getattr(pathlib, "_NormalAccessor", None)  # before Python 3.11, pathlib holds its own references
    for name in ("stat", "listdir", "scandir", "mkdir", "unlink", "rmdir", "rename", "replace", "chmod", "open"):
        if accessor is not None and hasattr(accessor, name):
            source = io if name == "open" and sys.version_info >= (3, 10) else os
            setattr(accessor, name, staticmethod(getattr(source, name)))


def _hook_opening() -> None:
    @around(builtins, "open")
    @around(io, "open")
    def open_file(real: Hook, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            return real(for_writing(file, content="drop" if "w" in mode else "keep"), mode, *args, **kwargs)
        if _real_name(file) is not None and run.ranks > 1:
            record("read", file)
        return real(for_reading(file), mode, *args, **kwargs)

    @around(os, "open")
    def open_descriptor(real: Hook, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = for_writing(path) if flags & WRITING else for_reading(path)
        return real(path, flags, *args, **kwargs)

    @around(torch.jit, "save")
    def save_script(real: Hook, module: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return real(module, for_writing(f, content="drop"), *args, **kwargs)

    @around(torch.jit.RecursiveScriptModule, "save")
    def save_method(real: Hook, module: Any, f: Any, **kwargs: Any) -> Any:
        return real(module, for_writing(f, content="drop"), **kwargs)


def _hook_changes() -> None:
    @around(os, "mkdir")
    def mkdir(real: Hook, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None or _real_name(path) is None:
            return real(path, *args, **kwargs)
        target = for_writing(path, "mkdir", "link")
        if mode.recording and run.ranks > 1:
            for note in [f"{_maker_note(path)}-{run.rank}"] + [_maker_note(path)] * (not os.path.lexists(target)):
                with contextlib.suppress(FileExistsError):
                    os.symlink(f"{run.rank} {run.syncs}", note)
        return real(target, *args, **kwargs)

    @around(os, "remove", "unlink", "rmdir")
    def remove(real: Hook, path: Any, **kwargs: Any) -> Any:
        return real(path if kwargs.get("dir_fd") is not None else for_writing(path, "remove", "link"), **kwargs)

    @around(shutil, "rmtree")
    def remove_tree(real: Hook, path: Any, *args: Any, **kwargs: Any) -> Any:
        target = for_writing(path, "remove")
        with setting(mode, redirecting=False):
            return real(target, *args, **kwargs)

    @around(os, "rename", "replace")
    def move(real: Hook, src: Any, dst: Any, **kwargs: Any) -> Any:
        if _real_name(src) is not None and _real_name(dst) is not None:
            run.emit("moved", path=shown(src), to=shown(dst))
        return real(for_writing(src, "remove", "link"), for_writing(dst, "write", "link"), **kwargs)

    @around(os, "symlink", "link")
    def link(real: Hook, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if _real_name(dst) is not None:
            src = for_writing(src, "touch") if real.__name__ == "link" else for_reading(src)
        return real(src, for_writing(dst, "write", "link"), *args, **kwargs)

    @around(os, "chmod", "chown", "utime", "truncate", "setxattr")
    def touch(real: Hook, path: Any, *args: Any, **kwargs: Any) -> Any:
        return real(path if kwargs.get("dir_fd") is not None else for_writing(path, "touch"), *args, **kwargs)

    @around(os, "chdir")
    def chdir(real: Hook, path: Any) -> Any:
        return real(for_writing(path, "touch"))


def _hook_queries() -> None:
    @around(os, "stat", "access", "listdir", "scandir")
    def query(real: Hook, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        if real.__name__ in ("listdir", "scandir") and _real_name(path) is not None and os.path.isabs(path):
            path = os.path.dirname(for_reading(os.path.join(os.fsdecode(path), "x")))
        elif kwargs.get("dir_fd") is None:
            path = for_reading(path)
        return real(path, *args, **kwargs)

    @around(os, "walk")
    def walk(real: Hook, top: Any, topdown: bool = True, onerror: Any = None, followlinks: bool = False) -> Any:
        return real(top, topdown, onerror, True)  # the shadow's folders may be links

    @around(os.path, "exists", "isdir")
    @around(pathlib.Path, "exists", "is_dir")
    def exists(real: Hook, path: Any, **kwargs: Any) -> bool:
        """Lets every race for a folder end badly: a rank does not yet see what a peer has only just made."""
        return bool(real(path, **kwargs)) and not (is_project(hook_caller()) and _made_by_a_peer_just_now(path))
