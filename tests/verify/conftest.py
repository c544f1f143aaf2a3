"""One probe server serves most tests, so that torch is imported once."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from ddpmigrate.verify import Settings, project, render, runner
from ddpmigrate.verify.probe.job import Job, Size
from ddpmigrate.verify.session import Session
from ddpmigrate.verify.verdict import Weight
from tests.support import DEVICE, assert_sound, migrate

KEEP_CHECKPOINTS = """
import os, tempfile, torch
save = torch.save
def keep(state, path):
    copy = os.path.join(tempfile.gettempdir(), "kept" + os.environ.get("RANK", "0"), path)
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    save(state, copy)
torch.save = keep
"""


@pytest.fixture(scope="session")
def python():
    """Set VERIFY_PYTHON to run these tests' scripts under another release of torch."""
    return os.environ.get("VERIFY_PYTHON", sys.executable)


@pytest.fixture(scope="session")
def server(python):
    with runner.start(python, DEVICE, list(project.LIBRARIES)) as started:
        yield started


class Trees:
    """The folders old/ and new/, and the verdict on them."""

    def __init__(self, server, folder):
        self.server, self.folder, self.old, self.new = server, folder, folder / "old", folder / "new"

    def write(self, old, new, name="train.py"):
        for tree, source in ((self.old, old), (self.new, new)):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(textwrap.dedent(source))
        return self

    def leave_checkpoints(self, entry, args, launcher):
        """Gives both trees the checkpoints of a first run of OLD."""
        setup = self.folder / "keep.py"
        setup.write_text(KEEP_CHECKPOINTS)
        job = Job(str(self.old / entry), str(self.old), args, 2, "record", launcher, size=Size(99), setup=str(setup))
        run = self.server.run(job)
        assert run.outcome == "finished", run.ranks[0].log
        kept = Path(run.job.folder).with_name("tmp")
        for tree in (self.old, self.new):
            shutil.copytree(kept / "kept0", tree, dirs_exist_ok=True)
        for folder in kept.glob("kept*"):
            shutil.rmtree(folder)

    def verify(self, entry="train.py", **settings):
        old, new = project.locate(self.old / entry, self.new / entry, self.folder)
        return Session(
            self.server, old, new, Settings(device=DEVICE, **settings), self.folder, lambda message: None
        ).verdict()

    def expect(self, exit_code, *checks, **settings):
        """Asserts the exit code, and that these checks are among those that decided it."""
        verdict = self.verify(**settings)
        decisive = {finding.check for finding in verdict.findings if finding.weight is not Weight.NOTE}
        if verdict.exit_code != exit_code or not decisive.issuperset(checks):
            pytest.fail(f"wanted exit {exit_code} from {checks}, got {decisive}:\n{render(verdict, 'text')}", False)
        return verdict

    def expect_equivalent_rewrite(self, old):
        outcome = migrate(old)
        assert outcome.status == "migrated", outcome.findings
        assert_sound(outcome)
        self.write(old, outcome.after["train.py"].decode()).expect(0)


@pytest.fixture
def trees(server, tmp_path):
    return Trees(server, tmp_path)
