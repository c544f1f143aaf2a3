"""Workers change how long a run takes, and nothing else."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from codemods import jobs
from ddpmigrate import workers
from ddpmigrate.workers import in_workers
from tests.support import allow_interrupts, old_program, write

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="workers are forked")
NAMES = ["classifier", "contrastive", "detector", "trainer-package"]


def test_each_job_has_a_process_of_its_own_and_results_keep_their_order():
    def job(number):
        time.sleep(0.2 if number == 0 else 0)
        return number, os.getpid(), bytes(300_000)  # more than a pipe holds

    numbers, pids, _ = zip(*in_workers([lambda number=number: job(number) for number in range(6)]), strict=True)
    assert numbers == tuple(range(6))
    assert len({*pids, os.getpid()}) == 7


def test_the_error_of_a_job_is_raised_here():
    with pytest.raises(KeyError, match="lost"):
        in_workers([list, lambda: {}["lost"]])


def test_the_job_of_a_killed_worker_is_done_here():
    parent = os.getpid()

    def dies_in_a_worker():
        return "done" if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)

    assert in_workers([dies_in_a_worker, list]) == ["done", []]


def test_jobs_are_done_here_when_no_process_is_to_be_had(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert in_workers([os.getpid, os.getpid]) == [os.getpid()] * 2


def test_an_interrupt_ends_the_workers(tmp_path):
    script = """
import os, sys, time
from ddpmigrate.workers import in_workers
def job():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
in_workers([job, job])
"""
    root = Path(workers.__file__).parents[1]
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, preexec_fn=allow_interrupts) as process:
        worker = int(process.stdout.readline())
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) != 0
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


@pytest.mark.parametrize("command", ["check", "diff"])
@pytest.mark.parametrize("paths", [["."], NAMES], ids=["one-large-project", "several-projects"])
def test_the_output_is_that_of_one_process(run, here, monkeypatch, command, paths):
    for name in NAMES:
        write({**old_program(name), "README.md": b"", "old.py": b"print 'Python 2'"}, here / name)
    alone = run(command, *paths)
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    monkeypatch.setattr(jobs, "JOB_BYTES", 1)
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    assert run(command, *paths) == alone
    assert len(forks) >= len(NAMES)
    assert "old.py:1:1: GEN001" in alone.out + alone.err


def test_lots_in_one_folder_share_its_module_of_helpers(run, here, monkeypatch):
    for name in ("contrastive", "detector"):
        script = old_program(name)["train.py"]
        saving = b"import torch\ndef save(state):\n    torch.save(state, 'last.pt')\n"
        calls = f"\nimport save_{name}\nsave_{name}.save(1)\n".encode()
        write({f"{name}.py": script + calls, f"save_{name}.py": saving}, here)
    assert run("rewrite", ".", "--out", "../alone").status == 0
    monkeypatch.setattr(jobs, "JOB_BYTES", 1)
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    assert run("rewrite", ".").status == 0

    def definitions(folder):
        lines = Path(folder, "ddp_utils.py").read_text(encoding="utf-8").splitlines()
        return sorted(line for line in lines if line.startswith(("def ", "class ")))

    assert definitions(".") == definitions("../alone")
    assert run("diff", ".").out == ""
