"""Imports torch once, then forks and watches the processes of each run that the parent asks for."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import json
import os
import select
import shutil
import signal
import sys
import time
import traceback
from typing import Any

from . import containment, shadow
from .job import Job, Size

POLL_SECONDS = 0.01
REQUESTS = 0  # standard input; it closes when the parent ends, however that happens


def serve(scratch: str, device: str, libraries: list[str]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        offline = containment.leave_network()  # only possible before any thread starts
        gc.disable()  # imports make no garbage, and a collection would copy the pages that the forks share
        process = importlib.import_module(f"{__package__}.process")
        facts = process.prepare(device, libraries)
        gc.freeze()
        gc.enable()
        print(json.dumps({**facts, "offline": offline, "read_only": containment.can_restrict_writes()}), file=replies)
        for line in sys.stdin:
            fields = json.loads(line)
            job = Job(**{**fields, "size": Size(**fields["size"])})
            print(json.dumps(_run(job, process, replies.fileno())), file=replies)
    except Exception:
        print(json.dumps({"error": traceback.format_exc()}), file=replies)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _run(job: Job, process: Any, replies: int) -> dict[str, Any]:
    root = os.path.join(job.folder, "root")
    shadow.build(root, job.top, job.script)
    ranks = 1 if job.launcher == "python" or job.first_only else job.gpus
    children = []
    try:
        for rank in range(ranks):
            child = os.fork()
            if child == 0:
                try:
                    os.setpgid(0, 0)
                    os.close(replies)
                    process.main(job, root, rank, ranks)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(1)
            children.append(child)
        return _watch(job, children)
    finally:
        for child in children:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    kill(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
        shutil.rmtree(root, ignore_errors=True)


def _watch(job: Job, children: list[int]) -> dict[str, Any]:
    deadline = time.monotonic() + job.timeout
    while True:
        if select.select([REQUESTS], [], [], POLL_SECONDS)[0]:
            raise SystemExit
        ranks = range(int(_marker(job, "ranks", 0) or len(children)))
        ends = [_marker(job, "end", rank) for rank in ranks]
        places = [_marker(job, "idle", rank) for rank in ranks]
        for rank, end in enumerate(ends):
            if end not in (None, "finished", "stopped"):
                return {"outcome": end, "rank": rank}
            if end is None and _died(job, rank, children):
                return {"outcome": "died", "rank": rank}
        if all(ends):
            return {"outcome": "stopped" if "stopped" in ends else "finished"}
        if all(end or place for end, place in zip(ends, places)):
            return {"outcome": "hung", "places": [None if end else place for end, place in zip(ends, places)]}
        if time.monotonic() > deadline:
            return {"outcome": "timeout", "places": [_marker(job, "line", rank) for rank in ranks]}


def _marker(job: Job, name: str, rank: int) -> str | None:
    """Markers are symbolic links, which appear whole or not at all."""
    try:
        return os.readlink(os.path.join(job.folder, f"{name}-{rank}"))
    except OSError:
        return None


def _died(job: Job, rank: int, children: list[int]) -> bool:
    if rank < len(children):
        return os.waitpid(children[rank], os.WNOHANG)[0] != 0
    try:  # a process that the script spawned holds this lock while it lives
        with open(os.path.join(job.folder, f"alive-{rank}"), "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
