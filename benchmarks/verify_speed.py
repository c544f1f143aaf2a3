"""What a verification costs, and whether it repeats.

python benchmarks/verify_speed.py                    a small case, against importing torch
python benchmarks/verify_speed.py --repeat 50        that many verifications in a row
python benchmarks/verify_speed.py -- OLD [NEW] ...   seconds and memory of any `ddpmigrate verify` (Linux)
"""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

CASE = Path(__file__).resolve().parents[1] / "fixtures" / "cases" / "gan"
VERIFY = [sys.executable, "-m", "ddpmigrate", "verify"]
SMALL = [*VERIFY, CASE / "old" / "train.py", CASE / "reference" / "train.py"]
IMPORT = [sys.executable, "-c", "import torch, torch._dynamo"]
ROUNDS = 5


def seconds(command: list[str | Path]) -> float:
    start = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - start


def memory(pid: int) -> int:
    """Kilobytes of a process and its descendants, with shared pages counted once."""
    with contextlib.suppress(OSError, StopIteration):  # it may end while it is being read
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(memory(int(child)) for child in children)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeat", type=int)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    if options.repeat:
        passed = sum(subprocess.run(SMALL, capture_output=True).returncode == 0 for _ in range(options.repeat))
        print(f"{passed} of {options.repeat} verifications passed")
        return int(passed < options.repeat)
    if options.arguments:
        start, peak = time.monotonic(), 0
        with subprocess.Popen([*VERIFY, *options.arguments], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, memory(process.pid))
                time.sleep(0.2)
        print(f"exit {process.returncode} after {time.monotonic() - start:.0f} s, at most {peak / 1e6:.1f} GB")
        return process.returncode
    imports, verifications = zip(*((seconds(IMPORT), seconds(SMALL)) for _ in range(ROUNDS)), strict=True)
    print(
        f"import {min(imports):.1f} s, verify {min(verifications):.1f} s: {min(verifications) / min(imports):.2f} times"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
