"""Gives a call's arguments to a function's parameters, also where a `*` passes an unknown number of them."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from itertools import takewhile

from codemods.index.hidden_calls import HiddenCalls
from codemods.index.objects import is_loader
from codemods.index.values import Arguments, Const, Frame, Function, Keywords, Lib, Op, Value


@dataclass(eq=False, slots=True, kw_only=True)
class Binding(HiddenCalls):
    def bind(self, function: Function, frame: Frame, args: Arguments, kwargs: Keywords, node: ast.AST) -> None:
        signature, bound, kwargs = function.node.args, frame.parameters, kwargs.copy()
        positional, unlisted = signature.posonlyargs + signature.args, kwargs.get("**")
        extra = args[len(positional) :]
        if spread := self.spreads.get(node):
            names = list(takewhile(lambda name: name not in kwargs, (each.arg for each in positional)))
            extra = args[min([len(positional), *(at for at, each in enumerate(args) if each in spread)]) :]
            args = self.spread_over(names, function.defaults, args, node, is_open=signature.vararg is not None)
        for parameter, given in zip(positional, args):  # noqa: B905
            bound[parameter.arg] = given
        for parameter in positional[len(args) :] + signature.kwonlyargs:
            name = parameter.arg
            value, default = kwargs.pop(name, None), function.defaults.get(name)
            # Settings files hold no functions.
            if value is None and unlisted is not None and not isinstance(default, (Lib, Function)):
                value = self.item(unlisted, Const(name), node)
            bound[name] = value or default or self.op("unknown", (), self.place.statement)
        if signature.vararg:
            more = bound[signature.vararg.arg] = self.container("tuple", extra, node)
            if spread:
                self.spreads[more] = spread
        if signature.kwarg:
            rest = bound[signature.kwarg.arg] = self.container("dict", [kwargs.pop("**")] if unlisted else [], node)
            rest.slots = {("[]", name): value for name, value in kwargs.items()}
        frame.slots |= bound

    def spread_over(
        self, names: list[str], defaults: Keywords, args: Arguments, node: ast.AST, is_open: bool = False
    ) -> Arguments:
        """What each of `names` may get, for any length that the `*` may have. `is_open`: there may be more."""
        starred = [at for at, each in enumerate(args) if each in self.spreads.get(node, ())]
        if not starred:
            return args
        head, middle, tail = args[: starred[0]], args[starred[0] : starred[-1] + 1], args[starred[-1] + 1 :]
        names = names[len(head) :]
        needed = sum(name not in defaults for name in names)
        longest = len(names) - (0 if is_open else len(tail))
        lengths = range(min(max(needed - len(tail), 1), max(longest, 0)), max(longest, 0) + 1)
        found = list(head)
        for at, name in enumerate(names):
            ways = [self._part(middle, at, len(names))] if at < longest else []
            for beyond in (at - length for length in lengths if length <= at):
                ways.append(tail[beyond] if beyond < len(tail) else defaults.get(name))
            found.append(self.either(ways))
        return found

    def _part(self, spread: Arguments, at: int, count: int) -> Value | None:
        only = spread[0]
        if len(spread) > 1 or type(only) is not Op or only.name != "each" or is_loader(only.args[0]):
            return self.either(spread)
        return self.op("item", (only.args[0], Const(at)), self.place.statement, {"unpacked": Const(count)})
