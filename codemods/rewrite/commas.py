"""Adds to and removes from comma-separated lists, following their layout."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import libcst as cst

from codemods.rewrite.graft import parenthesised, text_of

_Item = TypeVar("_Item", cst.Arg, cst.ImportAlias, cst.Param)
_Space = cst.BaseParenthesizableWhitespace
_NO_SPACE, _ONE_SPACE = cst.SimpleWhitespace(""), cst.SimpleWhitespace(" ")
_LONG_LINE = 90  # counted from the statement's own indentation


@dataclass
class _List(Generic[_Item]):
    items: list[_Item]
    spaces: list[_Space]  # before each item, then before the closing bracket
    trailing_comma: bool

    def drop(self, index: int) -> None:
        del self.items[index]
        before, after = self.spaces[index : index + 2]
        if index == len(self.items):
            has_comment = isinstance(before, cst.ParenthesizedWhitespace) and before.first_line.comment
            merged = _line_break(before, after) if has_comment else after
        elif isinstance(after, cst.ParenthesizedWhitespace) and index > 0:
            merged = _line_break(before, after) if isinstance(before, cst.ParenthesizedWhitespace) else after
        else:
            merged = before
        self.spaces[index : index + 2] = [merged]

    def insert(self, index: int, item: _Item) -> None:
        breaks = [space for space in self.spaces[:-1] if isinstance(space, cst.ParenthesizedWhitespace)]
        following = self.spaces[index]
        if breaks and self._wants_own_line(index, item):
            if isinstance(following, cst.ParenthesizedWhitespace):
                pair = [_line_break(following, breaks[-1]), _line_break(_NO_SPACE, following)]
            else:
                pair = [_line_break(_NO_SPACE, breaks[-1]), following]
        elif index == 0:
            pair = [following, _ONE_SPACE if self.items else _NO_SPACE]
        else:
            pair = [_ONE_SPACE, following]
        self.items.insert(index, item)
        self.spaces[index : index + 1] = pair

    def _wants_own_line(self, index: int, item: _Item) -> bool:
        if all(isinstance(space, cst.ParenthesizedWhitespace) for space in self.spaces[1:-1]):
            return True
        so_far = "".join(text_of(self.spaces[i]) + text_of(self.items[i]) + "," for i in range(index))
        return len((so_far + text_of(item)).splitlines()[-1]) > _LONG_LINE

    def joined(self) -> tuple[list[_Item], _Space]:
        """The items with their commas, and the space that the last comma does not hold."""
        items: list[_Item] = [
            item.with_changes(comma=cst.Comma(whitespace_after=space))
            for item, space in zip(self.items, self.spaces[1:], strict=True)
        ]
        if items and not self.trailing_comma:
            items[-1] = self.items[-1]
            return items, self.spaces[-1]
        return items, _NO_SPACE


def _line_break(ending: _Space, indented_as: _Space) -> _Space:
    """A line break with the comments of `ending`."""
    if not isinstance(indented_as, cst.ParenthesizedWhitespace):
        return ending
    if not isinstance(ending, cst.ParenthesizedWhitespace):
        ending = cst.ParenthesizedWhitespace()
    return ending.with_changes(indent=indented_as.indent, last_line=indented_as.last_line)


def _split(opening: _Space, items: Sequence[_Item], closing: _Space) -> _List[_Item]:
    spaces = [opening]
    for item in items:
        after = item.comma.whitespace_after if isinstance(item.comma, cst.Comma) else _NO_SPACE
        spaces.append(closing if item is items[-1] and after.empty else after)
    bare = [item.with_changes(comma=cst.MaybeSentinel.DEFAULT) for item in items]
    return _List(bare, spaces, bool(items) and isinstance(items[-1].comma, cst.Comma))


def with_arguments(
    call: cst.Call, dropped: Collection[int], added: Sequence[tuple[str, cst.BaseExpression]]
) -> cst.Call:
    closing = call.args[-1].whitespace_after_arg if call.args else _NO_SPACE
    old = [argument.with_changes(whitespace_after_arg=_NO_SPACE) for argument in call.args]
    arguments = _split(call.whitespace_before_args, old, closing)
    equal = next((a.equal for a in old if a.keyword), cst.AssignEqual(_NO_SPACE, _NO_SPACE))
    for name, value in added:
        arguments.insert(len(arguments.items), cst.Arg(value, cst.Name(name), equal))
    for index in sorted(dropped, reverse=True):
        arguments.drop(index)
    new, closing = arguments.joined()
    if not new:
        return call.with_changes(args=[], whitespace_before_args=_NO_SPACE)
    if len(new) > 1 and isinstance(new[0].value, cst.GeneratorExp):
        new[0] = new[0].with_changes(value=parenthesised(new[0].value))
    new[-1] = new[-1].with_changes(whitespace_after_arg=closing)
    return call.with_changes(args=new, whitespace_before_args=arguments.spaces[0])


def with_parameter(function: cst.FunctionDef, name: str) -> cst.FunctionDef:
    """Add a required parameter, as keyword-only if it cannot follow the positional ones."""
    signature = function.params
    is_starred = not isinstance(signature.star_arg, cst.MaybeSentinel)
    has_default = any(each.default for each in (*signature.posonly_params, *signature.params))
    field = "kwonly_params" if is_starred or has_default else "params"
    listed: Sequence[cst.Param] = getattr(signature, field)
    if signature.star_kwarg or not listed:
        return function.with_changes(params=signature.with_changes(**{field: [*listed, cst.Param(cst.Name(name))]}))
    bare = [each.with_changes(whitespace_after_param=_NO_SPACE) for each in listed]
    opening = function.whitespace_before_params if field == "params" else _ONE_SPACE
    parameters = _split(opening, bare, listed[-1].whitespace_after_param)
    parameters.insert(len(bare), cst.Param(cst.Name(name), star=""))
    new, closing = parameters.joined()
    new[-1] = new[-1].with_changes(whitespace_after_param=closing)
    return function.with_changes(params=signature.with_changes(**{field: new}))


def with_aliases(
    statement: cst.Import | cst.ImportFrom, dropped: Collection[int], added: Sequence[str]
) -> cst.Import | cst.ImportFrom | None:
    """None if nothing is left to import."""
    if isinstance(statement.names, cst.ImportStar):
        return None if dropped else statement
    left, right = getattr(statement, "lpar", None), getattr(statement, "rpar", None)
    aliases = _split(
        left.whitespace_after if left else _NO_SPACE, statement.names, right.whitespace_before if right else _NO_SPACE
    )
    for index in sorted(dropped, reverse=True):
        aliases.drop(index)
    for name in added:
        names = [alias.evaluated_name for alias in aliases.items]
        index = sum(other < name for other in names) if names == sorted(names) else len(names)
        aliases.insert(index, cst.ImportAlias(cst.Name(name)))
    new, closing = aliases.joined()
    if not new:
        return None
    if left and right:
        left = left.with_changes(whitespace_after=aliases.spaces[0])
        return statement.with_changes(names=new, lpar=left, rpar=right.with_changes(whitespace_before=closing))
    return statement.with_changes(names=new)
