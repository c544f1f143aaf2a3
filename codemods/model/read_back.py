"""A fix that is written inside a list or a dict changes what that holds, and the trace would not show it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.values import Choice, Made, Object, Op, Value, all_origins
from codemods.model.shares import operand_node
from codemods.model.sink import Sink


def may_be_read_back(sinks: list[Sink], value: Value, node: ast.AST, container: Made) -> bool:
    """Whether a result depends on a later use of the element, unless that is spelt as the element was."""
    for user, written in _uses(sinks, value):
        is_alike = written is not None and ast.dump(written) == ast.dump(node)
        if user.time > container.time and not (is_alike and user.place.frame is container.place.frame):
            return True
    return False


def _uses(sinks: list[Sink], value: Value) -> Iterator[tuple[Made, ast.AST | None]]:
    yield from ((sink.user, sink.node) for sink in sinks if sink.value is value)
    for user in all_origins(sink.value for sink in sinks):
        if type(user) is Op:
            yield from ((user, operand_node(user, at)) for at, each in user.arguments() if each is value)
        elif type(user) is Object and user.cls is None:
            yield from ((user, written) for each, written in user.contents_as_written() if each is value)
        elif type(user) is Choice and value in user.options:
            yield user, None
