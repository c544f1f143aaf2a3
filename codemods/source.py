"""One file of the project: its bytes, its text and its syntax tree."""

from __future__ import annotations

import ast
import importlib.util
import io
import re
import tokenize
import warnings
from functools import cached_property

from codemods.blocks import statements

MAX_BYTES = 5_000_000
# `async` became a keyword in Python 3.7; torch had renamed the argument in 0.4.
_ASYNC_ARGUMENT = re.compile(r"(\.(?:cuda|to|copy_|type)\((?:[^()]|\([^()]*\))*?)\basync(\s*=)")


class _Children(dict[type[ast.AST], list[str]]):
    """The fields of each kind of node that can hold others, but for operators and contexts."""

    def __missing__(self, kind: type[ast.AST]) -> list[str]:
        leaves = kind._fields if kind is ast.Constant else ("ctx", "op", "ops", "id", "attr", "arg", "type_comment")
        return self.setdefault(kind, [name for name in kind._fields if name not in leaves])


_CHILDREN = _Children()


def _parents_below(root: ast.AST) -> dict[ast.AST, ast.AST]:
    """In the order of `ast.walk`, which takes three times as long."""
    found: dict[ast.AST, ast.AST] = {}
    nodes = [root]
    for node in nodes:
        for name in _CHILDREN[type(node)]:
            held = getattr(node, name)
            for child in held if type(held) is list else (held,):
                if isinstance(child, ast.AST):
                    found[child] = node
                    nodes.append(child)
    return found


class Source:
    """`text` has Unix line ends and no BOM. Positions in `tree` refer to it."""

    def __init__(self, path: str, data: bytes) -> None:
        """Raises SyntaxError, whatever the reason that the file cannot be read."""
        self.path, self.data = path, data
        self.async_lines: list[int] = []
        self._nodes_in: dict[ast.AST, list[ast.AST]] = {}
        if len(data) > MAX_BYTES:
            raise SyntaxError(f"larger than {MAX_BYTES:,} bytes")
        try:
            self.text = importlib.util.decode_source(data)
            self.tree = self._parse()
        except (ValueError, LookupError) as error:
            raise SyntaxError(str(error)) from error
        except (RecursionError, MemoryError) as error:
            raise SyntaxError("nested too deeply") from error

    def _parse(self) -> ast.Module:
        try:
            return parse(self.text)
        except SyntaxError:
            self.async_lines = [self.text.count("\n", 0, m.end()) + 1 for m in _ASYNC_ARGUMENT.finditer(self.text)]
            if not self.async_lines:
                raise
            self.text = without_async(self.text)
            return parse(self.text)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return _parents_below(self.tree)

    def nodes_in(self, root: ast.AST) -> list[ast.AST]:
        """Many analyses read the same functions. The list is not the caller's to change."""
        if root not in self._nodes_in:
            self._nodes_in[root] = [root, *_parents_below(root)]
        return self._nodes_in[root]

    @cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        found = [
            each for each in statements(self.tree.body) if type(each) is ast.Import or type(each) is ast.ImportFrom
        ]
        return sorted(found, key=lambda each: each.lineno)

    @cached_property
    def mentions(self) -> dict[str, list[ast.AST]]:
        """For each variable's name, the names, parameters and imports that read or bind it."""
        found: dict[str, list[ast.AST]] = {}
        for node in self.parents:
            if type(node) is ast.Name:
                found.setdefault(node.id, []).append(node)
            elif type(node) is ast.arg:
                found.setdefault(node.arg, []).append(node)
            elif type(node) is ast.alias:
                found.setdefault(node.asname or node.name, []).append(node)
        return found

    @cached_property
    def comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}

    def has_word(self, word: str) -> bool:
        """Much quicker than a look at the tree. Python respells some letters outside ASCII, so there we say yes."""
        return not word.isascii() or bool(re.search(r"{0}\b(?<!\w{0})".format(re.escape(word)), self.text))

    def column(self, node: ast.expr | ast.stmt) -> int:
        """The column of `node` in characters, from 0. `ast` counts bytes."""
        return len(self.lines[node.lineno - 1].encode()[: node.col_offset].decode())


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def without_async(text: str) -> str:
    return _ASYNC_ARGUMENT.sub(r"\1non_blocking\2", text)
