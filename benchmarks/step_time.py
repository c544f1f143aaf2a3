"""Step time and collectives of our migrations against the hand-written ones, on two gloo ranks. POSIX only.

    python benchmarks/step_time.py [--seconds S] [CASE...]

The ranks and their collectives are real, and CUDA requests run on the CPU. The models are tiny, so a step is
nearly all overhead. It lasts from one optimizer step to the next, and includes what happens between epochs.

One pair of ranks runs three programs over and over, in every order: ours, the reference, and the reference again.
A ratio is the median over these rounds. That of the reference to itself shows how much of it is noise.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import cycle, permutations
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._dynamo  # optimizers import it: once here, and not in every rank
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

CASES = Path(__file__).resolve().parents[1] / "fixtures" / "cases"
RANKS = 2
PROGRAMS = ("ours", "reference", "again")
FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "rand", "randn", "randint")


class Mark(NamedTuple):
    """The clock, and the number of collectives so far, at the end of an optimizer step."""

    seconds: float
    collectives: float


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def moved(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    return lambda *args, **kwargs: function(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})


def stand_in_for_cuda(rank: int, scratch: Path) -> None:
    wrap, scripts = DistributedDataParallel.__init__, str(scratch)
    replacements: list[tuple[Any, str, Any]] = [
        # torch itself must go on seeing a CPU.
        (torch.cuda, "is_available", lambda: sys._getframe(1).f_code.co_filename.startswith(scripts)),
        (torch.cuda, "device_count", lambda: RANKS),
        (torch.cuda, "current_device", lambda: rank),
        (torch.cuda, "set_device", lambda device: None),
        (dist, "init_process_group", lambda *_, **__: None),  # all runs share one group
        (dist, "destroy_process_group", lambda: None),
        (DistributedDataParallel, "__init__", lambda self, module, device_ids=None, **rest: wrap(self, module, **rest)),
        *((owner, "cuda", lambda self, *_, **__: self) for owner in (torch.Tensor, torch.nn.Module)),
        *((owner, "to", on_cpu(owner.to)) for owner in (torch.Tensor, torch.nn.Module)),
        *((torch, name, on_cpu(getattr(torch, name))) for name in (*FACTORIES, "load")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def run_program(folder: Path, argv: list[str], seed: int) -> list[Mark]:
    marks: list[Mark] = []
    group: Any = dist.group.WORLD  # it numbers its collectives, DDP's own among them
    hook = register_optimizer_step_post_hook(
        lambda *_: marks.append(Mark(time.perf_counter(), group._get_sequence_number_for_group()))
    )
    os.chdir(folder)
    torch.manual_seed(seed)
    gc.collect()
    dist.barrier()
    with hook, patch.multiple(sys, argv=argv, path=[str(folder), *sys.path]):
        runpy.run_path(str(folder / argv[0]), run_name="__main__")
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]  # the next program has its own
    return marks


def for_each_step(runs: dict[str, list[Mark]]) -> dict[str, Mark]:
    """Over the steps that all the runs made, since a program may stop early by chance."""
    steps = min(map(len, runs.values())) - 1
    return {
        name: Mark(*((last - first) / steps for first, last in zip(marks[0], marks[steps], strict=True)))
        for name, marks in runs.items()
    }


def run_rank(rank: int, scratch: Path, argv: list[str], seconds: float) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if sys.platform == "linux":  # where gloo's polling thread would now and then preempt a rank for milliseconds
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", store=dist.FileStore(str(scratch / "store"), RANKS), rank=rank, world_size=RANKS)
    stand_in_for_cuda(rank, scratch)
    gc.freeze()  # collecting torch's own objects between the runs would take longer than they do
    rounds: list[dict[str, Mark]] = []
    end = time.monotonic() + seconds
    for order in cycle(permutations(PROGRAMS)):
        seed = len(rounds) * RANKS + rank
        rounds.append(for_each_step({name: run_program(scratch / name, argv, seed) for name in order}))
        is_over = [time.monotonic() > end and len(rounds) > 1]
        dist.broadcast_object_list(is_over, 0)
        if is_over[0]:
            break
    (scratch / f"rounds-{rank}.json").write_text(json.dumps(rounds[1:]))  # the first warms up
    dist.barrier()
    os._exit(0)  # freeing a gloo group can deadlock


def measure(case: Path, seconds: float) -> list[dict[str, Mark]]:
    settings = json.loads((case / "case.json").read_text())
    argv = [settings.get("entry", "train.py"), *settings.get("setup_args", settings.get("args", []))]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        for name in PROGRAMS:
            shutil.copytree(case / ("old" if name == "ours" else "reference"), scratch / name)
        subprocess.run(
            [sys.executable, "-m", "ddpmigrate", "rewrite", scratch / "ours"], check=True, capture_output=True
        )
        start_processes(run_rank, (scratch, argv, seconds), RANKS, start_method="fork")
        rounds = json.loads((scratch / "rounds-0.json").read_text())
    return [{name: Mark(*mark) for name, mark in each.items()} for each in rounds]


def report(name: str, rounds: list[dict[str, Mark]]) -> float:
    def ratio(program: str) -> float:
        return statistics.median(each[program].seconds / each["reference"].seconds for each in rounds)

    step = statistics.median(each["reference"].seconds for each in rounds)
    ours, theirs = (statistics.median(each[program].collectives for each in rounds) for program in PROGRAMS[:2])
    times = f"{step * 1000:8.2f} {ratio('ours'):6.2f} {ratio('again'):6.2f}"
    print(f"{name:22} {len(rounds):6} {times} {ours:6.2f} {theirs:8.2f}", flush=True)
    return ratio("ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=Path, default=sorted(each.parent for each in CASES.glob("*/old")))
    parser.add_argument("--seconds", type=float, default=18, help="for each case")
    options = parser.parse_args()
    print(f"{'':29} {'by hand':>8} {'ratio to that':>13} {'collectives':>15}")
    print(f"{'case':22} {'rounds':>6} {'ms/step':>8} {'ours':>6} {'itself':>6} {'ours':>6} {'by hand':>8}", flush=True)
    ratios = [report(case.name, measure(case, options.seconds)) for case in options.cases]
    print(f"geometric mean of the ratios {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
