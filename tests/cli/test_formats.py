import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from ddpmigrate.codes import CODES
from ddpmigrate.report import rules, terminal
from tests.cli.support import REPOSITORY, example, write

pytestmark = pytest.mark.usefixtures("engine")

AWKWARD = "x = WARN [bold]100%[/] heads[0](y) {0} \x1b[2J\r::error::"


def test_text_shows_the_line_and_the_remedy(run):
    write({"train.py": "pass\n\té = WARN\n"})
    assert run("check", ".").out.splitlines() == [
        "train.py:2:6: RUN501 saw é = WARN",
        "    2 | \té = WARN",
        "      | \t    ^",
        "  warning: Mend it.",
        "",
    ]


@pytest.mark.parametrize("format", ["text", "json", "sarif", "github"])
def test_source_text_stays_text(run, format):
    write({"train.py": AWKWARD})
    result = run("check", ".", "--format", format)
    assert "[bold]100%" in result.out
    assert not {"\x1b", "\r"} & set(result.out + result.err)


def test_github(run):
    write({"a,b.py": "BLOCK 5%\nNOTE"})
    assert run("check", ".", "--format", "github").out.splitlines() == [
        "::error title=ddpmigrate (RUN501),file=a%2Cb.py,line=1,col=1::RUN501 saw BLOCK 5%25%0AMend it.",
        "::notice title=ddpmigrate (RUN501),file=a%2Cb.py,line=2,col=1::RUN501 saw NOTE%0AMend it.",
    ]


@pytest.fixture
def sarif(run):
    write({"my é.py": "\nBLOCK heads[0](y) {0}"})
    return json.loads(run("check", ".", "--format", "sarif").out)


def test_sarif(sarif):
    (only,) = sarif["runs"]
    assert [rule["id"] for rule in only["tool"]["driver"]["rules"]] == list(CODES)
    location = {"artifactLocation": {"uri": "my%20%C3%A9.py"}, "region": {"startLine": 2, "startColumn": 1}}
    assert only["results"] == [
        {
            "ruleId": "RUN501",
            "level": "error",
            "message": {"text": "saw BLOCK heads\\[0\\](y) {{0}}\nMend it."},
            "locations": [{"physicalLocation": location}],
        }
    ]


@pytest.mark.skipif("SARIF_SCHEMA" not in os.environ, reason="set SARIF_SCHEMA to the path of sarif-schema-2.1.0.json")
def test_sarif_against_its_schema(sarif):
    jsonschema.validate(sarif, json.loads(Path(os.environ["SARIF_SCHEMA"]).read_bytes()))


def test_a_terminal_gets_colour_but_no_markup(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    ours, theirs = pty.openpty()
    with open(theirs, "w") as stream, open(ours, "rb", buffering=0) as screen:
        terminal.show([[("[bold]x", "red")]], stream)
        assert screen.read(100).startswith(b"\x1b[31m[bold]x\x1b[0m")


def test_explain_takes_a_code_or_a_name(run):
    text = run("explain", "run501").out
    assert text == run("explain", "launcher-needs-torchrun").out
    assert text.index("Before:") < text.index("python train.py") < text.index("After:") < text.index("-- train.py")


def test_explain_lists_every_code(run):
    for argv in ([], ["--all"]):
        out = run("explain", *argv).out
        assert all(code in out for code in CODES)


def test_every_code_has_a_before_and_an_after():
    assert [code.id for code in CODES.values() if len(rules.example(code)) != 2] == []


def test_the_requirements_example_is_true(run):
    for text, is_found in zip(example("RUN505"), (True, False), strict=True):
        write({"train.py": "OLD", "requirements.txt": text})
        assert ("RUN505" in run("check", ".").out) == is_found


def test_the_launcher_examples_are_true(run):
    for code in ("RUN501", "RUN502"):
        before, after = example(code)
        write({"train.py": "OLD", "run.sh": after})
        assert "run.sh" not in run("check", ".").out
        write({"run.sh": before})
        assert f": {code} " in run("check", ".").out.partition("train.py:1:1")[0]
        run("rewrite", ".")
        assert Path("run.sh").read_text() == (after if code == "RUN501" else before)


def test_shell_completion():
    env = {"_DDPMIGRATE_COMPLETE": "complete_bash", "COMP_WORDS": "ddpmigrate explain RUN50", "COMP_CWORD": "2"}
    command = [sys.executable, "-m", "ddpmigrate"]
    result = subprocess.run(command, env={**env, "PYTHONPATH": str(REPOSITORY)}, capture_output=True, text=True)
    assert "RUN501" in result.stdout.split()
