"""The methods that Python calls for a project's instances where no call is written: operators, tests and `with`."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.builtins import means
from codemods.index.calls import Calls
from codemods.index.objects import has_identity
from codemods.index.values import Choice, Object, Op, Value, options

_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"},
}
# The left operand's method, and the right one's.
_METHODS = {
    **{sign: (f"__{word}__", f"__r{word}__") for sign, word in _ARITHMETIC.items()},
    **{"<": ("__lt__", "__gt__"), ">": ("__gt__", "__lt__"), "<=": ("__le__", "__ge__"), ">=": ("__ge__", "__le__")},
}
_GIVE_THEIR_ARGUMENT = ("contextlib.closing", "contextlib.nullcontext")
MAY_BE_INSTANCES = (Object, Choice)


@dataclass(eq=False, slots=True, kw_only=True)
class SpecialMethods(Calls):
    def by_operator(self, sign: str, left: Value, right: Value, node: ast.AST) -> Value | None:
        """None unless a method of the project's is sure to give the result."""
        if sign not in _METHODS:
            return None
        own, reflected = _METHODS[sign]
        in_place = type(node) is ast.AugAssign and self._call_special(left, f"__i{own[2:]}", node, right)
        return (
            in_place or self._call_special(left, own, node, right) or self._call_special(right, reflected, node, left)
        )

    def as_test(self, value: Value, node: ast.AST) -> Value:
        return self._call_special(value, "__bool__", node) or value

    def enter(self, manager: Value, node: ast.AST) -> Value:
        """What `with` gives its variable."""
        if entered := self._call_special(manager, "__enter__", node, is_sure=False):
            return entered
        if type(manager) is Op and manager.name in _GIVE_THEIR_ARGUMENT and any(map(has_identity, manager.args)):
            return manager.args[0]
        is_generator = type(manager) is Object and manager.kind == "iterator" and manager.init is None
        return self.element(manager, node) if is_generator else manager

    @means(".enter_context")
    def _enter_later_left(self, op: Op) -> Value | None:
        return self._call_special(op.args[-1], "__enter__", op.place.statement)

    def leave(self, manager: Value, node: ast.AST) -> None:
        if any(self.special(each, "__exit__") for each in options(manager)):
            self._call_special(manager, "__exit__", node, *[self.op("unknown", (), node)] * 3, is_sure=False)

    def _call_special(self, owner: Value, name: str, node: ast.AST, *args: Value, is_sure: bool = True) -> Value | None:
        """`is_sure`: only if all that `owner` may be has the method. Else one that lacks it stands for itself."""
        if type(owner) is not Choice:
            method = self.special(owner, name)
            return method and self.call(method, args, {}, node)
        has_it = (self.special(each, name) for each in options(owner))
        if not (all(has_it) if is_sure else any(has_it)):
            return None

        def run(one: Value) -> Value:
            return self._call_special(one, name, node, *args) or one

        return self._any_of(self.to_follow(owner, node), owner, run, node)
