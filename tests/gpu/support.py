"""Starts scripts on a real GPU, with nothing pretended."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

SECONDS = 100


def nccl_variables(machine):
    """NCCL refuses two ranks on one GPU, unless each poses as a machine of its own."""
    return {"NCCL_HOSTID": f"machine-{machine}", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}


def _launched(rank, ranks, port):
    is_shared = torch.cuda.device_count() < ranks
    variables = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": 0 if is_shared else rank,
        "LOCAL_WORLD_SIZE": 1 if is_shared else ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        **nccl_variables(rank if is_shared else 0),
    }
    return {name: str(value) for name, value in variables.items()}


def launch(folder, *argv, ranks=None):
    """Runs python with torchrun's variables, or without `ranks` as it is. All must succeed. Gives their output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        processes = []
        for variables in [_launched(rank, ranks, port) for rank in range(ranks)] if ranks else [{}]:
            env = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
            process = subprocess.Popen([sys.executable, *map(str, argv)], cwd=folder, env=env, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline, codes = time.monotonic() + SECONDS, [None]
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.poll() for process in processes]
        log.seek(0)
        output = log.read()
    assert set(codes) == {0}, f"exit codes {codes}\n{output[-3000:]}"
    return output


def train(folder, *argv, ranks=None):
    """For each rank, the weights before and after each optimizer step."""
    launch(folder, Path(__file__).with_name("record.py"), 0, *argv, ranks=ranks)
    return [torch.load(folder / f"steps-{rank}.pt") for rank in range(ranks or 1)]
