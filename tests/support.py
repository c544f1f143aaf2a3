"""Migrates programs in this process, and checks what must hold of every rewrite."""

import ast
import json
import os
import re
import signal
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from ruff.__main__ import find_ruff_bin

from codemods import Options, plan_migration
from codemods.helpers import recognise

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = {path.parent.name: path.parent for path in sorted(FIXTURES.glob("*/*/case.json"))}
DEVICE = os.environ.get("VERIFY_DEVICE", "cpu")  # cuda runs the tests of `verify` on a GPU
COLLECTIVE = re.compile(
    r"\b(wait_for_main_process|main_process_first|once_for_all|\w+_rank_zero|\w+_over_ranks|gather_\w+)\("
)


@dataclass
class Outcome:
    before: dict
    after: dict
    statuses: dict
    findings: list
    options: Options

    @property
    def status(self):
        """Of the one program."""
        (status,) = self.statuses.values()
        return status

    @property
    def codes(self):
        return {finding.code for finding in self.findings}

    @property
    def blockers(self):
        return {finding.code for finding in self.findings if finding.severity == "blocker"}

    @property
    def decisions(self):
        return self.statuses, sorted((each.path, each.line, each.code, each.fixed) for each in self.findings)

    def code(self, path="train.py"):
        """A file after the rewrite, in `ast.unparse`'s layout and without the helpers' definitions."""
        tree = ast.parse(self.after[path])
        definitions = (ast.FunctionDef, ast.ClassDef)
        tree.body = [each for each in tree.body if not (isinstance(each, definitions) and recognise(each))]
        return ast.unparse(tree)


def migrate(files, **options):
    """`files` maps paths to bytes or indented text. Text alone is train.py."""
    files = {"train.py": files} if isinstance(files, str) else files
    files = {path: data if isinstance(data, bytes) else textwrap.dedent(data).encode() for path, data in files.items()}
    migration = plan_migration(files, Options(**options))
    statuses = {program.entry: program.status for program in migration.programs}
    return Outcome(files, {**files, **migration.render()}, statuses, migration.findings, Options(**options))


def old_program(name):
    folder = CASES[name] / "old"
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


def allow_interrupts():
    """For a child of tests that a shell runs in the background, which makes them ignore Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write(files, folder):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def assert_sound(outcome):
    """The rewrite compiles, has no new undefined name, and is a fixed point."""
    changed = {path: data for path, data in outcome.after.items() if data != outcome.before.get(path)}
    assert bool(changed) == ("migrated" in outcome.statuses.values()) or outcome.options.partial
    for path, data in changed.items():
        compile(data, path, "exec")
        assert not waits_on_rank_zero(data), f"{path} would hang:\n{data.decode()}"
    if changed:
        assert not new_lint(outcome, "F821,F823")
        assert migrate(outcome.after, **vars(outcome.options)).after == outcome.after, "a second rewrite changes it"


def waits_on_rank_zero(source):
    guards = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.If))
    bodies = (each.body for each in guards if ast.unparse(each.test) == "is_main_process()")
    return any(COLLECTIVE.search(ast.unparse(body)) for body in bodies)


def new_lint(outcome, rules):
    """ruff's messages under `rules` that the rewrite brought in."""
    found = {"before": set(), "after": set()}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        write(outcome.before, root / "before")
        write(outcome.after, root / "after")
        command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--exit-zero", "--output-format=json"]
        output = subprocess.run([*command, "--select", rules, root], capture_output=True, check=True).stdout
    for each in json.loads(output):
        side, *path = Path(each["filename"]).relative_to(root).parts
        found[side].add(("/".join(path), each["message"]))
    return found["after"] - found["before"]


def example_project(block):
    """A comment line such as `# common.py` starts a file."""
    first, *named = re.split(r"(?m)^# ([\w/]+\.py)\n", block.removeprefix("```python\n").removesuffix("```"))
    return dict(zip(named[::2], named[1::2], strict=True)) or {"train.py": first}
