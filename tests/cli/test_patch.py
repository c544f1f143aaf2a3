import os
import subprocess

import pytest

from tests.cli.support import snapshot, write

pytestmark = pytest.mark.usefixtures("engine")

CONTENTS = {
    "plain": b"a\nOLD\nb\n",
    "crlf": b"a\r\nOLD\r\nb\r\n",
    "mixed-line-ends": b"a\nOLD\r\nb\rc\n",
    "cr-only": b"a\rOLD\rb\r",
    "bom": b"\xef\xbb\xbfOLD\nb\n",
    "latin-1": b"# coding: latin-1\n# caf\xe9\nOLD\n",
    "no-final-newline": b"a\nOLD",
    "no-final-newline-in-context": b"OLD\r\nb",
    "form-feed": b"a\x0c\x85\nOLD\n",
    "new-file": b"OLD HELPER\n",
}
NAMES = ["my scripts/train it.py", "entraîné/é.py", 'a "b".py', "a\tb.py", "a\\b.py", os.fsdecode(b"caf\xe9.py")]


def git(*argv, **options):
    subprocess.run(["git", *argv], check=True, capture_output=True, **options)


def assert_patch_is_the_rewrite(run, files, path="."):
    write(files)
    patch = run("diff", path).stdout
    git("apply", input=patch)
    patched = snapshot()
    git("apply", "--reverse", input=patch)
    assert snapshot() == files
    run("rewrite", path)
    assert patched == snapshot() != files


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_contents(run, content):
    git("init")
    assert_patch_is_the_rewrite(run, {"train.py": content, "z.py": content.replace(b"HELPER", b"")})


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_names(run, name):
    assert_patch_is_the_rewrite(run, {name: b"OLD HELPER\n"})


def test_from_a_subfolder_of_the_checkout(run, monkeypatch):
    git("init")
    os.mkdir("tools")
    monkeypatch.chdir("tools")
    assert_patch_is_the_rewrite(run, {"train.py": b"OLD HELPER\n"}, "train.py")


def test_changes_above_the_working_folder_apply_at_the_root(run, here, monkeypatch):
    git("init")
    write({"tools/train.py": "OLD\nSHARED lib.py\n", "lib.py": "OLD\n"})
    monkeypatch.chdir("tools")
    result = run("diff", "train.py")
    assert f"The patch applies in {here}" in result.err
    git("apply", input=result.stdout, cwd=here)
    assert snapshot(here) == {"tools/train.py": b"NEW\nSHARED lib.py\n", "lib.py": b"NEW\n"}


def test_standard_output_is_only_the_patch(run):
    write({"train.py": "OLD BLOCK\n"})
    result = run("diff", ".")
    assert result.stdout == b""
    assert "train.py:1:5: " in result.err
