"""What the command line hands to the verifier, and what it does with the verdict."""

import json
from pathlib import Path

import pytest

from ddpmigrate import copies, verify
from ddpmigrate.verify import Settings, Verdict, project
from ddpmigrate.verify.verdict import Step, difference
from tests.cli.support import snapshot, write

pytestmark = pytest.mark.usefixtures("engine")


class Verifier:
    """Fails a script that says WRONG, and is inconclusive about one that says UNSURE."""

    new = None

    def __call__(self, old, new, settings, cwd, progress):
        self.old, self.new = project.locate(old, new, cwd)
        self.settings, self.tree = settings, snapshot(self.new.top)
        self.links = [path.name for path in self.new.top.iterdir() if path.is_symlink()]
        self.above = {path.name: path.read_bytes() for path in self.new.top.parent.iterdir() if path.is_file()}
        text = new.read_text()
        steps = [] if "UNSURE" in text else [Step(1, 0.5, 0.5, 0.0)]
        return Verdict([difference("gradients", "they differ")] if "WRONG" in text else [], steps)


@pytest.fixture
def verifier(monkeypatch):
    monkeypatch.setattr(verify, "verify", Verifier())
    return verify.verify


def test_flags_and_script_arguments(run, verifier):
    write({"a.py": "", "b.py": "", "setup.py": ""})
    flags = "--world-size 3 --python py --device cuda --tiny-model --model m:f --setup setup.py --timeout 9"
    assert run("verify", "a.py", "b.py", *flags.split(), "--", "--help", "--", "x").status == 0
    assert verifier.settings == Settings(("--help", "--", "x"), 3, "py", "cuda", True, "m:f", Path("setup.py"), 9)


@pytest.mark.parametrize(("text", "status"), [("", 0), ("WRONG", 1), ("UNSURE", 3)])
def test_the_verdict_is_the_exit_status(run, verifier, text, status):
    write({"a.py": "", "b.py": text})
    assert run("verify", "a.py", "b.py", "--plot", "losses.png").status == status
    assert Path("losses.png").exists() == (text != "UNSURE")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["."], "is not a file"),
        (["a.py", "missing.py"], "missing.py is not a file"),
        (["a.py", "a.py", "--world-size", "1"], "at least 2"),
        (["a.py", "a.py", "--plot", "missing/a.png"], "no folder missing"),
    ],
)
def test_bad_usage(run, argv, message):
    write({"a.py": ""})
    result = run("verify", *argv)
    assert result.status == 2
    assert message in result.err


def test_without_new_a_scratch_copy_is_rewritten(run, verifier, here, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIED_BYTES", 10)
    write({".git/HEAD": "", "tools/train.py": "OLD", "conf.yaml": "a", "images/0.jpg": "x" * 11, "last.pt": "x" * 11})
    before = snapshot()
    assert run("verify", "tools/train.py", "--", "images").status == 0
    assert (verifier.old.top, verifier.settings.args) == (here, ("images",))
    assert (verifier.tree["tools/train.py"], verifier.tree["conf.yaml"]) == (b"NEW", b"a")
    assert sorted(verifier.links) == ["images", "last.pt"]
    assert not verifier.new.top.exists()
    assert snapshot() == before


def test_the_scratch_copy_starts_from_the_working_folder(run, verifier, here, monkeypatch):
    write({".git/HEAD": "", "tools/train.py": "OLD\nSHARED lib.py", "lib.py": "OLD"})
    monkeypatch.chdir("tools")
    run("verify", "train.py")
    assert (verifier.old.top, list(verifier.tree), verifier.above["lib.py"]) == (here / "tools", ["train.py"], b"NEW")


def test_data_beside_the_project_is_where_the_scratch_copy_expects_it(run, verifier):
    write({"train.py": "OLD", "../labels.csv": "cat"})
    run("verify", "train.py")
    assert verifier.above == {"labels.csv": b"cat"}


@pytest.mark.parametrize(("text", "reason"), [("pass", "not an entry script"), ("OLD BLOCK", "without a person")])
def test_a_program_that_is_not_rewritten_has_not_passed(run, verifier, text, reason):
    write({"train.py": text})
    result = run("verify", "train.py", "--format", "json")
    assert (result.status, json.loads(result.out)["verdict"], verifier.new) == (3, "inconclusive", None)
    assert reason in result.out


def test_rewrite_writes_only_what_verifies(run, verifier):
    write({"a.py": "OLD", "b.py": "OLD WRONG", "c.py": "OLD UNSURE", "run.sh": "python a.py\npython b.py\n"})
    result = run("rewrite", ".", "--verify", "--format", "json", "--", "--epochs", "2")
    assert (result.status, verifier.settings.args) == (1, ("--epochs", "2"))
    assert [item["status"] for item in json.loads(result.out)["programs"]] == ["migrated", *["needs-person"] * 2]
    files = snapshot()
    assert files.pop("run.sh").endswith(b"-- a.py\npython b.py\n")
    assert files == {"a.py": b"NEW", "b.py": b"OLD WRONG", "c.py": b"OLD UNSURE"}


def test_programs_that_share_a_change_fall_together(run, verifier, engine):
    write({"a.py": "OLD\nSHARED b.py", "b.py": "OLD WRONG", "c.py": "OLD"})
    result = run("rewrite", ".", "--verify")
    assert snapshot() == {"a.py": b"OLD\nSHARED b.py", "b.py": b"OLD WRONG", "c.py": b"NEW"}
    assert "shares a changed file" in result.out
