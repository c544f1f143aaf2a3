import pytest

from codemods.rules.apex_codes import CODES
from ddpmigrate.report.rules import example
from tests.rules.apex_support import migrate
from tests.support import example_project


def codes_in(block):
    files = {path: text.encode() for path, text in example_project(block).items()}
    return {finding.code for finding in migrate(files)[0].findings}


@pytest.mark.parametrize("code", CODES, ids=lambda code: code.id)
def test_the_first_program_has_the_finding_and_the_second_has_none(code):
    before, after = map(codes_in, example(code))
    assert code.id in before
    assert after == set()
