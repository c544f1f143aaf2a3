"""Step time and collectives of our migrations against the hand-written ones, on two gloo ranks. POSIX only.

    python benchmarks/step_time.py [--repeats N] [CASE...]

The ranks and their collectives are real, and CUDA requests run on the CPU. The models are tiny, so a step is
nearly all overhead. It lasts from one optimizer step to the next, and includes what happens between epochs.
"""

from __future__ import annotations

import argparse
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
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # optimizers import it: once here, and not in every rank
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

CASES = Path(__file__).resolve().parents[1] / "fixtures" / "cases"
RANKS = 2
FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "rand", "randn", "randint")


@dataclass(frozen=True)
class Run:
    seconds: list[float]  # of each step but the first
    collectives: float  # for each step


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def moved(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    return lambda *args, **kwargs: function(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})


def stand_in_for_cuda(rank: int, folder: Path) -> None:
    start_group, wrap = dist.init_process_group, DistributedDataParallel.__init__
    store = dist.FileStore(str(folder / "store"), RANKS)
    replacements: list[tuple[Any, str, Any]] = [
        # torch itself must go on seeing a CPU.
        (torch.cuda, "is_available", lambda: sys._getframe(1).f_code.co_filename.startswith(str(folder))),
        (torch.cuda, "device_count", lambda: RANKS),
        (torch.cuda, "current_device", lambda: rank),
        (torch.cuda, "set_device", lambda device: None),
        (dist, "init_process_group", lambda *_, **__: start_group("gloo", store=store, rank=rank, world_size=RANKS)),
        (dist, "destroy_process_group", lambda: None),
        (DistributedDataParallel, "__init__", lambda self, module, device_ids=None, **rest: wrap(self, module, **rest)),
        *((owner, "cuda", lambda self, *_, **__: self) for owner in (torch.Tensor, torch.nn.Module)),
        *((owner, "to", on_cpu(owner.to)) for owner in (torch.Tensor, torch.nn.Module)),
        *((torch, name, on_cpu(getattr(torch, name))) for name in (*FACTORIES, "load")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def run_rank(rank: int, folder: Path, argv: list[str]) -> None:
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    stand_in_for_cuda(rank, folder)
    marks = []
    # The group numbers its collectives, DDP's own among them.
    register_optimizer_step_post_hook(
        lambda *_: marks.append((time.perf_counter(), dist.group.WORLD._get_sequence_number_for_group()))
    )
    sys.argv, sys.path[0] = argv, str(folder)
    runpy.run_path(str(folder / argv[0]), run_name="__main__")
    (folder / f"marks-{rank}.json").write_text(json.dumps(marks))
    dist.barrier()
    os._exit(0)  # freeing a gloo group can deadlock


def run(source: Path, argv: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(source, Path(scratch, "run"))).resolve()
        start_processes(run_rank, (folder, argv), RANKS, start_method="fork")
        times, counts = zip(*json.loads((folder / "marks-0.json").read_text()), strict=True)
    return Run([end - start for start, end in pairwise(times)], (counts[-1] - counts[0]) / (len(counts) - 1))


def step_seconds(runs: list[Run]) -> float:
    """Each step counts with its fastest repeat, which other work on the machine disturbed least."""
    return statistics.mean(map(min, zip(*(each.seconds for each in runs), strict=False)))


def compare(case: Path, repeats: int) -> float:
    settings = json.loads((case / "case.json").read_text())
    argv = [settings.get("entry", "train.py"), *settings.get("setup_args", settings.get("args", []))]
    with tempfile.TemporaryDirectory() as scratch:
        migrated = Path(shutil.copytree(case / "old", Path(scratch, "migrated")))
        subprocess.run([sys.executable, "-m", "ddpmigrate", "rewrite", migrated], check=True, capture_output=True)
        pairs = [(run(migrated, argv), run(case / "reference", argv)) for _ in range(repeats)]
    ours, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    ratio = step_seconds(ours) / step_seconds(theirs)
    milliseconds = f"{step_seconds(ours) * 1000:8.2f} {step_seconds(theirs) * 1000:8.2f}"
    print(
        f"{case.name:22} {milliseconds} {ratio:6.2f} {ours[0].collectives:8.2f} {theirs[0].collectives:8.2f}",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=Path, default=sorted(each.parent for each in CASES.glob("*/old")))
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    print(f"{'':22} {'ms a step':>17} {'':6} {'collectives':>17}")
    print(f"{'case':22} {'ours':>8} {'by hand':>8} {'ratio':>6} {'ours':>8} {'by hand':>8}", flush=True)
    ratios = [compare(case, options.repeats) for case in options.cases]
    print(f"geometric mean of the ratios {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
