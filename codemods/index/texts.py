"""What a name that the program puts together as it runs can be."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import product

from codemods.index.values import Choice, Const, Op, Value, is_unsettled, options

ANYTHING = "*"
_MAX_PATTERNS, _MAX_DEPTH = 20, 8
_STARS = re.compile(r"\*\*+")
_FIELDS = {"%": re.compile(r"%(\(\w+\))?[^a-zA-Z]*[a-zA-Z]"), ".format": re.compile(r"\{[^}]*\}")}


def patterns(text: Value, depth: int = 0) -> list[str]:
    """With `*` for each part that only a run can tell: `models.*_model`."""
    found = [ANYTHING]
    if type(text) is Const and isinstance(text.value, str):
        found = [text.value]
    elif depth < _MAX_DEPTH and type(text) is Choice and not is_unsettled(text):
        found = [pattern for each in options(text) for pattern in patterns(each, depth + 1)]
    elif depth < _MAX_DEPTH and type(text) is Op and text.name in ("+", "format"):
        found = [""]
        for part in text.args:
            found = _few(map("".join, product(found, patterns(part, depth + 1))))
    elif depth < _MAX_DEPTH and type(text) is Op and text.name in _FIELDS:
        found = [_FIELDS[text.name].sub(ANYTHING, each) for each in patterns(text.args[0], depth + 1)]
    return _few(found)


def _few(found: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(_STARS.sub(ANYTHING, each) for each in found))
    return distinct if len(distinct) <= _MAX_PATTERNS and ANYTHING not in distinct else [ANYTHING]


def matching(names: Iterable[object], spelled: Sequence[str]) -> list[str]:
    fits = _any_of(*spelled).match
    return [name for name in names if isinstance(name, str) and fits(name)] if spelled else []


@lru_cache(maxsize=4096)
def _any_of(*spelled: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, spelled)))
