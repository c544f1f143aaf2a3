"""Chooses where the helpers live: in the script, or in a module that several files import."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from itertools import count

from codemods.helpers import catalogue
from codemods.index.values import Frame
from codemods.plan import ProgramPlan
from codemods.source import Source

HELPER_MODULE = "ddp_utils"


def helper_homes(
    plans: list[ProgramPlan], helpers: Mapping[Source, set[str]], files: Mapping[str, bytes]
) -> dict[Source, tuple[str, str]]:
    """For each file that imports helpers, the file that holds them and its name in an import.

    A script keeps its helpers when it is the only file of the project that needs any.
    """
    needy = [source for source, used in helpers.items() if used]
    homes: dict[Source, tuple[str, str]] = {}
    for plan in plans:
        trace = plan.program.trace
        own = [source for source in needy if source.path in trace.modules]
        neighbours = [
            source for source in needy if posixpath.dirname(source.path) == posixpath.dirname(trace.entry.path)
        ]
        has_module = any(_is_ours(frame) for frame in trace.modules.values())
        if len({*own, *neighbours}) < 2 and not has_module:
            continue
        for source in own:
            folder, dots = _import_root(source, plan, files)
            stem = next(each for each in _module_names() if _is_usable(posixpath.join(folder, f"{each}.py"), files))
            homes.setdefault(source, (posixpath.join(folder, f"{stem}.py"), dots + stem))
    return homes


def _import_root(source: Source, plan: ProgramPlan, files: Mapping[str, bytes]) -> tuple[str, str]:
    """A folder that `source` can import from, and the dots that the import needs."""
    trace = plan.program.trace
    home = posixpath.dirname(trace.entry.path)
    package = home
    while posixpath.join(posixpath.dirname(package), "__init__.py") in files and posixpath.dirname(package):
        package = posixpath.dirname(package)
    # An entry with relative imports is run with `-m`, which leaves its own folder off the path.
    if re.search(r"^from \.", trace.entry.text, re.MULTILINE) and source.path.startswith(f"{package}/"):
        return package, "." * source.path.removeprefix(package).count("/")
    # A file that imports its own package by name is used as part of that package.
    name = posixpath.basename(package)
    is_in_package = posixpath.join(package, "__init__.py") in files and source.path.startswith(f"{package}/")
    inside = (frame.source for path, frame in trace.modules.items() if path.startswith(f"{package}/"))
    if is_in_package and any(re.search(rf"^from {re.escape(name)}\.", each.text, re.MULTILINE) for each in inside):
        return package, f"{name}."
    # Other folders' scripts may import a library too, so its helpers go where it is imported from.
    edited = {edit.source.path for edit in plan.wanted}
    roots = {
        path: root
        for path, root in trace.roots.items()
        if path in edited and posixpath.join(root, "__init__.py") not in files
    }
    elsewhere = set(roots.values()) - {home}
    return elsewhere.pop() if len(elsewhere) == 1 and source.path not in roots else roots.get(source.path, home), ""


def _module_names() -> Iterable[str]:
    return (HELPER_MODULE if n == 1 else f"{HELPER_MODULE}{n}" for n in count(1))


def _holds_helpers(text: str) -> bool:
    return any(helper.summary and helper.summary in text for helper in catalogue().values())


def _is_ours(frame: Frame) -> bool:
    return posixpath.basename(frame.source.path).startswith(HELPER_MODULE) and _holds_helpers(frame.source.text)


def _is_usable(path: str, files: Mapping[str, bytes]) -> bool:
    return path not in files or _holds_helpers(files[path].decode("latin-1"))
