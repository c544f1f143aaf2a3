"""Where each script starts, and the little that has to be known of its source before it runs."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

MOST_FILES = 3000
LIBRARIES = ("torchvision",)  # loaded once for all runs, and given stand-ins for their data


@dataclass(frozen=True)
class Project:
    script: Path
    top: Path

    @cached_property
    def _sources(self) -> list[bytes]:
        sources = [self.script.read_bytes()]
        for folder, folders, names in os.walk(self.top if self.script.is_relative_to(self.top) else self.script.parent):
            if "pyvenv.cfg" in names or "conda-meta" in folders:
                folders.clear()
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths = (Path(folder, name) for name in names if name.endswith(".py"))
            sources += [path.read_bytes() for path in paths if path.is_file() and os.access(path, os.R_OK)]
            if len(sources) > MOST_FILES:
                break
        return sources

    def mentions(self, word: str) -> bool:
        return any(word.encode() in source for source in self._sources)


def locate(old: Path, new: Path, cwd: Path) -> tuple[Project, Project]:
    """The same path in two trees starts from the top of each. Any other pair starts from the working folder."""
    cwd = cwd.resolve()
    old, new = ((cwd / path).parent.resolve() / path.name for path in (old, new))
    old_top, new_top = old, new
    while old != new and old_top.name == new_top.name:
        old_top, new_top = old_top.parent, new_top.parent
    if old_top == old:
        old_top = new_top = cwd
    elif cwd.is_relative_to(old_top) and old.is_relative_to(cwd):  # the trees' tops have the same name
        old_top, new_top = cwd, new_top / cwd.relative_to(old_top)
    return Project(old, old_top), Project(new, new_top)
