"""Which file of a project an import means."""

from __future__ import annotations

import ast
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import filterfalse
from typing import NamedTuple

from codemods.blocks import statements
from codemods.index.names import KNOWN_LIBRARIES
from codemods.index.syntax import argument_node
from codemods.index.texts import ANYTHING
from codemods.source import Source

_DOTTED_START = re.compile(r"(\w+(?:\.\w+)*)\.(\w*)")
_DOTTED_END = re.compile(r"(?:^|%s|\})\w*\.(\w+(?:\.\w+)*)$")
_TWO_NAMES = re.compile(r"""\}\.\{|%s\.%s|\+\s*["']\.["']\s*\+""")  # both computed, as in "jobs.{}.{}"


@dataclass(frozen=True)
class ComputedImports:
    """What a file may give to `import_module`: packages, each with how a name in it starts, and what may follow one."""

    starts: list[tuple[str, str]]
    ends: list[str]


class Addition(NamedTuple):
    """A folder for `sys.path`. `is_first`: it goes before the script's own."""

    folder: str
    is_first: bool


@dataclass(frozen=True)
class Located:
    """`file` is None for a folder with no `__init__.py`. `root` is the folder on `sys.path`."""

    file: str | None
    folder: str | None
    root: str


class Locator:
    def __init__(self, files: Collection[str]) -> None:
        self.files = files
        self._folders: set[str] = set()
        # For a name and a folder, the folders in or below that one which hold a module or a folder of the name.
        self._roots_of: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._names_in: dict[str, set[str]] = defaultdict(set)
        self._added: dict[str, list[str]] = defaultdict(list)  # by a file, and by all the files of a folder
        self._put_first: dict[str, list[str]] = defaultdict(list)  # by the files of a folder
        for path in files:
            self._register(path.removesuffix(".py"))

    def note_additions(self, path: str, additions: Iterable[Addition]) -> None:
        """Each is a folder below the file's own, or below one of those above that."""
        home = posixpath.dirname(path)
        for addition, is_first in additions:
            folders = (posixpath.join(folder, addition) for folder in _upwards(home))
            if found := next(filter(self._folders.__contains__, folders), None):
                self._added[path].append(found)
                self._added[home].append(found)
                self._put_first[home] += [found] * is_first

    def _register(self, stem: str) -> None:
        root, name = posixpath.split(stem)
        self._names_in[root].add(name)
        for folder in _upwards(root):
            self._roots_of[name][folder].add(root)
        if root and root not in self._folders:
            self._folders.add(root)
            self._register(root)

    def inside(self, folder: str, name: str, root: str) -> Located | None:
        stem = posixpath.join(folder, name)
        if f"{stem}/__init__.py" in self.files:
            return Located(f"{stem}/__init__.py", stem, root)
        if f"{stem}.py" in self.files:
            return Located(f"{stem}.py", None, root)
        return Located(None, stem, root) if stem in self._folders else None

    def modules_in(self, folder: str) -> dict[str, Located]:
        """The modules, packages and folders of modules in a folder."""
        found = ((name, self.inside(folder, name, "")) for name in sorted(self._names_in[folder] - {"__init__"}))
        return {name: each for name, each in found if each}

    def below(self, package: Located, dotted: str) -> Iterator[Located]:
        """Each step from a package to `dotted`, as far as that leads. `*` leads to all that the package holds."""
        if dotted == ANYTHING and package.folder is not None:
            yield from self.modules_in(package.folder).values()
        for name in dotted.split("."):
            if package.folder is None or (inner := self.inside(package.folder, name, package.root)) is None:
                return
            yield (package := inner)

    def locate(self, dotted: str, level: int, importer: str, home: str) -> list[Located] | None:
        """Each package on the way to a module, and the module. `home` is the entry script's folder."""
        first = dotted.partition(".")[0]
        if not level and first not in self._roots_of:
            return None
        if level:
            folder = importer
            for _ in range(level):
                folder = posixpath.dirname(folder)
            init = posixpath.join(folder, "__init__.py")
            start = Located(init if init in self.files else None, folder, home)
            return self._descend(start, dotted.split(".") if dotted else [])
        if first in KNOWN_LIBRARIES or first in sys.builtin_module_names:
            return None
        for root in self._search_path(first, importer, home):
            if chain := self._from_root(root, dotted):
                return chain
        return None

    def twin(self, found: list[Located], dotted: str, importer: str, home: str) -> Located | None:
        """Another module that an absolute import may mean just as well as the one that we found."""
        first = dotted.partition(".")[0]
        root = found[0].root
        shadows = (self._from_root(each, dotted) for each in self._put_first.get(home, ()) if root == home != each)
        if (shadow := next(filter(None, shadows), None)) and shadow[-1].file:
            return shadow[-1]
        above = _upwards(home)
        is_sure = root in (*above, posixpath.dirname(importer), *self._added.get(home, ()))
        if is_sure or root in self._added.get(importer, ()) or not found[-1].file:
            return None
        around = next(folder for folder in _upwards(root) if folder in above)
        for other in sorted(self._roots_of[first][around] - {root}):
            if other.count("/") == root.count("/") and (chain := self._from_root(other, dotted)) and chain[-1].file:
                return chain[-1]
        return None

    def _search_path(self, name: str, importer: str, home: str) -> Iterator[str]:
        """Scripts extend `sys.path` in too many ways to follow. Past the folders that they name, the nearest one wins.

        A package is seldom on the path. It comes after its neighbours and the folders above the script. A package
        inside a distant one is that one's own copy of a library.
        """
        below = self._roots_of[name]
        above = [folder for folder in _upwards(home) if folder in below.get(folder, ())]
        if home in above:
            yield home
        if name in sys.stdlib_module_names:
            return
        yield from (*self._added.get(importer, ()), *self._added.get(home, ()))

        def distance(root: str) -> tuple[bool, int, int, str]:
            is_package = posixpath.join(root, "__init__.py") in self.files and root != posixpath.dirname(importer)
            return is_package, -len(root if root in above else folder), root.count("/"), root

        def is_vendored(root: str) -> bool:
            is_apart = root not in (*above, *_upwards(importer)) and posixpath.dirname(root) != folder
            return is_apart and all(f"{each}/__init__.py" in self.files for each in (root, f"{root}/{name}"))

        for folder in _upwards(home):
            roots = {*below[folder], *above} if folder in below else ()
            yield from sorted(filterfalse(is_vendored, roots), key=distance)

    def _from_root(self, root: str, dotted: str) -> list[Located] | None:
        first, *rest = dotted.split(".")
        top = self.inside(root, first, root)
        return self._descend(top, rest) if top else None

    def _descend(self, start: Located, names: list[str]) -> list[Located] | None:
        chain = [start]
        for name in names:
            folder = chain[-1].folder
            if folder is None or (found := self.inside(folder, name, start.root)) is None:
                return None
            chain.append(found)
        return chain


def path_additions(source: Source) -> list[Addition]:
    """The folders that a file puts on `sys.path` by name: `lib` for `os.path.join(here, "..", "lib")`."""
    found = []
    for statement in statements(source.tree.body) if "sys.path" in source.text else ():
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path"), "append" | "insert"), args)):
                texts = (each for arg in args for each in ast.walk(arg) if isinstance(each, ast.Constant))
                pieces = [each.value for each in sorted(texts, key=lambda each: (each.lineno, each.col_offset))]
                names = (name for piece in pieces if isinstance(piece, str) for name in piece.split("/"))
                is_first = len(args) == 2 and getattr(args[0], "value", None) == 0
                found.append(Addition("/".join(name for name in names if name.strip(".")), is_first))
    return [each for each in found if each.folder]


def imports_by_name(source: Source) -> ComputedImports:
    nodes = source.parents if "import_module" in source.text else ()
    texts = [node.value for node in nodes if type(node) is ast.Constant and isinstance(node.value, str)]
    starts = [(found[1], found[2]) for found in map(_DOTTED_START.match, texts) if found]
    calls = (node for node in nodes if type(node) is ast.Call and ast.unparse(node.func).endswith("import_module"))
    packages = (argument_node(call, 1, "package") for call in calls)
    starts += [(str(each.value), "") for each in packages if type(each) is ast.Constant and each.value]
    ends = [found[1] for found in map(_DOTTED_END.search, texts) if found]
    return ComputedImports(starts, [*ends, ANYTHING] if nodes and _TWO_NAMES.search(source.text) else ends)


def _upwards(folder: str) -> list[str]:
    """The folder, and each one above it up to the root, which is ''."""
    parts = folder.split("/") if folder else []
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]
