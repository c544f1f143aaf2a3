"""Rewrites copies of a folder of checkouts, and says what became of each listed entry script.

    python benchmarks/corpus.py CHECKOUTS LIST.tsv [--keep DIR]

LIST.tsv has the columns `repo` (owner/name) and `entry`. The checkout of owner/name is CHECKOUTS/owner+name.
Exits 1 if a rewrite crashed, added an undefined name, or changed anything on a second run.
"""

from __future__ import annotations

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Outcome:
    status: str
    blockers: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def run_module(module: str, *arguments: str, folder: Path) -> subprocess.CompletedProcess[str]:
    # -I: a checkout's own files must not stand in for the tool's modules.
    command = [sys.executable, "-I", "-m", module, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")


def undefined_names(folder: Path) -> Counter[str]:
    """Files that ruff cannot parse count too, so that a rewrite cannot hide a name by breaking its file."""
    flags = "--isolated", "--no-cache", "--no-respect-gitignore", "--ignore-noqa", "--exit-zero"
    result = run_module("ruff", "check", *flags, "--select=F821", "--output-format=json", ".", folder=folder)
    result.check_returncode()
    return Counter(
        f"{Path(item['filename']).relative_to(folder)}: {item['message']}" for item in json.loads(result.stdout)
    )


def try_checkout(folder: Path, entry: str) -> Outcome:
    before = undefined_names(folder)
    result = run_module("ddpmigrate", "rewrite", ".", "--format=json", folder=folder)
    if result.returncode not in (0, 1) or not result.stdout:
        return Outcome("crashed", faults=[" ".join(result.stderr.strip().splitlines()[-2:])])
    report = json.loads(result.stdout)
    statuses = {program["entry"]: program["status"] for program in report["programs"]}
    outcome = Outcome(statuses.get(entry, "not-found"))
    if outcome.status == "needs-person":
        outcome.blockers = sorted({item["code"] for item in report["findings"] if item["severity"] == "blocker"})
    outcome.faults += (f"gained {name}" for name in undefined_names(folder) - before)
    again = run_module("ddpmigrate", "diff", ".", folder=folder)
    if again.returncode not in (0, 1):
        outcome.faults.append("crashes on a second run")
    elif again.stdout:
        outcome.faults.append("changes on a second run")
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("list", type=Path)
    parser.add_argument("--keep", type=Path, help="leave the rewritten copies in this new folder")
    options = parser.parse_args()
    with options.list.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    outcomes = []
    for row in rows:
        name = row["repo"].replace("/", "+")
        with tempfile.TemporaryDirectory() as scratch:
            copy = (options.keep or Path(scratch)).resolve() / name
            shutil.copytree(options.checkouts / name, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
            (copy / ".git").mkdir()  # marks the root
            outcome = try_checkout(copy, row["entry"])
            (copy / ".git").rmdir()
        outcomes.append(outcome)
        script = f"{row['repo']} {row['entry']}"
        print(f"{script:<72} {outcome.status:<13}", *outcome.blockers, flush=True)
        for fault in outcome.faults:
            print(f"    FAULT: {fault}")
    faulty = sum(bool(outcome.faults) for outcome in outcomes)
    counts = Counter(outcome.status for outcome in outcomes).most_common()
    print(f"\n{len(rows)} entry scripts:", ", ".join(f"{count} {status}" for status, count in counts))
    print(f"{faulty} checkouts with a crash, a new undefined name or a change on the second run")
    return int(bool(faulty) or not rows)


if __name__ == "__main__":
    sys.exit(main())
