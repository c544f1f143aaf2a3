import json
import os
from pathlib import Path

import pytest

from codemods import RenderError
from ddpmigrate import copies, plan
from tests.cli.support import snapshot, write

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize(
    ("source", "check", "diff", "rewrite"),
    [
        ("pass", 0, 0, 0),
        ("NOTE", 0, 0, 0),
        ("WARN", 1, 0, 0),
        ("OLD", 1, 1, 0),
        ("OLD WARN", 1, 1, 0),
        ("OLD BLOCK", 1, 1, 1),
    ],
)
def test_exit_status(run, source, check, diff, rewrite):
    write({"train.py": source})
    assert [run(command, ".", "--exit-zero").status for command in ("check", "diff")] == [0, 0]
    assert snapshot() == {"train.py": source.encode()}
    assert [run(command, ".").status for command in ("check", "diff", "rewrite")] == [check, diff, rewrite]


@pytest.mark.parametrize("command", ["check", "diff", "rewrite"])
def test_an_empty_file_list_is_a_success(run, command):
    write({"train.py": "OLD"})
    result = run(command)
    assert (result.status, result.out, snapshot()) == (0, "", {"train.py": b"OLD"})


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["check", "missing.py", "--exit-zero"], "missing.py does not exist"),
        (["check", ".", "--select", "XYZ"], "no code starts with 'XYZ'"),
        (["check", ".", "--target-torch", "new"], "such as 2.4"),
        (["check", ".", "--format", "xml"], "xml"),
        (["check", ".", "--exclude", "!"], "as in .gitignore"),
        (["check", "-", "."], "cannot be mixed"),
        (["check", ".", "--stdin-filename", "a.py"], "goes with"),
        (["rewrite", "-", "--format", "json"], "standard output"),
        (["rewrite", ".", "--tiny-model"], "need --verify"),
        (["rewrite", ".", "--verify", "--partial"], "do not go together"),
        (["explain", "XYZ"], "no code 'XYZ'"),
    ],
)
def test_bad_usage(run, argv, message):
    result = run(*argv)
    assert result.status == 2
    assert message in result.err


def test_check_lists_what_rewrite_only_counts(run):
    write({"train.py": "OLD\nWARN\n"})
    assert [item["line"] for item in json.loads(run("check", ".", "--format", "json").out)["findings"]] == [1, 2]
    result = run("rewrite", ".", "--format", "json")
    assert [item["line"] for item in json.loads(result.out)["findings"]] == [2]
    assert "1 finding fixed; 1 warning left" in result.err
    assert "torchrun --standalone -- train.py" in result.err


def test_paths_are_relative_to_the_working_folder(run):
    write({"a b/train.py": "OLD"})
    report = json.loads(run("check", "a b", "--format", "json").out)
    assert report["version"] == 1
    assert report["programs"] == [
        {"entry": "a b/train.py", "status": "migrated", "launch": "torchrun --standalone -- 'a b/train.py'"}
    ]
    assert report["findings"][0]["path"] == "a b/train.py"


def test_partial_writes_and_still_fails(run):
    write({"train.py": "OLD BLOCK"})
    assert run("rewrite", ".", "--partial").status == 1
    assert snapshot() == {"train.py": b"NEW BLOCK"}


def test_standard_input_is_a_project_of_one_file(run, engine):
    write({"train.py": "on disk", "other.py": "OLD", "pyproject.toml": "[tool.ddpmigrate]\nsync-bn = true"})
    before = snapshot()
    assert run("check", "-", "--stdin-filename", "train.py", stdin=b"WARN").out.startswith("train.py:1:1: ")
    assert (engine.files, engine.options.sync_bn) == ({"train.py"}, True)
    assert "+++ b/src/new.py" in run("diff", "-", "--stdin-filename", "src/new.py", stdin=b"OLD\n").out
    assert run("rewrite", "-", stdin=b"OLD WARN \xe9\r\n").stdout == b"NEW WARN \xe9\r\n"
    assert run("rewrite", "-", stdin=b"OLD BLOCK").stdout == b"OLD BLOCK"
    assert run("rewrite", "-", stdin=b"OLD HELPER").status == 2
    assert snapshot() == before


def test_out_is_a_whole_copy_of_the_named_folder(run):
    write({".git/HEAD": "", "old/train.py": "OLD HELPER", "old/conf/a.yaml": "a: 1", "old/env/pyvenv.cfg": ""})
    os.chmod("old/train.py", 0o755)
    before = snapshot("old")
    result = run("rewrite", "old", "--out", "new")
    assert result.status == 0
    assert "-- new/train.py" in result.err
    assert snapshot("old") == before
    assert snapshot("new") == {"train.py": b"NEW HELPER", "helper.py": b"def helper(): ...\n", "conf/a.yaml": b"a: 1"}
    assert os.access("new/train.py", os.X_OK)


def test_out_inside_the_project_does_not_copy_itself(run):
    write({"train.py": "OLD"})
    assert run("rewrite", ".", "--out", "build/new").status == 0
    assert snapshot("build/new") == {"train.py": b"NEW"}


def test_out_names_the_data_that_it_leaves_behind(run, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIED_FILES", 2)
    write({"train.py": "OLD", **{f"images/{number}.jpg": "" for number in range(3)}})
    assert "Not copied, because of its size: images" in run("rewrite", ".", "--out", "../new").err
    assert snapshot("../new") == {"train.py": b"NEW"}


def test_out_never_overwrites(run):
    write({"train.py": "OLD", "../new/notes.txt": "mine"})
    assert run("rewrite", ".", "--out", "../new").status == 2
    assert snapshot("../new") == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("error", "message"), [(RenderError("lib.py: we failed"), "lib.py: we failed"), (KeyError(1), "train.py: KeyError")]
)
def test_an_error_of_ours_names_the_file_and_writes_nothing(run, monkeypatch, error, message):
    def crash(*_):
        raise error

    monkeypatch.setattr(plan, "plan_migration", crash)
    monkeypatch.delenv("DDPMIGRATE_TRACEBACK", raising=False)
    write({"train.py": "OLD"})
    result = run("rewrite", "train.py", "--exit-zero")
    assert result.status == 2
    assert f"internal error: {message}" in result.err
    assert "Traceback" not in result.err
    assert Path("train.py").read_text() == "OLD"


def test_output_that_fails_its_own_check_is_not_written(run, engine, monkeypatch):
    def fail():
        raise RenderError("train.py does not parse")

    def broken(*arguments):
        migration = engine(*arguments)
        migration.render = fail
        return migration

    monkeypatch.setattr(plan, "plan_migration", broken)
    write({"train.py": "OLD"})
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (2, {"train.py": b"OLD"})
    assert "train.py does not parse" in result.err


def test_an_error_of_ours_in_a_launcher_names_it(run, monkeypatch):
    monkeypatch.setattr("ddpmigrate.launch.script.commands", lambda *_: {}[0])
    write({"train.py": "OLD", "run.sh": "python train.py"})
    before = snapshot()
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (2, before)
    assert "internal error: run.sh: KeyError" in result.err
