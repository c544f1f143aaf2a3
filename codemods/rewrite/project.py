"""Renders the edits of several programs: chooses free names, and a home for the helpers."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count

from codemods.edits import Edit
from codemods.helpers import catalogue, closure
from codemods.index.values import Frame
from codemods.options import Options
from codemods.plan import ProgramPlan
from codemods.rewrite.additions import NEW_AMP, OLD_AMP
from codemods.rewrite.apply import apply_edits, helper_module_bytes
from codemods.rewrite.placeholders import plain_names
from codemods.source import Source

HELPER_MODULE = "ddp_utils"
_HELPER = re.compile(r"@(\w+)")
_FRESH = re.compile(r"%([A-Za-z_]\w*)")


def render_plans(plans: list[ProgramPlan], files: Mapping[str, bytes], options: Options) -> dict[str, bytes]:
    edits: dict[Source, list[Edit]] = defaultdict(list)
    for plan in plans:
        for edit in plan.edits(options):
            edits[edit.source].append(edit)
    helpers = {source: _mentioned(_HELPER, found) & catalogue().keys() for source, found in edits.items()}
    homes = _homes(plans, helpers, files)
    changed = {}
    hosted: dict[str, set[str]] = defaultdict(set)
    for source, (path, _) in homes.items():
        hosted[path] |= helpers[source]
    # Copies in several folders have one name, and Python imports whichever it finds first.
    everything = set().union(*hosted.values())
    names = _free_names(edits, helpers)
    if (options.target_torch or (0, 0)) >= (2, 4):
        names[OLD_AMP] = NEW_AMP
    for path in hosted:
        existing = Source(path, files[path]) if path in files else None
        changed[path] = helper_module_bytes(sorted(everything), names, existing)
    for source, found in edits.items():
        home = homes[source][1] if source in homes else None
        changed[source.path] = apply_edits(source, found, names, home, _exported(source, files))
    return {path: data for path, data in changed.items() if data != files.get(path)}


def _exported(source: Source, files: Mapping[str, bytes]) -> set[str]:
    """The names that other files may take from this one."""
    stem = posixpath.basename(source.path).removesuffix(".py").encode(errors="surrogateescape")
    taken = re.compile(rb"\b%b(?:\.(\w+)|\s+import\s+(\([^)]*|.*))" % re.escape(stem))
    found: set[bytes] = set()
    for path, data in files.items():
        for attribute, listed in taken.findall(data) if path != source.path and stem in data else ():
            found.update(re.findall(rb"\w+", data if listed.startswith(b"*") else attribute + listed))
    return {name.decode() for name in found}


def _mentioned(placeholder: re.Pattern[str], edits: Iterable[Edit]) -> set[str]:
    codes = (getattr(edit, "code", "") + " " + getattr(edit, "header", "") for edit in edits)
    return {name for code in codes for name in placeholder.findall(code)}


def _free_names(edits: Mapping[Source, list[Edit]], helpers: Mapping[Source, set[str]]) -> dict[str, str]:
    wanted = {name for found in edits.values() for name in _mentioned(_FRESH, found)}
    needed = set(closure(set().union(*helpers.values())))
    taken: set[str] = set()
    for source in edits:
        if not any(name in source.text for name in wanted | needed):
            continue
        words = plain_names(source.text.replace(".", " "))
        ours = {name for name, helper in catalogue().items() if helper.summary and helper.summary in source.text}
        if re.search(rf"\b{HELPER_MODULE}\w* import", source.text):
            ours = set(catalogue())
        taken |= words - ours
    return {
        name: next(each for each in (name if n == 1 else f"{name}{n}" for n in count(1)) if each not in taken)
        for name in wanted | needed
    }


def _homes(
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
