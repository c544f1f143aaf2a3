"""The life of one process of a run: hooks, environment, the script, the end."""

from __future__ import annotations

import ast
import contextlib
import fcntl
import importlib
import io
import os
import platform
import runpy
import struct
import sys
import termios
import time
import traceback
import warnings
from typing import Any, Callable, NoReturn

from . import (
    checkpoints,
    clock,
    collectives,
    containment,
    cuda_api,
    data_parallel,
    ddp,
    files,
    gpus,
    launchers,
    loaders,
    modules,
    operations,
    precision,
    printing,
    randomness,
    schedules,
    steps,
    streams,
    tape,
    watchdog,
)
from .job import Job
from .patching import Hook, around, torch
from .stand_ins import apex, datasets, loggers, old_syntax, small_model, weights
from .state import here, is_project, place_of, run, setting


def prepare(device: str, libraries: list[str]) -> dict[str, Any]:
    """Does in the server what every run needs. Computes nothing, so that forking stays safe."""
    if not torch.distributed.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")
    for name in ("numpy.random", "torch._dynamo", *libraries):
        with contextlib.suppress(Exception):  # the script will meet the same error, at its own line
            importlib.import_module(name)
    found = torch.cuda.device_count()
    gpus.real_count = found if device == "cuda" else 0
    return {"torch": str(torch.__version__), "python": platform.python_version(), "gpus": found}


def main(job: Job, root: str, rank: int, ranks: int) -> NoReturn:
    run.job, run.root = job, root
    folders = (job.top, os.path.dirname(job.script))
    run.project = tuple(os.path.join(prefix + folder, "") for folder in folders for prefix in (root, ""))
    _attach_terminal()
    containment.restrict_writes([os.path.dirname(job.folder), "/dev", "/proc"])
    containment.refuse_connections()
    torch.set_num_threads(1)
    os.chdir(root + job.top)
    launchers.imitate(job.launcher, rank, job.gpus)
    script = root + job.script
    sys.argv = [script, *job.args]
    inherited = [root + entry if (entry + os.sep).startswith(job.top + os.sep) else entry for entry in sys.path]
    sys.path[:] = [os.path.dirname(script), *inherited, root + job.top]
    _become(rank, ranks)
    os.register_at_fork(after_in_child=lambda: setattr(run, "trace", None))
    around(torch.multiprocessing, "spawn", "start_processes")(_spawn)
    for part in (cuda_api, data_parallel, collectives, ddp, precision, modules, loaders, steps, schedules, randomness):
        part.install()
    for part in (files, checkpoints, printing, clock, apex, datasets, loggers, weights, small_model, old_syntax):
        part.install()
    gpus.sees_all = operations.sees_indexing()
    with operations.watching():
        _live(lambda: _run_script(script))


def _become(rank: int, ranks: int) -> None:
    run.rank, run.ranks = rank, ranks
    run.trace = os.open(run.path("trace"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    log = os.open(run.path("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    tape.start()
    streams.seed_all(run.job.seed + rank)
    watchdog.start()


def _attach_terminal() -> None:
    """Progress bars ask `stty` for the width of standard input."""
    _, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    os.dup2(terminal, 0)
    sys.stdin = open(os.devnull)  # noqa: SIM115


def _run_script(script: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    if run.job.setup:
        _run_setup(run.job.setup)
    with io.open_code(script) as file:
        tree = ast.parse(file.read(), script)
    if not any(isinstance(node, ast.ImportFrom) and node.level for node in tree.body):
        runpy.run_path(script, run_name="__main__")
        return
    folder, name = os.path.split(os.path.splitext(script)[0])  # relative imports need `python -m`
    while "." not in name or os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    sys.path[0] = folder
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_setup(path: str) -> None:
    """The ranks take turns and share a seed, so that the file may write data."""
    _wait_for("ready", range(run.rank))
    streams.seed_all(0)
    with setting(files.mode, recording=False), setting(here, in_loader=True):
        runpy.run_path(path, run_name="__setup__")
    streams.seed_all(run.job.seed + run.rank)
    os.symlink("ready", run.path("ready"))
    _wait_for("ready", range(run.ranks))


def _wait_for(marker: str, ranks: range) -> None:
    while not all(os.path.lexists(run.path(marker, rank)) for rank in ranks):
        time.sleep(0.01)


def _spawn(real: Hook, fn: Hook, args: Any = (), nprocs: int = 1, *others: Any, **options: Any) -> None:
    """This process becomes the first worker, and forks the others."""
    if run.job.launcher != "python":
        run.end("spawns")
    os.symlink(str(nprocs), run.path("ranks"))
    run.ranks = nprocs
    for rank in range(1, nprocs):
        if os.fork() == 0:
            _become(rank, nprocs)
            fcntl.lockf(os.open(run.path("locking"), os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)
            os.rename(run.path("locking"), run.path("alive"))
            _live(lambda: fn(run.rank, *args))
    streams.seed_all(run.job.seed)
    fn(0, *args)
    _wait_for("end", range(1, nprocs))
    run.syncs += 1


def _live(body: Callable[[], object]) -> NoReturn:
    try:
        body()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            _crash(error)
    steps.finish("finished")


def _crash(error: BaseException) -> NoReturn:
    frames = traceback.extract_tb(error.__traceback__)
    places = [place_of(frame.filename, frame.lineno) for frame in frames if is_project(frame.filename)]
    if isinstance(error, SyntaxError) and is_project(error.filename or ""):
        places.append(place_of(error.filename or "", error.lineno))
    if not isinstance(error, SystemExit):
        traceback.print_exc(file=sys.__stderr__)
    message = str(error).replace(run.root + run.job.top + os.sep, "").replace(run.root, "")
    run.end("crashed", error=type(error).__name__, message=message, site=places[-1] if places else "")
