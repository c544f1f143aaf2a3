"""The commands of a shell script, as tree-sitter reads them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_LITERAL = re.compile(r"""([^\s"'$`\\*?{~]+)|"([^"$`\\]*)"|'([^']*)'""")


@dataclass(frozen=True)
class Word:
    text: str  # as written
    start: int  # in bytes
    end: int

    @property
    def literal(self) -> str:
        """The word's value, or "" if the shell has yet to expand it."""
        match = _LITERAL.fullmatch(self.text)
        return "".join(match.groups("")) if match else ""


@dataclass(frozen=True)
class Command:
    words: list[Word]  # assignments included, redirections not
    folders: frozenset[str] | None  # where in the project it may run; None if anywhere
    parsed: bool


def commands(path: str, data: bytes) -> Iterator[Command]:
    """A script may be started from its own folder or from any above it. Lines of here-documents count as unparsed."""
    tree = Parser(Language(tree_sitter_bash.language())).parse(data)
    scopes: list[frozenset[str] | None] = [frozenset(map(str, PurePosixPath(path).parents))]
    pending: list[Node | None] = [tree.root_node]
    while pending:
        node = pending.pop()
        if node is None:
            scopes.pop()
            continue
        if node.type in ("subshell", "command_substitution"):
            scopes.append(scopes[-1])
            pending.append(None)
        elif node.type == "command":
            words = [_word(data, child) for child in node.named_children if not child.type.endswith("redirect")]
            yield Command(words, scopes[-1], not node.has_error)
            if words and words[0].text in ("cd", "pushd", "popd"):
                scopes[-1] = _after_cd(scopes[-1], words[1].literal if len(words) == 2 else "")
        elif node.type == "variable_assignment" and node.parent and node.parent.type != "command":
            yield Command([_word(data, node)], scopes[-1], parsed=True)
        elif node.type == "heredoc_body" or node.is_error:
            for line in re.compile(rb"(?m)^[ \t]*([^#\s].*)").finditer(data, node.start_byte, node.end_byte):
                yield Command([Word(line[1].decode(errors="replace"), *line.span(1))], None, parsed=False)
            continue
        pending += reversed(node.named_children)


def _word(data: bytes, node: Node) -> Word:
    return Word(data[node.start_byte : node.end_byte].decode(errors="surrogateescape"), node.start_byte, node.end_byte)


def _after_cd(folders: frozenset[str] | None, place: str) -> frozenset[str] | None:
    if folders is None or not place or place.startswith(("/", "-")):
        return None
    return frozenset(posixpath.normpath(posixpath.join(folder, place)) for folder in folders)
