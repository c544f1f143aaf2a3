"""A quick look at import lines, to decide what to read before anything is parsed."""

from __future__ import annotations

import re
from codecs import BOM_UTF8

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]{0,9999}\)|[^\n#]*)", re.MULTILINE)


def imported_paths(source: bytes) -> set[str]:
    """The dotted names that `source` may import; `from a import b` gives `a.b`. Relative ones start with a dot."""
    return {
        (package + b"." + name if package else name).decode("ascii")
        for package, names in _IMPORT.findall(source.removeprefix(BOM_UTF8))
        for name in re.findall(rb"[\w.]+|\*", re.sub(rb"\bas\s+\w+", b"", names))
    }
