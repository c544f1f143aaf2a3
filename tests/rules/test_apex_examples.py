import re
from importlib.resources import files

import pytest

from codemods.rules.apex_codes import CODES
from tests.rules.apex_support import migrate


@pytest.mark.parametrize("code", [code.id for code in CODES])
def test_the_first_program_has_the_finding_and_the_second_has_none(code):
    text = (files("codemods") / "examples" / f"{code}.md").read_text(encoding="utf-8")
    before, after = (
        {finding.code for finding in migrate({"train.py": block.encode()})[0].findings}
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    )
    assert code in before
    assert after == set()
