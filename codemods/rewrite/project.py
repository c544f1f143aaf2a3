"""Renders the edits of several programs, under names that the project leaves free."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count

from codemods.edits import Edit
from codemods.helpers import catalogue, closure
from codemods.options import Options
from codemods.plan import ProgramPlan
from codemods.rewrite.additions import NEW_AMP, OLD_AMP
from codemods.rewrite.apply import apply_edits, helper_module_bytes
from codemods.rewrite.homes import HELPER_MODULE, helper_homes
from codemods.rewrite.placeholders import plain_names
from codemods.rewrite.stars import starred_names
from codemods.source import Source

_HELPER = re.compile(r"@(\w+)")
_FRESH = re.compile(r"%([A-Za-z_]\w*)")


def render_plans(plans: list[ProgramPlan], files: Mapping[str, bytes], options: Options) -> dict[str, bytes]:
    edits: dict[Source, list[Edit]] = defaultdict(list)
    for plan in plans:
        for edit in plan.edits(options):
            edits[edit.source].append(edit)
    helpers = {source: _mentioned(_HELPER, found) & catalogue().keys() for source, found in edits.items()}
    homes = helper_homes(plans, helpers, files)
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
        changed[source.path] = apply_edits(
            source, found, names, home, _exported(source, plans), _starred(source, plans)
        )
    return {path: data for path, data in changed.items() if data != files.get(path)}


def _exported(source: Source, plans: list[ProgramPlan]) -> set[str]:
    """The names that other files may take from this one."""
    stem = posixpath.basename(source.path).removesuffix(".py").encode(errors="surrogateescape")
    taken = re.compile(rb"\b%b(?:\.(\w+)|\s+import\s+(\([^)]*|.*))" % re.escape(stem))
    found: set[bytes] = set()
    project = plans[0].program.project
    followed = (plan.program.trace.modules for plan in plans if source.path in plan.program.trace.modules)
    for path in project.dependants([source.path]).union(project.errors, *followed):
        data = project.files[path]
        for attribute, listed in taken.findall(data) if path != source.path and stem in data else ():
            found.update(re.findall(rb"\w+", data if listed.startswith(b"*") else attribute + listed))
    return {name.decode() for name in found}


def _starred(source: Source, plans: list[ProgramPlan]) -> set[str]:
    homes = {posixpath.dirname(each.program.entry.path) for each in plans if source.path in each.program.trace.modules}
    return {name for home in homes for name in starred_names(plans[0].program.project, source, home)}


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
        # Our variables may become attributes. Our helpers never do.
        words = plain_names(source.text) | (plain_names(source.text.replace(".", " ")) - needed)
        ours = {name for name, helper in catalogue().items() if helper.summary and helper.summary in source.text}
        if re.search(rf"\b{HELPER_MODULE}\w* import", source.text):
            ours = set(catalogue())
        taken |= words - ours
    return {
        name: next(each for each in (name if n == 1 else f"{name}{n}" for n in count(1)) if each not in taken)
        for name in wanted | needed
    }
