"""Every runnable program in fixtures/ is migrated. `pytest --long` also trains all of them, old against new."""

import ast
import codecs
import json
import re
import shutil
from functools import cache

import pytest

from tests.cli.support import python
from tests.support import CASES, DEVICE, assert_sound, migrate, new_lint, old_program

STAYS_IN_ONE_PROCESS = {"train-and-evaluate": {"evaluate.py": "unchanged"}}
VERIFIED_IN_CI = {"token-tagger", "wrapped-trunk", "two-backwards", "plug-in-tasks"}
SAVED_AS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "tabs": lambda data: re.sub(rb"(?m)^(?:    )+", lambda indent: b"\t" * (len(indent[0]) // 4), data),
}


def settings(name):
    return {"entry": "train.py", "args": [], **json.loads((CASES[name] / "case.json").read_text())}


@cache
def migrated(name):
    return migrate(old_program(name))


@pytest.mark.parametrize("name", CASES)
def test_is_migrated(name):
    outcome = migrated(name)
    assert outcome.statuses == {settings(name)["entry"]: "migrated", **STAYS_IN_ONE_PROCESS.get(name, {})}
    assert_sound(outcome)


@pytest.mark.parametrize("name", CASES)
def test_leaves_no_unused_import_or_helper(name):
    outcome = migrated(name)
    assert not new_lint(outcome, "F401,F811")
    old_text = b"".join(outcome.before.values()).decode()
    trees = [ast.parse(data) for data in outcome.after.values()]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    defined = {node.name for tree in trees for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assert {each for each in defined - used if each not in old_text} == set()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", [*(pytest.param(form, marks=pytest.mark.long) for form in SAVED_AS), "all-at-once"])
def test_how_a_file_is_saved_changes_nothing(name, form):
    forms = [form] if form in SAVED_AS else list(SAVED_AS)
    files = old_program(name)
    for each in forms:
        files = {path: SAVED_AS[each](data) for path, data in files.items()}
    clean, variant = migrated(name), migrate(files)

    assert variant.decisions == clean.decisions
    assert {path: variant.code(path) for path in variant.after} == {path: clean.code(path) for path in clean.after}
    for data in (variant.after[path] for path in files):
        assert data.startswith(codecs.BOM_UTF8) == ("bom" in forms)
        assert data.count(b"\r\n") == data.count(b"\n") * ("crlf" in forms)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in VERIFIED_IN_CI else pytest.mark.long) for name in CASES]
)
def test_trains_the_same(name, tmp_path):
    case, old, new = settings(name), tmp_path / "old", tmp_path / "new"
    shutil.copytree(CASES[name] / "old", new)
    shutil.copytree(new, old)
    for path in old.rglob("*.py"):
        path.write_bytes(re.sub(rb"\basync(?= ?=)", b"non_blocking", path.read_bytes()))  # or OLD could not run
    assert python("-m", "ddpmigrate", "rewrite", ".", cwd=new).returncode == 0
    # Resuming needs a first run's checkpoints, so these programs are verified on that first run.
    arguments = case.get("setup_args", case["args"])
    scripts = [f"{tree}/{case['entry']}" for tree in ("old", "new")]
    result = python("-m", "ddpmigrate", "verify", *scripts, "--device", DEVICE, "--", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
