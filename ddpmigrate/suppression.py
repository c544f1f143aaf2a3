"""`# ddpmigrate: ignore[CODE]` in the files that the engine does not read."""

from __future__ import annotations

import re
from collections.abc import Sequence

from codemods.findings import SUPPRESSION


def is_suppressed(code: str, lines: Sequence[str], first: int, last: int) -> bool:
    """By a comment on lines `first` to `last`, or alone above them: a continued shell line cannot hold one."""
    above = [line for line in lines[max(first - 2, 0) : first - 1] if line.lstrip().startswith("#")]
    lists = SUPPRESSION.findall("\n".join([*above, *lines[first - 1 : last]]))
    return any(code in re.findall(r"\w+", codes) for codes in lists)
