"""Migrates one shell or Slurm script."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping

from codemods import Finding, Options, ProgramReport
from ddpmigrate.codes import INDIRECT_LAUNCHER, LAUNCHER, finding
from ddpmigrate.launch.command import Edit, NotPlain, python_call, to_torchrun
from ddpmigrate.launch.shell import Command, commands
from ddpmigrate.suppression import is_suppressed

_STARTS_NOTHING = {"echo", "printf", "cp", "mv", "cat", "grep", "pkill", "pgrep", "git", "ls", "sed"}
_MAY_START_A_SCRIPT = re.compile(r"""python|^(\w+=|["']?\$|\S*\.py\b)""")
_ALREADY_DISTRIBUTED = re.compile(r"\btorchrun\b|torch\.distributed\.run\b")


def migrate_script(
    path: str, data: bytes, entries: Mapping[str, ProgramReport], sources: Collection[str], options: Options
) -> tuple[bytes, list[Finding]]:
    sbatch_options = " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", data.decode(errors="replace")))
    lines = data.decode(errors="replace").split("\n")
    edits: list[Edit] = []
    findings = []
    for command in commands(path, data):
        try:
            entry, found = _migrate_command(command, entries, sources, sbatch_options)
            code, message = LAUNCHER, f"{entry} needs torchrun once it is migrated"
            if not found:
                continue
        except NotPlain as reason:
            code, message, found = INDIRECT_LAUNCHER, f"this starts a migrated script, but {reason}", []
        start, end = command.words[0].start, command.words[-1].end
        first, last = data.count(b"\n", 0, start) + 1, data.count(b"\n", 0, end) + 1
        column = len(data[data.rfind(b"\n", 0, start) + 1 : start].decode("utf-8-sig", "replace")) + 1
        if options.reports(code.id) and not is_suppressed(code.id, lines, first, last):
            findings.append(finding(code, path, first, column, message, fixed=bool(found)))
            edits += found
    for start, end, text in sorted(edits, reverse=True):
        data = data[:start] + text.encode() + data[end:]
    return data, findings


def _migrate_command(
    command: Command, entries: Mapping[str, ProgramReport], sources: Collection[str], sbatch_options: str
) -> tuple[str, list[Edit]]:
    text = " ".join(word.text for word in command.words)
    if not text or command.words[0].text in _STARTS_NOTHING or _ALREADY_DISTRIBUTED.search(text):
        return "", []
    was_launched = "torch.distributed.launch" in text
    due = {file for file, program in entries.items() if was_launched or program.needs_torchrun}
    call = python_call(command.words) if command.parsed else None
    if call and call.script.literal:
        names = _module_files(call.script.literal) if call.is_module else [call.script.literal]
        meant = sorted(file for name in names for file in _files_meant(name, command.folders, sources))
        if due.isdisjoint(meant):
            return "", []
        if not due.issuperset(meant):
            raise NotPlain(f"it could mean any of {', '.join(meant)}")
        return meant[0], to_torchrun(call, sbatch_options)
    if _MAY_START_A_SCRIPT.search(text):
        names = re.findall(r"(?<![\w./-])[\w./-]+\.py\b", re.sub(r"\$\w+", "", text))
        names += (name for module in re.findall(r"\s-m\s+([\w.]+)", text) for name in _module_files(module))
        for file in (file for name in names for file in _files_meant(name, command.folders, sources) if file in due):
            raise NotPlain(f"not as a plain `python {file}`")
    return "", []


def _module_files(module: str) -> list[str]:
    stem = module.replace(".", "/")
    return [f"{stem}.py", f"{stem}/__main__.py"]


def _files_meant(name: str, folders: frozenset[str] | None, sources: Collection[str]) -> Iterator[str]:
    """The project's files that `name` may stand for: the one below the deepest of `folders` that has it."""
    if folders is None or name.startswith("/"):
        tail = "/" + re.sub(r"^(\.{0,2}/)+", "", posixpath.normpath(name))
        yield from (file for file in sources if f"/{file}".endswith(tail) or tail.endswith(f"/{file}"))
        return
    for folder in sorted(folders, key=lambda folder: -1 if folder == "." else folder.count("/"), reverse=True):
        if (file := posixpath.normpath(posixpath.join(folder, name))) in sources:
            yield file
            return
