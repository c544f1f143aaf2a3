"""CPU time of `check` and `diff` beside other tools, and how time and memory grow with the code. POSIX only.

    python benchmarks/speed.py compare CHECKOUTS [--pyupgrade EXE] [--torchfix EXE] [--rounds N]
    python benchmarks/speed.py scale [--lines N]
    python benchmarks/speed.py copies CHECKOUTS [--count N]

`compare` starts each tool once for all the checkouts, as it does the bare parse. Start-up and workers are included.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

DDPMIGRATE = (sys.executable, "-I", "-m", "ddpmigrate")
TORCHFIX_SHARE = 5  # it is slow, so it gets every fifth file, and is compared with a parse of those

BARE_PARSE = """
import ast, sys
for name in sys.argv[1:]:
    try:
        ast.parse(open(name, "rb").read())
    except (SyntaxError, ValueError):
        pass
"""
TRAINING = """
import torch
from torch.utils.data import DataLoader, TensorDataset

loader = DataLoader(TensorDataset(torch.randn(64, 4), torch.randn(64, 1)), batch_size=8, shuffle=True)
model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())
        loss.backward()
        optimizer.step()
"""
FUNCTION = """
def step_{number}(values, scale=2):
    total = 0
    for index, value in enumerate(values):
        if index % scale:
            total += value * {number}
    record = {{"total": total, "count": len(values)}}
    print(record)
    return {result}

"""
FUNCTION_LINES = FUNCTION.count("\n")
FUNCTIONS_IN_A_FILE = 50
CHAIN_DEPTH = 100


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    wall_seconds: float


def measure(*command: str | Path) -> Cost:
    """CPU time and peak memory, children included. A run that failed has measured nothing."""
    with tempfile.TemporaryFile() as log:
        start, together = time.monotonic(), 0.0
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            together = max(together, resident_megabytes(process.pid))
            time.sleep(0.05)
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 1):
            log.seek(0)
            sys.exit(f"{command[0]} exited {process.returncode}:\n{log.read().decode(errors='replace')[-2000:]}")
    largest = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(usage.ru_utime + usage.ru_stime, max(largest, together), time.monotonic() - start)


def resident_megabytes(pid: int) -> float:
    """Of a process and all below it, on Linux. What they share counts once for each."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20 + sum(resident_megabytes(int(each)) for each in children)


def bare_parse(files: Sequence[Path]) -> Cost:
    return measure(sys.executable, "-I", "-W", "ignore", "-c", BARE_PARSE, *files)


def compare(checkouts: Path, pyupgrade: str | None, torchfix: str | None, rounds: int) -> None:
    folders = sorted(path for path in checkouts.iterdir() if path.is_dir())
    files = sorted(path for path in checkouts.rglob("*.py") if path.is_file())
    lines = sum(path.read_bytes().count(b"\n") for path in files)
    print(f"{len(folders)} checkouts, {len(files):,} files, {lines:,} lines", flush=True)

    def row(name: str, run: Callable[[], Cost], files: Sequence[Path], rounds: int) -> None:
        """A machine's speed drifts, so each run is compared with the parses just before and after it."""
        parses, costs = [bare_parse(files).seconds], []
        for _ in range(rounds):
            costs.append(run())
            parses.append(bare_parse(files).seconds)
        ratios = [cost.seconds / mean(around) for cost, around in zip(costs, pairwise(parses), strict=True)]
        print(
            f"{name:<24}{median(each.seconds for each in costs):>7.2f} s{costs[0].megabytes:>6.0f} MB"
            f"{median(each.wall_seconds for each in costs):>7.2f} s on the clock"
            f"{median(ratios):>7.1f} x ({min(ratios):.1f} to {max(ratios):.1f}) a parse of {median(parses):.2f} s",
            flush=True,
        )

    for command in ("check", "diff"):
        row(f"ddpmigrate {command}", partial(measure, *DDPMIGRATE, command, *folders), files, rounds)
    if pyupgrade:
        row("pyupgrade", partial(on_copies, files, pyupgrade, "--py38-plus"), files, rounds)
    if torchfix:
        share = files[::TORCHFIX_SHARE]
        row(f"TorchFix, 1/{TORCHFIX_SHARE} of files", partial(on_copies, share, torchfix), share, 1)


def on_copies(files: Sequence[Path], *command: str) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:  # pyupgrade always rewrites
        return measure(*command, *(shutil.copy(path, Path(scratch, f"{at}.py")) for at, path in enumerate(files)))


def functions(count: int, chained: bool = False) -> str:
    results = [f"step_{number - 1}(values)" if chained and number % CHAIN_DEPTH else "total" for number in range(count)]
    return "".join(FUNCTION.format(number=number, result=result) for number, result in enumerate(results))


def many_files(count: int) -> dict[str, str]:
    names = [f"part_{number}" for number in range(count // FUNCTIONS_IN_A_FILE)]
    calls = "".join(f"import {name}\n{name}.step_0([1])\n" for name in names)
    return {"train.py": calls + TRAINING} | {
        f"{name}.py": "import torch\n" + functions(FUNCTIONS_IN_A_FILE) for name in names
    }


def one_long_file(count: int) -> dict[str, str]:
    return {"train.py": functions(count) + TRAINING}


def deep_call_chains(count: int) -> dict[str, str]:
    calls = "".join(f"chain.step_{number}([1])\n" for number in range(count - 1, -1, -CHAIN_DEPTH))
    return {"train.py": f"import chain\n{calls}{TRAINING}", "chain.py": functions(count, chained=True)}


def scale(lines: int) -> None:
    # One file may hold 5 MB, so the shapes of one file get a tenth of the lines.
    shapes: list[tuple[Callable[[int], dict[str, str]], int]] = [
        (many_files, lines),
        (one_long_file, lines // 10),
        (deep_call_chains, lines // 10),
    ]
    for shape, size in shapes:
        for command in ("check", "diff"):
            (small, _), (large, status) = (cost_of(command, shape(n // FUNCTION_LINES)) for n in (size // 10, size))
            print(
                f"{shape.__name__:<17}{command:<6}{size:>10,} lines{large.seconds:>7.1f} s{large.megabytes:>6.0f} MB, "
                f"{large.seconds / small.seconds:.1f} x the time and {large.megabytes / small.megabytes:.1f} x the "
                f"memory of a tenth{status}",
                flush=True,
            )


def cost_of(command: str, files: dict[str, str]) -> tuple[Cost, str]:
    """The median cost, and a remark if the program was refused: a refusal is quicker than a migration."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in files.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        costs = sorted((measure(*DDPMIGRATE, command, scratch) for _ in range(3)), key=lambda each: each.seconds)
        report = subprocess.run([*DDPMIGRATE, "check", scratch, "--format=json"], capture_output=True).stdout
    return costs[1], "" if b'"migrated"' in report else " (NOT MIGRATED)"


def copies(checkouts: Path, count: int) -> None:
    """One project that holds all the checkouts, against one that holds them `count` times."""
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(count):
            for path in (path for path in checkouts.rglob("*.py") if path.is_file()):
                copy = Path(scratch, f"copy{number}", path.relative_to(checkouts))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
        Path(scratch, "copy0", "pyproject.toml").touch()  # so that it is a project of its own
        for command in ("check", "diff"):
            before, large, after = (
                measure(*DDPMIGRATE, command, Path(scratch, part)) for part in ("copy0", "", "copy0")
            )
            print(
                f"{command:<6}{large.seconds:>7.1f} s{large.megabytes:>6.0f} MB"
                f"{large.wall_seconds:>7.1f} s on the clock, "
                f"{large.seconds / mean((before.seconds, after.seconds)):.1f} x the time and "
                f"{large.megabytes / before.megabytes:.1f} x the memory of one copy",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    comparing = commands.add_parser("compare")
    comparing.add_argument("checkouts", type=Path)
    comparing.add_argument("--pyupgrade", default=shutil.which("pyupgrade"))
    comparing.add_argument("--torchfix")
    comparing.add_argument("--rounds", type=int, default=5)
    commands.add_parser("scale").add_argument("--lines", type=int, default=1_000_000)
    copying = commands.add_parser("copies")
    copying.add_argument("checkouts", type=Path)
    copying.add_argument("--count", type=int, default=10)
    options = parser.parse_args()
    if options.command == "compare":
        compare(options.checkouts, options.pyupgrade, options.torchfix, options.rounds)
    elif options.command == "copies":
        copies(options.checkouts, options.count)
    else:
        scale(options.lines)


if __name__ == "__main__":
    main()
