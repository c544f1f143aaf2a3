import gc
import io
import signal
import sys
from dataclasses import dataclass

import pytest

from ddpmigrate import cli, plan
from tests.cli.support import MarkerEngine


@dataclass
class Result:
    status: int
    stdout: bytes
    err: str

    @property
    def out(self):
        return self.stdout.decode()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(here, capsysbinary, monkeypatch):
    """Runs the command line in this process."""

    def run(*argv, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stopped:
            cli.main([str(word) for word in argv])
        out, err = capsysbinary.readouterr()
        return Result(stopped.value.code, out, err.decode())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
    gc.unfreeze()


@pytest.fixture
def engine(monkeypatch):
    marker_engine = MarkerEngine()
    monkeypatch.setattr(plan, "plan_migration", marker_engine)
    return marker_engine
