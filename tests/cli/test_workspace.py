import errno
import itertools
import os
import resource
import signal
from pathlib import Path

import pytest

from ddpmigrate import commands, workspace
from tests.cli.support import python, snapshot, write

BEFORE = {"a.py": b"OLD HELPER", "b.py": b"OLD", "sub/c.py": b"OLD"}
AFTER = {"a.py": b"NEW HELPER", "b.py": b"NEW", "helper.py": b"def helper(): ...\n", "sub/c.py": b"NEW"}

# Rewrites the working folder, and sends itself a signal just before its nth write to the disk.
INTERRUPTED = """
import os, signal, sys
from ddpmigrate import cli, commands, plan
from tests.cli.support import MarkerEngine

plan.plan_migration = MarkerEngine()
signal.signal(signal.SIGINT, signal.default_int_handler)
number, countdown = map(int, sys.argv[1:])

def count(event, args):
    global countdown
    if event in ("os.rename", "os.remove") or (event == "open" and args[1] == "x"):
        countdown -= 1
        if countdown == -1:
            os.kill(os.getpid(), number)

sys.addaudithook(count)
cli.main(["rewrite", "."])
"""
FIRST_RENAME = 8  # after the journal, four new versions and three old ones


@pytest.fixture(autouse=True)
def project(here, engine):
    write(BEFORE)


def fail_on_call(monkeypatch, name, number, error):
    calls, real = itertools.count(), getattr(os, name)

    def failing(*arguments):
        if next(calls) == number:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, name, failing)


def test_modes_survive_and_nothing_is_left_over(run):
    os.chmod("a.py", 0o751)
    os.chmod("b.py", 0o600)
    assert run("rewrite", ".").status == 0
    assert snapshot() == AFTER
    assert [os.stat(name).st_mode & 0o777 for name in ("a.py", "b.py")] == [0o751, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write as another user")
def test_the_owner_survives(run):
    os.chown("b.py", 1234, 1234)
    run("rewrite", ".")
    assert (os.stat("b.py").st_uid, Path("b.py").read_text()) == (1234, "NEW")


@pytest.mark.parametrize(("name", "number"), [("fsync", 0), ("fsync", 3), ("fsync", 6), ("replace", 0), ("replace", 3)])
def test_a_full_disk(run, monkeypatch, name, number):
    fail_on_call(monkeypatch, name, number, OSError(errno.ENOSPC, "No space left on device"))
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (2, BEFORE)
    assert "No space left on device. No file was changed" in result.err


@pytest.mark.parametrize("out", [[], ["--out", "../new"]])
def test_a_write_that_the_system_cuts_short(out):
    write({"b.py": b"OLD" * 1000})
    before = snapshot("..")
    script = INTERRUPTED.replace('"."]', f'".", *{out}]')
    limit = (1000, 1000)
    result = python("-c", script, "0", "-1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert (result.returncode, snapshot("..")) == (2, before)
    assert "File too large" in result.stderr


def test_a_read_only_file(run, monkeypatch):
    os.chmod("sub/c.py", 0o444)
    # Root may write to anything, so answer as the system does for other users.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK or bool(os.stat(path).st_mode & 0o200))
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (2, BEFORE)
    assert "c.py is read-only" in result.err
    assert run("rewrite", ".", "--out", "../new").status == 0
    assert snapshot("../new") == AFTER


@pytest.mark.parametrize(("name", "message"), [("b.py", "b.py was edited"), ("helper.py", "already there")])
def test_a_file_saved_while_we_plan(run, monkeypatch, name, message):
    make_plan = commands.make_plan

    def slow_plan(*arguments):
        write({name: "mine"})
        return make_plan(*arguments)

    monkeypatch.setattr(commands, "make_plan", slow_plan)
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (2, {**BEFORE, name: b"mine"})
    assert message in result.err


def test_a_file_saved_while_we_write(run, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), write({"sub/c.py": "mine"})))
    assert run("rewrite", ".").status == 2
    assert snapshot() == {**BEFORE, "sub/c.py": b"mine"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [2, FIRST_RENAME + 3])
def test_an_interruption_puts_everything_back(number, step):
    result = python("-c", INTERRUPTED, str(int(number)), str(step))
    assert (result.returncode, snapshot()) == (128 + number, BEFORE)
    assert "Interrupted. No file was changed." in result.stderr
    assert "Traceback" not in result.stderr


def test_an_interruption_after_the_last_file_says_what_is_left(run):
    result = python("-c", INTERRUPTED, str(int(signal.SIGINT)), str(FIRST_RENAME + 5))
    assert "Run `ddpmigrate rewrite` again" in result.stderr
    assert (run("rewrite", ".").status, snapshot()) == (0, AFTER)


@pytest.mark.parametrize("step", [1, 6, FIRST_RENAME + 1, FIRST_RENAME + 3, FIRST_RENAME + 5])
def test_the_next_rewrite_mends_a_kill(run, step):
    assert python("-c", INTERRUPTED, "9", str(step)).returncode == -9
    killed = snapshot()
    assert all(killed[name] in (BEFORE[name], AFTER[name]) for name in BEFORE)
    result = run("check", ".")
    assert (result.status, snapshot()) == (2, killed)
    assert "was interrupted" in result.err
    assert run("rewrite", ".").status == 0
    assert snapshot() == AFTER


def test_edits_made_after_a_kill_are_kept(run):
    python("-c", INTERRUPTED, "9", str(FIRST_RENAME + 1))
    write({"a.py": "mine"})
    result = run("rewrite", ".")
    assert result.status == 2
    assert "a.py was edited after an interrupted rewrite" in result.err
    assert (Path("a.py").read_bytes(), Path(".a.py.ddpmigrate-old").read_bytes()) == (b"mine", BEFORE["a.py"])


def test_a_failure_in_one_project_undoes_the_others(run, monkeypatch):
    write({"../other/d.py": "OLD"})
    before = snapshot("..")
    fail_on_call(monkeypatch, "replace", 2, OSError(errno.EIO, "Input/output error"))
    assert (run("rewrite", ".", "../other").status, snapshot("..")) == (2, before)


@pytest.mark.parametrize(("first", "second"), [(".", "."), (".", "sub"), ("sub", ".")])
def test_a_second_rewrite_is_refused_while_the_first_writes(run, monkeypatch, first, second):
    replace, others = os.replace, []

    def replace_and_start_another(*paths):
        replace(*paths)
        if not others:
            others.append(python("-c", INTERRUPTED.replace('"."]', f"{second!r}]"), "0", "-1"))

    monkeypatch.setattr(os, "replace", replace_and_start_another)
    assert run("rewrite", first).status == 0
    assert snapshot() == (AFTER if first == "." else {**BEFORE, "sub/c.py": b"NEW"})
    assert others[0].returncode == 2
    assert "another rewrite is at work" in others[0].stderr


def test_rewrites_of_neighbouring_projects_do_not_hold_each_other_up(run, monkeypatch):
    write({"../other/d.py": "OLD"})
    monkeypatch.setattr(workspace, "write_in_place", lambda _: python("-c", INTERRUPTED, "0", "-1", cwd="../other"))
    run("rewrite", ".")
    assert snapshot("../other") == {"d.py": b"NEW"}


def test_a_file_system_without_locks(run, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert (run("rewrite", ".").status, snapshot()) == (0, AFTER)


def test_a_rewrite_of_an_inner_folder_leaves_a_killed_one_recoverable(run):
    python("-c", INTERRUPTED, "9", str(FIRST_RENAME + 1))
    killed = snapshot()
    result = run("rewrite", "sub")
    assert (result.status, snapshot()) == (2, killed)
    assert f"Run `ddpmigrate rewrite {Path.cwd()}` first" in result.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_report_that_cannot_be_printed_does_not_deny_the_rewrite():
    script = "import sys; sys.stdout = open('/dev/full', 'w')" + INTERRUPTED.replace('"."]', '".", "--format=json"]')
    result = python("-c", script, "0", "-1", env={"PYTHONUNBUFFERED": ""})
    assert (result.returncode, snapshot()) == (2, AFTER)
    assert "the rewrite is done, but its report could not be printed" in result.stderr
