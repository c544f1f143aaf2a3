"""The command line over the real engine, the real verifier and the real torchrun."""

import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from codemods.index.trace import Trace
from ddpmigrate import plan
from tests.cli.support import CLASSIFIER, REPOSITORY, python, snapshot, write
from tests.rules.support import script

LOADED = """
import sys
from ddpmigrate.cli import main
try:
    main(sys.argv[1:])
finally:
    print("loaded:", *sorted({"libcst", "torch", "rich", "tree_sitter"} & sys.modules.keys()))
"""
# Appended to the script: each rank says who it is, what it read, and where its weights ended up.
REPORT = b"""
import json, time
time.sleep(0.3)  # torch may abort at exit while a gloo thread still holds a tensor
with open('rank-%s.json' % os.environ['RANK'], 'w') as file:
    weights = torch.cat([p.detach().flatten() for p in net.parameters()]).tolist()
    json.dump({'local': os.environ['LOCAL_RANK'], 'shard': list(trainloader.sampler), 'weights': weights}, file)
"""


@pytest.mark.parametrize(
    "argv", [["--help"], ["verify", "--help"], ["diff", "plain"], ["rewrite", "plain"], ["check", "old"]], ids=" ".join
)
def test_heavy_libraries_wait_until_there_is_something_to_edit(here, argv):
    write({"plain/a.py": "import torch\nprint(torch.ones(1))", "plain/a.sh": "python a.py", "old/train.py": CLASSIFIER})
    result = python("-c", LOADED, *argv)
    assert result.returncode == (argv[0] == "check")
    assert result.stdout.splitlines()[-1] == "loaded:"


@pytest.mark.parametrize("start", [["-m", "ddpmigrate"], ["-c", "from ddpmigrate.cli import main; main()"]])
def test_the_users_code_is_never_imported(here, start):
    bomb = "open('imported', 'w')\nraise SystemExit(9)\n"
    write({"codemods/__init__.py": bomb, "codemods/engine.py": bomb, "setup.py": bomb, "local.py": bomb})
    write({"train.py": CLASSIFIER.replace(b"import os\n", b"import os\nimport codemods, local\n")})
    result = python(*start, "diff", ".", env={"PYTHONPATH": f"{here}{os.pathsep}{REPOSITORY}"})
    assert "DistributedDataParallel" in result.stdout
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(b"\xef\xbb\xbf" + CLASSIFIER.replace(b"\n", b"\r\n"), id="windows"),
        pytest.param(b"# coding: latin-1\n# caf\xe9\n" + CLASSIFIER.rstrip(), id="latin-1-no-final-newline"),
    ],
)
def test_the_patch_is_the_rewrite_and_the_rewrite_is_final(run, saved):
    write({"mon essai é/train.py": saved, "mon essai é/run.sh": "python train.py\n"})
    assert run("rewrite", "mon essai é", "--out", "../new").status == 0
    subprocess.run(["git", "apply"], input=run("diff", ".").stdout, check=True, capture_output=True)
    migrated = snapshot("mon essai é")
    assert migrated == snapshot("../new")
    assert migrated["train.py"].startswith(saved[:30])
    assert migrated["run.sh"].startswith(b"torchrun")
    again = run("diff", ".")
    assert (again.status, again.stdout) == (0, b"")


@pytest.mark.parametrize("folder", ["c++ (copy", "modèles"])
def test_odd_paths_under_an_ascii_locale(here, folder):
    saving = "import torch\ndef save(net):\n    torch.save(net.state_dict(), 'last.pt')\n"
    script = CLASSIFIER + b"import saving\nsaving.save(net)\n"
    write({"__init__.py": "", "entraîne.py": script, "saving.py": saving}, folder)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = python("-m", "ddpmigrate", "rewrite", ".", env=locale)
    assert result.returncode == 0, result.stderr
    assert b"DistributedDataParallel" in snapshot(folder)["entraîne.py"]


def test_a_single_gpu_launch_of_a_distributed_script_keeps_its_one_gpu(run):
    """Its batch size is per process, so more processes would mean a larger batch."""
    reference = (REPOSITORY / "fixtures/cases/classifier/reference/train.py").read_bytes()
    write({"train.py": reference.replace(b", map_location='cpu'", b""), "run.sh": "python train.py\n"})
    assert "train.py: migrated" in run("rewrite", ".").err
    assert Path("run.sh").read_text() == "python train.py\n"


def test_files_that_are_not_python_3_block_nobody_else(run):
    write({"train.py": CLASSIFIER, "two.py": "print 'a'", "binary.py": b"\x00\xff\xfe", "empty.py": ""})
    write({"deep.py": "x = " + "(" * 5000 + ")" * 5000, "huge.py": "x = 1\n" * 1_000_000})
    result = run("rewrite", ".", "--format", "json")
    report = json.loads(result.out)
    assert (result.status, [program["status"] for program in report["programs"]]) == (0, ["migrated"])
    assert {"two.py", "binary.py", "deep.py", "huge.py"} <= {finding["path"] for finding in report["findings"]}


def test_rewrite_with_verify(here):
    write({"train.py": CLASSIFIER})
    result = python("-m", "ddpmigrate", "rewrite", "train.py", "--verify", "--", "--epochs", "2")
    assert result.returncode == 0, result.stderr
    assert "Equivalent" in result.stderr
    assert b"DistributedDataParallel" in snapshot()["train.py"]
    assert not Path("checkpoint").exists()


def test_two_torchrun_agents(run):
    """The second node's process has rank 1 and local rank 0."""
    on_any_device = CLASSIFIER.replace(b"if device == 'cuda':\n    net =", b"net =").replace(b"workers=2", b"workers=0")
    write({"train.py": on_any_device})
    assert run("rewrite", ".").status == 0
    write({"train.py": Path("train.py").read_bytes().replace(b"\n    test(epoch)\n", b"\n    test(epoch)\n" + REPORT)})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nnodes=2 --nproc_per_node=1 --master_addr=127.0.0.1 --master_port={port}"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher.split(), "--local_addr=127.0.0.1"]
    agents = [subprocess.Popen([*command, f"--node_rank={node}", "--", "train.py"], env=env) for node in (0, 1)]
    try:
        assert [agent.wait(timeout=180) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first["local"] == second["local"] == "0"
    assert sorted(first["shard"] + second["shard"]) == list(range(44))
    assert first["weights"] == second["weights"]
    assert Path("checkpoint/best.pth").exists()


def test_earlier_projects_leave_memory_once_it_runs_short(run, here, monkeypatch):
    def traces_left():
        run("check", "a", "b", "c")
        gc.unfreeze()
        count = sum(type(each) is Trace for each in gc.get_objects())
        gc.collect()
        return count

    write({f"{name}/train.py": script().encode() for name in "abc"}, here)
    traces_left()
    assert traces_left() >= 3
    monkeypatch.setattr(plan, "_MAX_BLOCKS", 0)
    assert traces_left() <= 2
