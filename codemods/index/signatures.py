"""Whether a call suits a function of the project."""

from __future__ import annotations

import ast

from codemods.index.syntax import has_unpacking
from codemods.index.values import Arguments, Class, Function, Keywords, Value


def able_to_take(callees: list[Value], args: Arguments, kwargs: Keywords, node: ast.AST) -> list[Value]:
    """Without those that would raise a TypeError, as a package's blocks do in `models.__dict__[name](classes=10)`."""
    if type(node) is not ast.Call or has_unpacking(node) or (len(args), len(kwargs)) != _counts(node):
        return callees
    return [each for each in callees if not _refuses(each, len(args), set(kwargs))] or callees


def _counts(call: ast.Call) -> tuple[int, int]:
    return len(call.args), len(call.keywords)


def _refuses(callee: Value | None, count: int, keywords: set[str]) -> bool:
    if type(callee) is Class:
        is_plain = not (callee.node.decorator_list or callee.node.keywords or callee.member("__new__"))
        return is_plain and _refuses(callee.member("__init__"), count + 1, keywords)
    if type(callee) is not Function or getattr(callee.node, "decorator_list", None):
        return False
    signature = callee.node.args
    by_position = [each.arg for each in signature.posonlyargs + signature.args]
    by_name = {*by_position[count:], *(each.arg for each in signature.kwonlyargs)}
    has_too_many = (count > len(by_position) and not signature.vararg) or (keywords - by_name and not signature.kwarg)
    return bool(has_too_many or by_name - keywords - callee.defaults.keys())
