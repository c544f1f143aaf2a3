"""The public functions: bad requests, and the verdict's formats."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from ddpmigrate.verify import Settings, UsageError, Verdict, plot, render, verify
from ddpmigrate.verify.project import locate
from ddpmigrate.verify.verdict import Step, difference, note

HERE = Path(__file__)
STEPS = [Step(number, 1.0, 1.0, math.inf if number == 12 else 0.0) for number in range(1, 31)]
FAILED = Verdict([note("n", "by the way"), difference("gradients", "off", "a.py:3", "Mend it.")], STEPS, ["all"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (Settings(world_size=1), "--world-size"),
        (Settings(device="tpu"), "--device"),
        (Settings(model="small"), "module:factory"),
        (Settings(python="no/such/python"), "not a program"),
        (Settings(python="true"), "could not run"),
        (Settings(setup=Path("absent.py")), "absent.py is not a file"),
    ],
)
def test_a_bad_request_is_explained(settings, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        verify(HERE, HERE, settings, tmp_path)


def test_an_interpreter_without_torch_is_inconclusive(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    verdict = verify(HERE, HERE, Settings(python="bare/bin/python"), tmp_path)
    assert (verdict.exit_code, verdict.findings[0].check) == (3, "environment")


@pytest.mark.parametrize(
    ("old", "new", "tops"),
    [("a/tools/t.py", "b/tools/t.py", ("a", "b")), ("t.py", "out/t.py", ("", "out")), ("a/t.py", "a/u.py", ("", ""))],
)
def test_where_each_script_starts(tmp_path, old, new, tops):
    assert [each.top for each in locate(Path(old), Path(new), tmp_path)] == [tmp_path / top for top in tops]


def test_a_verdict_that_compared_nothing_is_no_pass():
    assert Verdict([]).exit_code == 3


def test_text_and_markdown_show_the_worst_step_and_the_line():
    text, markdown = render(FAILED, "text"), render(FAILED, "markdown")
    assert "a.py:3: difference: off\n  Mend it." in text
    assert "| 12 | 1.000000 | 1.000000 | inf |" in markdown
    assert "| 13 |" not in markdown


def test_json_is_strict_and_has_every_step():
    document = json.loads(render(FAILED, "json"), parse_constant=pytest.fail)
    assert (document["verdict"], len(document["steps"]), document["findings"][0]["where"]) == (
        "different",
        30,
        "a.py:3",
    )


def test_plot(tmp_path):
    plot(FAILED, tmp_path / "losses.png")
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="cannot write"):
        plot(FAILED, tmp_path / "absent" / "losses.png")
