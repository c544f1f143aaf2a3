"""Starts the probe's server in the scripts' interpreter, asks it for runs, and leaves nothing behind."""

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpmigrate.verify.probe.job import Job
from ddpmigrate.verify.trace import Run

PROBE = Path(__file__).with_name("probe") / "__main__.py"
LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
GRACE_SECONDS = 2


class ProbeError(Exception):
    """The interpreter cannot run the probe."""


class Runner:
    def __init__(self, server: subprocess.Popen[str], scratch: Path) -> None:
        self._server, self._scratch, self._numbers = server, scratch, itertools.count()
        self.facts = self._reply()

    def _reply(self) -> dict[str, Any]:
        assert self._server.stdout is not None
        line = self._server.stdout.readline()
        if not line:
            log = self._scratch / "server.log"
            raise ProbeError(log.read_text(errors="replace")[-2000:] if log.exists() else "it ended without a word")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise ProbeError(reply["error"])
        return reply

    def run(self, job: Job) -> Run:
        folder = self._scratch / f"run-{next(self._numbers)}"
        folder.mkdir()
        job = dataclasses.replace(job, folder=str(folder))
        print(json.dumps(dataclasses.asdict(job)), file=self._server.stdin, flush=True)
        return Run.read(job, self._reply())


def _environment(scratch: Path, device: str) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in LAUNCH_VARIABLES}
    if device == "cpu":
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    if "PYTHONPATH" in variables:
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    return {
        **variables,
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        **dict.fromkeys(("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "1"),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for CUDA any other way would break the forks
        "NVIDIA_TF32_OVERRIDE": "0",  # whatever a script asks for
        "GLIBC_TUNABLES": "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0",  # torch.empty then gives zeros
        "MPLBACKEND": "Agg",
        "TMPDIR": str(scratch / "tmp"),
    }


@contextlib.contextmanager
def start(python: str, device: str, libraries: list[str]) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="ddpmigrate-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        (scratch / "tmp").mkdir()
        with (scratch / "server.log").open("w") as log:
            server = subprocess.Popen(
                [python, PROBE, scratch, device, *libraries],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=scratch,
                env=_environment(scratch, device),
                start_new_session=True,  # Ctrl-C reaches only this process, which then closes the server's input
            )
        try:
            yield Runner(server, scratch)
        finally:
            try:
                server.communicate(timeout=GRACE_SECONDS)
            except (subprocess.TimeoutExpired, BrokenPipeError):  # it is still importing torch
                server.kill()
                server.wait()
