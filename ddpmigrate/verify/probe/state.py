"""What the hooks of one process share, and its trace."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, Iterator, NoReturn

from .job import Job

PROBE = os.path.dirname(os.path.abspath(__file__)) + os.sep


class Process:
    """One rank of one run."""

    job: Job
    root: str  # the shadow of the file system
    project: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.rank = 0
        self.ranks = 1
        self.trace: int | None = None
        self.started = False  # a batch was drawn or a module called: set-up is over
        self.grouped = False
        self.steps = 0
        self.backwards = 0
        self.batches = 0
        self.syncs = 0  # collectives of all ranks: what happens between two of them has no order
        self.work = 0.0  # roughly, multiplications in forward passes
        self.work_at_step = 0.0
        self.layer_inputs = 0  # numbers fed to layers in training
        self._said: set[str] = set()

    def path(self, name: str, rank: int | None = None) -> str:
        return os.path.join(self.job.folder, f"{name}-{self.rank if rank is None else rank}")

    def emit(self, kind: str, **facts: Any) -> None:
        if self.trace is not None:
            line = json.dumps({"kind": kind, "step": self.steps, "sync": self.syncs, **facts}, default=repr)
            os.write(self.trace, line.encode() + b"\n")

    def emit_once(self, kind: str, **facts: Any) -> None:
        key = repr((kind, facts))
        if key not in self._said:
            self._said.add(key)
            self.emit(kind, **{"site": site(), **facts})

    def replaced(self, what: str) -> None:
        self.emit_once("replaced", what=what)

    def end(self, how: str, **facts: Any) -> NoReturn:
        """Stays alive until the server kills it, so that no peer fails on a closed connection."""
        if self.trace is None:
            os._exit(0)
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        self.emit("end", how=how, work=self.work, batches=self.batches, **facts)
        os.symlink(how, self.path("end"))
        while True:
            time.sleep(60)


class Thread(threading.local):
    """Where in the script this thread is."""

    def __init__(self) -> None:
        self.quiet = False  # the probe's own work, which no hook should see
        self.replica: int | None = None
        self.has_whole_batch = False  # the replica: a batch of one sample has no second
        self.replica_gpu: tuple[int, int] | None = None  # where its tensors are kept, and where it believes they are
        self.modules: list[Any] = []
        self.fed = 0  # how many numbers the innermost of them was given
        self.autocast = False
        self.in_backward = False
        self.in_loader = False


run = Process()
here = Thread()


@contextlib.contextmanager
def setting(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def quietly() -> contextlib.AbstractContextManager[None]:
    return setting(here, quiet=True)


def is_project(filename: str) -> bool:
    return filename.startswith(run.project) and "site-packages" not in filename and not filename.startswith(PROBE)


def called_by_project() -> bool:
    """For use in a hook: whether the hook's caller is the user's code."""
    return is_project(sys._getframe(2).f_code.co_filename)


def place_of(filename: str, line: int | None) -> str:
    top = next(folder for folder in run.project if filename.startswith(folder))
    return f"{filename[len(top) :]}:{line}"


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def site(frame: FrameType | None = None) -> str:
    """The innermost line of the user's code that is running."""
    for each in stack(frame):
        if is_project(each.f_code.co_filename):
            return place_of(each.f_code.co_filename, each.f_lineno)
    return ""
