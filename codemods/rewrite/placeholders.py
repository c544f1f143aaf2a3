"""The text of an edit's code: its placeholders and its string literals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

_LITERAL = r"""(?P<prefix>\b[rRbBfFuU]{1,2})?(?P<quote>'''|\"\"\"|'|")(?P<body>(?:\\.|[^\\])*?)(?P=quote)"""
_COMMENT = r"\#[^\n]*"
_PLACEHOLDER = r"(?<![\w)\]])(?P<placeholder>[$%][^\W\d]\w*|@[^\W\d]\w*(?:\.[^\W\d]\w*)*)"
_TEXT = re.compile(f"{_COMMENT}|{_LITERAL}", re.DOTALL)
_TOKEN = re.compile(f"{_COMMENT}|{_LITERAL}|{_PLACEHOLDER}", re.DOTALL)
_FIELD = re.compile(r"\{[^{}]*\}")


def fill(code: str, spell: Callable[[str], str]) -> str:
    """Replace each placeholder, such as `$it`, by `spell` of it. Of literals, only f-string fields are read."""

    def token(match: re.Match[str]) -> str:
        if match["placeholder"]:
            return spell(match["placeholder"])
        if "f" in (match["prefix"] or "").lower():
            return _FIELD.sub(lambda field: fill(field[0], spell), match[0])
        return match[0]

    return _TOKEN.sub(token, code)


def placeholders(code: str) -> list[str]:
    found: list[str] = []

    def record(placeholder: str) -> str:
        found.append(placeholder)
        return placeholder

    fill(code, record)
    return found


def plain_names(code: str) -> set[str]:
    """The variables that `code` may read without a placeholder."""
    return set(re.findall(r"(?<![.\w])[^\W\d]\w*", _TEXT.sub("", fill(code, lambda _: "0"))))


def usual_quote(text: str) -> str:
    quotes = Counter(match["quote"] for match in _TEXT.finditer(text))
    return "'" if quotes["'"] > quotes['"'] else '"'


def requote(code: str, quote: str) -> str:
    """Give `quote` to the one-line literals that need no escape for it."""

    def literal(match: re.Match[str]) -> str:
        if match["quote"] not in ("'", '"') or quote in match["body"]:
            return match[0]
        return f"{match['prefix'] or ''}{quote}{match['body']}{quote}"

    return _TEXT.sub(literal, code)
