"""What `explain` and the rules page show is true. The AMP examples have a test of their own."""

from pathlib import Path

import pytest

from codemods import CODES
from codemods.index import memory
from ddpmigrate.report.rules import example, rules_page
from tests.support import assert_sound, example_project, migrate

IDS = [code for code in CODES if not code.startswith("AMP")]


def test_every_code_has_a_before_and_an_after():
    assert [code.id for code in CODES.values() if len(example(code)) != 2] == []


@pytest.mark.parametrize("code", IDS)
def test_the_first_program_has_the_finding_and_the_second_has_not(code, monkeypatch):
    monkeypatch.setattr(memory, "MAX_STEPS", 20_000)  # the real limit takes seconds to reach
    before, after = (migrate(example_project(block)) for block in example(CODES[code]))
    assert code in before.codes
    assert code not in after.codes
    assert not after.blockers
    if code.startswith("DDP3"):
        assert {each.code for each in before.findings if each.severity != "note"} <= {code}
        assert {each.severity for each in after.findings} <= {"note"}
        assert_sound(before)


def test_the_rules_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text(encoding="utf-8") == rules_page(), "run: ddpmigrate explain --all > docs/rules.md"
