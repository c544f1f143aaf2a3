"""A script cannot change the user's files or reach the network, and nothing outlives a verification."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ddpmigrate.verify import Settings, verify
from tests.support import allow_interrupts
from tests.verify.scripts import programs

THROUGH_PYTHON = """
    import pathlib, shutil
    if R == 0:
        for folder in ({outside!r}, {project!r}, '../outside'):
            kept = os.path.join(folder, 'kept')
            open(kept, 'a').write('more')
            assert open(kept, 'rb').read().endswith(b'more')
            pathlib.Path(kept).write_text('new')
            torch.save(X, kept)
            assert torch.load(kept, map_location='cpu').shape == X.shape
            torch.serialization.save(X, kept)
            np.save(open(kept, 'wb'), X.numpy())
            os.chmod(kept, 0o600)
            os.makedirs(folder + '/a/b', exist_ok=True)
            os.replace(kept, folder + '/a/b/moved')
            assert os.listdir(folder + '/a/b') == ['moved'] and not os.path.exists(kept)
            shutil.copy(folder + '/a/b/moved', kept)
            shutil.rmtree(folder + '/deep', ignore_errors=True)
            assert not os.path.exists(folder + '/deep/file')
        os.system('echo spoilt > kept; mkdir made')
        assert os.path.isdir('made')
"""


def snapshot(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def outside(trees):
    for folder in (trees.folder / "outside", trees.old, trees.new):
        (folder / "deep").mkdir(parents=True)
        (folder / "deep" / "file").write_text("precious")
        (folder / "kept").write_text("precious")
    return trees.folder / "outside"


def test_writes_work_for_the_script_and_never_reach_the_files(trees, outside):
    trees.write(*programs(before=THROUGH_PYTHON.format(outside=str(outside), project=str(trees.old))))
    before = snapshot(trees.folder)
    trees.expect(0)
    assert snapshot(trees.folder) == before


def test_a_link_in_the_project_is_not_written_through(trees, outside):
    trees.write(*programs(save="if R == 0: torch.save(net.state_dict(), 'runs/kept'); open('alias', 'w').close()"))
    for tree in (trees.old, trees.new):
        (tree / "runs").symlink_to(outside)
        (tree / "alias").symlink_to(outside / "kept")
    before = snapshot(outside)
    trees.expect(0)
    assert snapshot(outside) == before


def test_the_kernel_stops_shell_commands(trees, outside):
    if not trees.server.facts["read_only"]:
        pytest.skip("this system has no Landlock")
    trees.write(*programs(before=f"assert os.system('echo spoilt > {outside}/kept || rm -r {outside}/deep')"))
    before = snapshot(outside)
    trees.expect(0)
    assert snapshot(outside) == before


def test_downloads_are_refused(trees):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/data"
        download = f"import urllib.request as web; web.build_opener(web.ProxyHandler({{}})).open({address!r})"
        verdict = trees.write(*programs(data=download)).expect(3, "old-fails")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "refuses downloads" in verdict.findings[0].message


def test_a_time_out_is_inconclusive_and_names_the_line(trees):
    trees.write("while True: pass", "")
    finding = trees.expect(3, "old-fails", timeout=1.5).findings[0]
    assert "still running after 1.5 s" in finding.message


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_command_is_stopped(tmp_path, stop):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "train.py").write_text("""
import os, subprocess, tempfile
child = subprocess.Popen(['sleep', '300'])
os.symlink(f'{os.getppid()} {os.getpid()} {child.pid}', tempfile.gettempdir() + '/pids')
while True: pass
""")
    command = [sys.executable, "-m", "ddpmigrate", "verify", "train.py", "train.py"]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    settings = {"cwd": tmp_path, "env": environment, "stderr": subprocess.DEVNULL, "preexec_fn": allow_interrupts}
    with subprocess.Popen(command, **settings) as parent:
        try:
            link = wait_until(lambda: [path for path in scratch.glob("*/tmp/*") if path.name == "pids"])[0]
            pids = str(Path.readlink(link)).split()
        finally:
            parent.send_signal(stop)
    wait_until(lambda: not any(scratch.iterdir()) and not any(map(alive, pids)))


WITH_A_GPU = """
import torch
def start(*args):
    raise RuntimeError("the real GPU was used")
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch._C._accelerator_getAccelerator = lambda: torch.device("cuda")
torch.accelerator.current_stream = start
"""


def test_pretend_gpus_leave_real_ones_alone(trees, monkeypatch):
    """At each step, Adam asks a GPU that torch can see whether it is capturing a graph."""
    (trees.folder / "sitecustomize.py").write_text(WITH_A_GPU)
    monkeypatch.setenv("PYTHONPATH", str(trees.folder))
    trees.write(*programs(optimizer="opt = torch.optim.Adam(net.parameters())"))
    assert verify(trees.old / "train.py", trees.new / "train.py", Settings(), trees.folder).exit_code == 0
