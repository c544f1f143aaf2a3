"""The closed set of edits that a rule can ask for.

Edits point at nodes of the original `ast` tree, so no rule sees another's output. Their `code` is
Python with three kinds of placeholder:

- `$it` is the edited node, and `$name` is `parts[name]`, a node of the same file. Both keep their
  own spelling and the other edits made inside them, and gain parentheses where they need them.
- `@torch.cuda.amp.autocast` is a library name, spelled as the file already imports it, or imported
  now. `@per_rank`, with no dot, is a helper from `codemods/helpers/`.
- `%scaler` is a variable or attribute that we introduce. It gets a name that the project leaves free.

String literals in `code` take the file's own quote style. Equal edits count once.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import TypeAlias

from codemods.source import Source

_HELPER = re.compile(r"@(\w+)\b(?!\.)")

Parts: TypeAlias = tuple[tuple[str, ast.expr], ...]


def parts(**nodes: ast.expr) -> Parts:
    return tuple(nodes.items())


@dataclass(frozen=True)
class _Edit:
    source: Source
    parts: Parts = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Replace(_Edit):
    """Replace an expression. Several that use `$it` nest, the first innermost; two that do not, conflict."""

    node: ast.expr
    code: str


@dataclass(frozen=True)
class SetArgument(_Edit):
    """Set the argument at `position` if the call has one there, else the keyword `name`. `$it` is its old value."""

    node: ast.Call
    name: str
    code: str
    position: int | None = None


@dataclass(frozen=True)
class DropArgument(_Edit):
    """Remove the argument whose value is `argument`."""

    node: ast.Call
    argument: ast.expr


@dataclass(frozen=True)
class AddParameter(_Edit):
    """Give a function one more required parameter: the last positional one if it can be, else keyword-only."""

    node: ast.FunctionDef
    code: str


@dataclass(frozen=True)
class Decorate(_Edit):
    """Give a function one more decorator, the innermost. `code` is an expression."""

    node: ast.FunctionDef
    code: str


@dataclass(frozen=True)
class Insert(_Edit):
    """Add statements beside one, outside any `Enclose` that starts or ends there. Lower `order` comes first."""

    node: ast.stmt
    code: str
    after: bool = False
    order: int = 0


@dataclass(frozen=True)
class ReplaceStatement(_Edit):
    """Replace a statement by any number of others. Empty `code` removes it."""

    node: ast.stmt
    code: str


@dataclass(frozen=True)
class Enclose(_Edit):
    """Put the statements from `node` to `last` of one block under `header`, such as `if x:`.

    Neighbours with the same header become one block.
    """

    node: ast.stmt
    last: ast.stmt
    header: str


@dataclass(frozen=True)
class KeepBlock(_Edit):
    """Replace an `if`, `with` or `try` by the statements of its `body` or `orelse`, which may be none.

    The `body` of a `try` is followed by its `else` and `finally`.
    """

    node: ast.stmt
    block: str = "body"


@dataclass(frozen=True)
class DropImport(_Edit):
    """Remove one name from an import statement. Imports that other edits orphan go without being asked."""

    node: ast.Import | ast.ImportFrom
    alias: ast.alias


@dataclass(frozen=True)
class Comment(_Edit):
    """Put a comment line above a statement. `text` has no `#`."""

    node: ast.stmt
    text: str


@dataclass(frozen=True)
class Respell(_Edit):
    """Write the file as `Source` read it, with `non_blocking=` for `async=`. Any other edit implies this."""


Edit: TypeAlias = (
    Replace
    | SetArgument
    | DropArgument
    | AddParameter
    | Decorate
    | Insert
    | ReplaceStatement
    | Enclose
    | KeepBlock
    | DropImport
    | Comment
    | Respell
)


def helpers_in(edit: Edit) -> list[str]:
    """The names of the helpers that its code calls for."""
    return _HELPER.findall(edit.header if type(edit) is Enclose else getattr(edit, "code", ""))
