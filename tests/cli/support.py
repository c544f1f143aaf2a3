import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from codemods import Finding, ProgramReport
from ddpmigrate.codes import CODES
from ddpmigrate.report import rules

REPOSITORY = Path(__file__).resolve().parents[2]
CLASSIFIER = (REPOSITORY / "fixtures/cases/classifier/old/train.py").read_bytes()


def write(files, folder="."):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def example(code):
    """What `explain` shows before and after."""
    return ["".join(block.splitlines(keepends=True)[1:-1]) for block in rules.example(CODES[code])]


def snapshot(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def python(*argv, env=None, **options):
    """Runs an interpreter that imports this checkout."""
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "PYTHONDONTWRITEBYTECODE": "1", **(env or {})}
    return subprocess.run([sys.executable, *argv], env=env, capture_output=True, text=True, timeout=120, **options)


class MarkerEngine:
    """Stands in for the engine, so that the tests of files and reports do not depend on any rule.

    A target that says OLD is a program, and OLD becomes NEW. BLOCK, WARN and NOTE give a finding each.
    HELPER adds a file, and `SHARED <path>` draws that file in as well.
    """

    def __call__(self, files, options, targets):
        self.files, self.options, self.targets = set(files), options, set(targets)
        programs, findings, changes = [], [], {}
        for path in sorted({*targets, *(name for target in targets for name in _shared(files[target]))}):
            data = files[path]
            findings += _marked(path, data)
            if b"OLD" not in data:
                continue
            blocked = b"BLOCK" in data
            launch = f"torchrun --standalone -- {shlex.quote(path)}"
            programs.append(ProgramReport(path, "needs-person" if blocked else "migrated", launch, True))
            if not blocked or options.partial:
                changes[path] = data.replace(b"OLD", b"NEW")
                if b"HELPER" in data:
                    changes[Path(path).with_name("helper.py").as_posix()] = b"def helper(): ...\n"
        return SimpleNamespace(programs=programs, findings=findings, render=lambda: changes)


def _shared(data):
    return [line.split()[1].decode() for line in data.splitlines() if line.startswith(b"SHARED")]


def _marked(path, data):
    marks = {"OLD": "warning", "BLOCK": "blocker", "WARN": "warning", "NOTE": "note"}
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        for mark, severity in marks.items():
            if mark in line:
                column = line.index(mark) + 1
                yield Finding(
                    path, number, column, "RUN501", severity, f"saw {line.strip()}", "Mend it.", mark == "OLD"
                )
