"""`explain` and the rules page. Both are Markdown, made from the codes and their examples."""

from __future__ import annotations

import difflib
import re
import textwrap
from importlib.resources import files

from codemods import Code
from ddpmigrate.codes import CODES
from ddpmigrate.errors import Refusal

_FENCED = re.compile(r"^```\w+\n.*?^```$", re.MULTILINE | re.DOTALL)


def find_code(name: str) -> Code:
    for code in CODES.values():
        if name.lower() in (code.id.lower(), code.name):
            return code
    raise Refusal(f"there is no code {name!r}. `ddpmigrate explain` lists them all")


def example(code: Code) -> list[str]:
    """The fenced blocks of `examples/<ID>.md`: before, then after."""
    candidates = (files(package) / "examples" / f"{code.id}.md" for package in ("codemods", "ddpmigrate"))
    return [block for file in candidates if file.is_file() for block in _FENCED.findall(file.read_text("utf-8"))]


def explain(code: Code, is_brief: bool = False) -> str:
    parts = [f"## {code.id} {code.name}", f"Severity: {code.severity}", _wrap(code.why)]
    parts.append(_wrap(f"What to do: {code.remedy}"))
    blocks = example(code)
    if is_brief and blocks:
        parts.append(_difference(*blocks))
    else:
        for title, block in zip(("Before:", "After:"), blocks, strict=False):
            parts += title, block
    return "\n\n".join(parts) + "\n"


def code_table() -> str:
    rows = (f"| {code.id} | {code.name} | {code.severity} |\n" for code in CODES.values())
    return "| Code | Name | Severity |\n|---|---|---|\n" + "".join(rows)


def rules_page() -> str:
    intro = (
        "# Rules\n\nThis page is made by `ddpmigrate explain --all > docs/rules.md`.\n"
        "`ddpmigrate explain CODE` shows each example in full.\n"
    )
    return "\n".join([intro, code_table(), *(explain(code, is_brief=True) for code in CODES.values())])


def _difference(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines()[1:-1], after.splitlines()[1:-1], n=0, lineterm="")
    telling = (line for line in list(lines)[2:] if not re.fullmatch(r"@@.*|.\s*|.(import|from (?!apex)).*", line))
    return "\n".join(["```diff", *telling, "```"])


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
