"""What a rule is: a function from the model of a program to proposals."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from codemods.edits import Edit
from codemods.findings import Code
from codemods.index.values import Place
from codemods.model.program import Program
from codemods.source import Source


class Anchored(Protocol):
    """An op, an object, a wrap, a guard, an exit: anything that has a node and a place."""

    @property
    def node(self) -> ast.AST: ...

    @property
    def place(self) -> Place: ...


@dataclass(frozen=True)
class At:
    node: ast.AST
    place: Place


@dataclass(frozen=True)
class Proposal:
    """A finding, with the edits that settle it, if any.

    Proposals with one `group` only work together: when the user silences one, all lose their edits.
    `exclusive` edits are wrong for any other migrated program that runs the statement without asking for them.
    """

    code: Code
    source: Source
    node: ast.AST
    message: str
    edits: tuple[Edit, ...] = ()
    group: str = ""
    exclusive: bool = False


PARALLEL = "parallel"  # the group of the edits that take a program from DataParallel to DDP
Rule: TypeAlias = Callable[[Program], Iterable[Proposal]]


def propose(code: Code, at: Anchored, message: str, *edits: Edit, group: str = "", exclusive: bool = False) -> Proposal:
    return Proposal(code, at.place.source, at.node, message, edits, group, exclusive)
