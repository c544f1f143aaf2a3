"""One call that touches a file, and whether two of them may mean the same one."""

from __future__ import annotations

import ast
import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from codemods.blocks import statements
from codemods.index.texts import matching, patterns
from codemods.index.values import (
    Const,
    Lib,
    Op,
    Place,
    Value,
    all_origins,
    constant,
    is_op,
    members,
    options,
    origins,
    reached,
)
from codemods.model import file_calls as calls
from codemods.model.shares import operand_node
from codemods.model.tensor_ops import CLOCKS

_JOINS = ("os.path.join", "pathlib.Path", "builtins.str", "/", "+", "%", "format", ".format", ".joinpath")
_EXITS = (ast.Return, ast.Break, ast.Continue)


@dataclass(eq=False, frozen=True)
class Access:
    """`written` is the path's node in the call."""

    op: Op
    path: Value | None
    written: ast.expr | None

    @property
    def node(self) -> ast.AST:
        return self.op.node

    @property
    def place(self) -> Place:
        return self.op.place

    @property
    def ends_with_statement(self) -> bool:
        """Whether the file is done with when the statement is, and the next statement is sure to follow."""
        statement = self.place.statement
        stays_open = self.op.name in calls.OPENS and getattr(statement, "value", None) is self.node
        return not stays_open and not any(isinstance(each, _EXITS) for each in statements([statement]))

    @property
    def can_be_redirected(self) -> bool:
        """Whether the other ranks can open another path. Not if they read what the file held before."""
        updating = [mode for mode in _modes(self.op) if "+" in mode]
        reads_back = any("r" in mode or ("a" in mode and self.place.source.has_word("seek")) for mode in updating)
        return self.written is not None and not reads_back

    @property
    def needs_real_file(self) -> bool:
        """A stream's `flush` is called by Python and not by the program, so the whole source file is asked."""
        is_special = any(letter in mode for mode in _modes(self.op) for letter in "x+") or "O_EXCL" in _flags(self.op)
        is_asked = "name" in self.op.slots or any(map(self.place.source.has_word, calls.NEED_A_REAL_FILE))
        return is_special or is_asked or self.op.name in calls.ROTATING_LOGS

    @cached_property
    def pieces(self) -> set[object]:
        """The texts and options that the path is made of."""
        found = list(origins(*options(self.path), ends=("attr", "item", "count", "each", "call", "output")))
        texts = [each.value for each in found if type(each) is Const and isinstance(each.value, str)]
        words = [word for text in texts for word in text.split()] if self.op.name in calls.SHELLS else texts
        names = {_file_name(word) for word in words if len(word) > 2}
        return names | {each for each in found if is_op(each, "attr", "item", *CLOCKS)}

    @cached_property
    def names(self) -> set[str]:
        """What the file may be called, with `*` for parts that only a run knows. A suffix alone says too little."""
        lasts = (each for each in reached(options(self.path), _end_of) if not _end_of(each))
        spelled = (_file_name(name) for each in lasts for name in patterns(each))
        return {name for name in spelled if re.search("[^*._-]", posixpath.splitext(name)[0])}

    @cached_property
    def renamed_paths(self) -> set[Value]:
        """Those that this one is made from by a change of name or suffix."""
        return {op.args[0] for op in made_from(self) if type(op) is Op and op.name in (".replace", ".with_suffix")}

    @cached_property
    def folders(self) -> set[object]:
        """The `spelling` of each folder that the path is seen to start with."""
        starts = reached(options(self.path), _start_of)
        texts = (each.value for each in starts if type(each) is Const and isinstance(each.value, str))
        named = {posixpath.dirname(re.split("[{%]", text)[0]) for text in texts}
        return {*map(spelling, starts), *named} - {spelling(self.path), "", ".", "..", "/"}


def is_built_path(value: Value) -> bool:
    return is_op(value, *_JOINS)


def _start_of(path: Value) -> list[Value]:
    if type(path) is not Op or path.name not in _JOINS or not path.args:
        return []
    template = constant(path.args[0]) if path.name in ("%", ".format") else None
    is_open = template is not None and str(template.value).startswith(("%s", "{}", "{0}")) and len(path.args) > 1
    return members(path.args[1:2], depth=1)[:2] if is_open else options(path.args[0])


def _end_of(path: Value) -> list[Value]:
    is_joined = is_op(path, "os.path.join", "pathlib.Path", "builtins.str", "/", ".joinpath")
    return options(path.args[-1]) if type(path) is Op and is_joined and path.args else []


def spelling(path: Value | None) -> object:
    """Equal for two mentions of one path."""
    while type(path) is Op and path.name in ("builtins.str", "pathlib.Path") and len(path.args) == 1:
        path = path.args[0]
    return posixpath.normpath(path.value) if type(path) is Const and type(path.value) is str else path


def _file_name(path: str) -> str:
    """One file has many spellings, and numpy adds its own suffix."""
    return posixpath.basename(path.rstrip("/")).removesuffix(".npy").removesuffix(".npz") or path


def is_same_text(one: object, other: object) -> bool:
    spellings = {posixpath.normpath(str(each)).removesuffix(".npy").removesuffix(".npz") for each in (one, other)}
    return len(spellings) == 1


def access_of(op: Op, position: int = 0, keyword: str = "") -> Access:
    if op.kwargs and position >= len(op.args) and keyword not in op.kwargs:
        keyword = next(filter(op.kwargs.__contains__, calls.PATH_KEYWORDS), keyword)
    at: int | str = position if position < len(op.args) else keyword
    return Access(op, op.argument(position, keyword), operand_node(op, at))


def overlap(one: Access, other: Access) -> bool:
    return one.path is other.path or not one.pieces.isdisjoint(other.pieces) or have_one_name(one, other)


def have_one_name(one: Access, other: Access) -> bool:
    return bool(matching(one.names, [*other.names]) or matching(other.names, [*one.names]))


def allows_existing(folder: Access) -> bool:
    op = folder.op
    exist_ok = op.kwargs.get("exist_ok") or (op.argument(2) if op.name == "os.makedirs" else None)
    return bool(getattr(constant(exist_ok), "value", False))


def made_from(access: Access) -> set[Value]:
    return all_origins(options(access.path), ends=("call", "output", "count"))


def opens_for_writing(op: Op) -> bool:
    if op.name == "os.open":
        return not _flags(op).isdisjoint(("O_WRONLY", "O_RDWR"))
    return any(set(mode) <= set("rwaxbt+*") and set(mode) & set("wax+") for mode in _modes(op))


def _modes(op: Op) -> list[str]:
    """All that it may be opened with. `*` stands for letters that only a run can tell."""
    given = options(op.argument(1, "mode")) if op.name in calls.OPENS else ()
    return [mode for each in given for mode in patterns(each)]


def _flags(op: Op) -> set[str]:
    given = origins(*options(op.argument(1, "flags"))) if op.name == "os.open" else ()
    return {each.name.removeprefix("os.") for each in given if type(each) is Lib}


def mode_of(op: Op) -> str:
    """How a file is opened, if that is written out."""
    mode = constant(op.argument(1, "mode")) if op.name in calls.OPENS else None
    return str(mode.value) if mode else ""


def is_text(op: Op) -> bool:
    mode = mode_of(op)
    return op.name in calls.LOG_FILES or (bool(mode) and op.name not in calls.COMPRESSED and "b" not in mode)
