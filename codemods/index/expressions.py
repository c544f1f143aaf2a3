"""Expressions, and assignment to targets."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from codemods.index.expectations import COMPARISONS, asked_for_container, truth
from codemods.index.memory import NO_KEYWORDS, NONE
from codemods.index.names import KNOWN_LIBRARIES
from codemods.index.objects import SEQUENCES, is_module
from codemods.index.settings import holds_settings
from codemods.index.special_methods import MAY_BE_INSTANCES, SpecialMethods
from codemods.index.syntax import holder
from codemods.index.trace import Exit
from codemods.index.values import (
    Choice,
    Class,
    Const,
    Frame,
    Function,
    FunctionNode,
    Guard,
    Keywords,
    Lib,
    Loop,
    Object,
    Op,
    Place,
    Value,
    constant,
    is_unsettled,
    options,
)

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"},
    **{ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
    **{ast.Not: "not", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "~", ast.And: "and", ast.Or: "or"},
}
OPERATOR_NAMES = frozenset(OPERATORS.values())
_BUILTINS = frozenset(vars(builtins))
_MODULES = KNOWN_LIBRARIES | {"os", "sys", "shutil", "random", "time", "json", "pickle", "logging", "copy", "math"}
_NAMESPACES = frozenset({"attr", "builtins.vars"})
_CHANGES_OF_A_BUFFER = 4
_MAX_UNROLLED = 8
_MAX_UNROLLED_PRODUCT = 32


@dataclass(eq=False, slots=True, kw_only=True)
class Expressions(SpecialMethods):
    yielded: list[Value] = field(default_factory=list)
    unrolled: int = 1
    evaluators: dict[type[ast.AST], Callable[[Any], Value]] = field(default_factory=dict)  # methods named after nodes

    def evaluate(self, node: ast.expr) -> Value:
        if type(node) is ast.Name:
            # Most expressions are a local variable that holds one value.
            name = node.id
            value = self.scope.slots.get(name)
            if value is None or (self._loops and name in self.mutable):
                return self.variable(name)
            return self.narrowed(value) if type(value) is Choice else value
        return self.evaluators[type(node)](node)

    def test_of(self, node: ast.expr) -> Value:
        value = self.evaluate(node)
        return self.as_test(value, node) if type(value) is Object else value

    def _expr(self, node: ast.expr) -> Value:
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return self.op("unknown", [self.evaluate(child) for child in children], node)

    def _Constant(self, node: ast.Constant) -> Value:
        value = node.value
        if type(value) is str and value[:5] == "cuda:":
            self.trace.device_texts.append((node, self.place))
        return NONE if value is None else Const(value)

    def variable(self, name: str) -> Value:
        frame: Frame | None = self.scope.redirected.get(name, self.scope)
        while frame is not None:
            if name in frame.slots:
                return self.read(frame, name) or NONE
            frame = frame.outer
        if (self.scope, name) in self._unbound:
            return self._carry(self.scope, name, self.op("unknown", (), self.place.statement))
        if name in _BUILTINS:
            return self.library(f"builtins.{name}")
        if added := self.read(self.library("builtins"), name):
            return added
        # Where the program runs at all, a library's `import *` has brought in its own imports.
        return self.library(name if name in _MODULES else f"undefined.{name}")

    def _Attribute(self, node: ast.Attribute) -> Value:
        owner = node.value
        found = type(owner) is ast.Call and _is_super(owner) and self.inherited(self._above(owner), node.attr, node)
        return found or self.attribute(self.evaluate(owner), node.attr, node)

    def _above(self, call: ast.Call) -> Value | None:
        return self.evaluate(call.args[0]) if call.args else None

    def _Subscript(self, node: ast.Subscript) -> Value:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        if type(owner) is Op and owner.name in _NAMESPACES and (named := self.object_named(owner, key)):
            return named
        return self.with_later_items(self.item(owner, key, node), owner, node.value, node)

    def _Slice(self, node: ast.Slice) -> Value:
        lower = self.evaluate(node.lower) if node.lower else NONE
        upper = self.evaluate(node.upper) if node.upper else NONE
        return self.op("slice", (lower, upper, self.evaluate(node.step) if node.step else NONE), node)

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        pieces = [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
        return self.op(
            "format", [Const(p.value) if isinstance(p, ast.Constant) else self.evaluate(p) for p in pieces], node
        )

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.operate(OPERATORS[type(node.op)], self.evaluate(node.left), self.evaluate(node.right), node)

    def operate(self, name: str, left: Value, right: Value, node: ast.AST) -> Value:
        if type(left) not in MAY_BE_INSTANCES and type(right) not in MAY_BE_INSTANCES:
            return self.op(name, (left, right), node)
        if result := self.by_operator(name, left, right, node):
            return result
        if name == "|" and (merged := self.merged(left, right, node)):
            return merged
        sides = (*options(left), *options(right)) if name in ("+", "*") else ()
        lists = sides and [each for each in sides if type(each) is Object and each.kind in SEQUENCES]
        if not lists:
            return self.op(name, (left, right), node)
        if name == "*":
            repeated = self.container(lists[0].kind, lists[0].items, node, exact=False)
            repeated.init = self.op(name, (left, right), node)
            return repeated
        (first, first_exact), (second, second_exact) = self.elements(left, node), self.elements(right, node)
        return self.container(lists[0].kind, first + second, node, first_exact and second_exact)

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        name, operand = OPERATORS[type(node.op)], self.evaluate(node.operand)
        if type(operand) is Object and name == "not":
            operand = self.as_test(operand, node)
        if type(operand) is Const and name == "not":
            return Const(not operand.value)
        if type(operand) is Const and name == "neg" and isinstance(operand.value, (int, float)):
            self.known(operand)
            return Const(-operand.value)
        return self.op(name, (operand,), node)

    def _Compare(self, node: ast.Compare) -> Value:
        name, left = OPERATORS[type(node.ops[0])], self.evaluate(node.left)
        if len(node.ops) > 1:
            return self.op("compare", [left, *map(self.evaluate, node.comparators)], node)
        right = self.evaluate(node.comparators[0])
        if Object in (type(left), type(right)) and (result := self.by_operator(name, left, right, node)):
            return result
        known = self._compare(name, left, right)
        if known is not None:
            return Const(known)
        test = self.op(name, (left, right), node)
        return Const(False) if self.leaves and asked_for_container(test) in self.leaves else test

    def _compare(self, name: str, left: Value, right: Value) -> bool | None:
        first, second = constant(left), constant(right)
        if name in ("is", "is not") and NONE in (left, right) and not (first and second):
            others = options(right if left is NONE else left)
            is_something = all(isinstance(each, (Object, Function)) or is_module(each) for each in others)
            return name == "is not" if is_something and not is_unsettled(left) else None
        if first is None:
            return None
        if type(right) is Object:
            self.look_into(right)
        if second is not None:
            against = second.value
        elif type(right) is Object and right.kind in ("list", "tuple") and right.exact and right.items:
            against = [known.value for item in right.items if (known := self.known(item))]
            if len(against) < len(right.items):
                return None
        else:
            return None
        for side in (left, right):
            self.known(side)
        try:
            return bool(COMPARISONS[name](first.value, against))
        except TypeError:
            return None

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        name = OPERATORS[type(node.op)]
        values: list[Value] = []
        saved, optional = (self.context, self.place), 0
        for operand in node.values:
            if values and type(operand) not in (ast.Name, ast.Attribute, ast.Constant):
                optional = optional or self.tick()
                self.only_if(Guard(node, self._so_far(name, values, node), name == "and", self.place))
            value = self.evaluate(operand)
            known = truth(value, self.facts)
            if known is None or known == (name == "or") or operand is node.values[-1]:
                values.append(value)
            if known == (name == "or"):
                break
        self.context, self.place = saved
        if optional:
            self.blur_since(optional, self.scope)
        if len(values) == 1:
            return values[0]
        if any(isinstance(each, (Object, Function)) or is_module(each) for v in values for each in options(v)):
            return self.either(values, values[:-1])
        made = self.op(name, values, node)
        if known == (name == "or"):
            self.facts = {**self.facts, made: known}
        return made

    def _so_far(self, name: str, values: list[Value], node: ast.BoolOp) -> Value:
        return values[0] if len(values) == 1 else self.op(name, values.copy(), node)

    def _IfExp(self, node: ast.IfExp) -> Value:
        test = self.test_of(node.test)
        if (known := truth(test, self.facts)) is not None:
            return self.evaluate(node.body if known else node.orelse)
        return self.branch(node, test, self.evaluate, (node.body, node.orelse)).value or NONE

    def _spread(self, nodes: list[ast.expr]) -> tuple[list[Value], bool]:
        values: list[Value] = []
        exact = True
        for node in nodes:
            if type(node) is ast.Starred:
                items, is_exact = self.elements(self.evaluate(node.value), node.value)
                values, exact = values + items, exact and is_exact
            else:
                values.append(self.evaluate(node))
        return values, exact

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items, exact = self._spread(node.elts)
        made = self.container("tuple" if type(node) is ast.Tuple else "list", items, node, exact)
        if exact and len(items) == len(node.elts):
            made.written = [*zip(items, node.elts)]  # noqa: B905
        return made

    _List = _Set = _Tuple

    def _Dict(self, node: ast.Dict) -> Value:
        made = self.container("dict", (), node)
        for key, written in zip(node.keys, node.values, strict=True):
            value = self.evaluate(written)
            if key is None:
                self.update(made, [value], {}, node)
            else:
                self.store_item(made, self.evaluate(key), value, node)
                made.written.append((value, written))
        return made

    def _ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        made = self.container("dict" if isinstance(node, ast.DictComp) else "list", (), node)

        def produce(generators: list[ast.comprehension], guards: list[Guard]) -> None:
            if generators:
                first, made.exact = generators[0], made.exact and not generators[0].ifs
                self.each_of(first, first.iter, first.target, lambda: produce(generators[1:], guards + passed(first)))
                return
            if isinstance(node, ast.DictComp):
                key, item = self.evaluate(node.key), self._filtered(node.value, guards)
                self.store_item(made, key, item, node)
            else:
                self.extend(made, [item := self._counted(self._filtered(node.elt, guards), node)])
            self.note_optional(made, [item], *guards)

        def passed(generator: ast.comprehension) -> list[Guard]:
            return [Guard(test, self.evaluate(test), True, self.place) for test in generator.ifs]

        outer = self.scope
        self.scope = Frame(outer.source, outer)
        self.scope.time = self.tick()
        produce(node.generators, [])
        if not made.exact:
            self.blur_since(made.time, outer)
        self.scope = outer
        return made

    def _filtered(self, element: ast.expr, guards: list[Guard]) -> Value:
        """A call in a comprehension, as in `[each.step() for each in optimizers if ...]`, runs only under its tests."""
        if not guards or type(element) is not ast.Call or self.context.module_calls:
            return self.evaluate(element)
        saved = self.context, self.place
        for guard in guards:
            self.only_if(guard)
        value = self.evaluate(element)
        self.context, self.place = saved
        return value

    def _counted(self, item: Value, node: ast.expr) -> Value:
        """In `sum(1 for ...)`, what matters is how many there are."""
        if type(item) is not Const or type(item.value) not in (int, float):
            return item
        walked = [each.element for each in self._loops if each.start > self.scope.time and each.element]
        return self.op("unknown", (item, *walked), node) if walked else item

    _SetComp = _GeneratorExp = _DictComp = _ListComp

    def each_of(
        self, node: ast.AST, iterable: ast.expr, target: ast.expr, body: Callable[[], object], names: Any = ()
    ) -> None:
        """Run `body` for each of a few known elements, or else once, as a loop."""
        start = self.tick()
        over = self.evaluate(iterable)
        items, exact = self.elements(over, iterable)
        is_short = len(items) <= _MAX_UNROLLED and self.unrolled * len(items) <= _MAX_UNROLLED_PRODUCT
        if exact and is_short and (items or type(over) is not Object or over.kind == "tuple"):
            self.unroll(items, target, body)
            return
        loop = Loop(node, self.place, start, over)

        def once() -> None:
            for item in items if len(items) > 1 and all(map(is_module, items)) else [self._joined(items, iterable)]:
                loop.element = item
                self.assign(target, item)
                body()

        exits = len(self.trace.exits)
        self.repeat(loop, self.scope, names, once)
        if type(target) is ast.Name and self.last_wrapper_call < start:
            self._note_breaks(target, loop, self.trace.exits[exits:])

    def _note_breaks(self, target: ast.Name, loop: Loop, exits: list[Exit]) -> None:
        """After a search, the loop's variable depends on the tests that ended it."""
        breaks = (each.place for each in exits if type(each.node) is ast.Break and loop in each.place.loops[-1:])
        tests = [guard.test for place in breaks for guard in place.guards if guard.place.time > loop.start]
        if tests:
            self.assign(target, Choice([self.variable(target.id)], tests, self.place, self.tick()))

    def _joined(self, items: list[Value], node: ast.AST) -> Value:
        return self.either(items) if items else self.op("unknown", (), node)

    def unroll(self, items: list[Value], target: ast.expr, body: Callable[[], object]) -> None:
        outer, self.unrolled = self.unrolled, self.unrolled * max(len(items), 1)
        start, breaks = self.tick(), list[Place]()
        for item in items:
            saved = self.context, self.facts, self.dormant, self.place
            self.jumps.append([])
            self.assign(target, item)
            body()
            self.context, self.facts, self.dormant, self.place = saved
            self.rejoin(jumps := self.jumps.pop(), start, self.scope)
            breaks += (each for each in jumps if type(each.statement) is ast.Break)
        self.rejoin(breaks, start, self.scope)
        self.unrolled = outer

    def _Lambda(self, node: FunctionNode) -> Function:
        signature = node.args
        if not signature.defaults and not signature.kw_defaults:
            return Function(node, self.scope, {})
        positional = [*signature.posonlyargs, *signature.args][::-1]
        pairs = [
            *zip(positional, signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default) for parameter, default in pairs if default}
        return Function(node, self.scope, defaults)

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.evaluate(node.value)
        scope = self.scope
        while scope.function is None and scope.outer and scope is not self.place.frame:  # a comprehension
            scope = scope.outer
        self.write(scope.redirected.get(node.target.id, scope), node.target.id, value, node.target)
        return value

    def _Yield(self, node: ast.Yield) -> Value:
        self.yielded.append(self.evaluate(node.value) if node.value else NONE)
        self.note_optional(self.place.frame, self.yielded[-1:])
        return NONE if type(self.place.statement) is ast.Expr else self.op("sent", (), node)

    def _YieldFrom(self, node: ast.YieldFrom) -> Value:
        self.yielded.append(self.element(self.evaluate(node.value), node.value))
        return NONE

    def _Call(self, node: ast.Call) -> Value:
        function = node.func
        if type(function) is not ast.Attribute:
            callee = self.evaluate(function)
            args, kwargs = self._arguments(node)
            return self.call(callee, args, kwargs, node)
        inner = function.value
        if type(inner) is ast.Call and _is_super(inner):
            return self.call_super(self._above(inner), function.attr, *self._arguments(node), node)
        owner = self.evaluate(inner)
        args, kwargs = self._arguments(node)
        if function.attr == "__init__" and args and type(args[0]) is Object and type(owner) is Lib:
            self.initialise(args[0], args[1:], kwargs, node)  # `DataLoader.__init__(self, ...)`
            return NONE
        result = self.call_method(owner, function.attr, args, kwargs, node)
        return self.with_later_items(result, owner, inner, node) if function.attr in ("get", "pop") else result

    def _arguments(self, node: ast.Call) -> tuple[list[Value], Keywords]:
        """Keywords that are known only at run time come under the name `**`."""
        args: list[Value] = []
        for written in node.args:
            if type(written) is ast.Starred:
                items, is_exact = self.elements(spread := self.evaluate(written.value), written.value)
                earlier = self.spreads.get(node, set()).intersection(args)  # what is left is of another run
                self.spreads[node] = earlier.union(self.spreads.get(spread, ()) if is_exact else items)
                args += items
            else:
                args.append(self.evaluate(written))
        kwargs: Keywords = {} if node.keywords else NO_KEYWORDS
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg is not None:
                kwargs[keyword.arg] = value
                continue
            sure = self._sure_slots(value)
            for each in options(value):
                if type(each) is not Object or each.kind != "dict":
                    kwargs["**"] = self.either([kwargs.get("**"), each])
                    continue
                self.look_into(each)
                for key, item in self.entries(each):
                    if isinstance(key, str):
                        kwargs[key] = self.either([kwargs.get(key), item, self._default_of(key, item, sure)])
                if each.items:
                    kwargs["**"] = self.either([kwargs.get("**"), each])
        return args, kwargs

    def _sure_slots(self, keywords: Value) -> set[Hashable]:
        held = [{slot for slot in each.slots if (each, slot) not in self.optional} for each in options(keywords)]
        return set.intersection(*held) if held else set()

    def _default_of(self, key: str, given: Value, sure: set[Hashable]) -> Value | None:
        """What the callee takes for a setting that `**keywords` may lack."""
        is_missed = ("[]", key) not in sure and all(type(each) is Const for each in options(given))
        return self.op("unknown", (), self.place.statement) if is_missed else None

    def assign(self, target: ast.expr, value: Value) -> None:
        if type(target) is ast.Name:
            self.write(self.scope.redirected.get(target.id, self.scope), target.id, value, target)
        elif type(target) is ast.Attribute:
            self._assign_attribute(target, value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for at, item in enumerate(self.unpack(value, len(target.elts), target)):
                self.assign(target.elts[at], item)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, self.container("list", [value], target, exact=False))
        elif isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            if method := self.special(owner, "__setitem__"):
                self.call(method, (key, value), {}, target)
            for each in (namespaces := self.namespace_of(owner)):
                self.override(each, value, target, key)
                self.take_objects(each, {str(known.value): value} if (known := constant(key)) else {}, target)
            if not self.store_item(owner, key, value, target):
                change = self.op("setitem", (owner, key, value), target)
                if not namespaces:
                    self.change(target.value, change)

    def _assign_attribute(self, target: ast.Attribute, value: Value) -> None:
        owner, name = self.evaluate(target.value), target.attr
        for one in options(owner):
            if isinstance(one, (Lib, Class)):
                self.precedents.clear()  # what is read from these is not watched
            self.set_attribute(one, name, value, target, owner)
        if name == "__dict__":
            self.override_part(owner, self.op("unknown", (value,), target), target)
            self.take_namespace(owner, value, target)
        elif name == "data":
            change = self.op("setitem", (owner, NONE, value), target)
            if not holds_settings(owner):
                self.change(target.value, change)

    def change(self, written: ast.expr, result: Value) -> None:
        """A tensor was changed in place: from now on its variable holds `result`."""
        target = holder(written)
        if not isinstance(target, (ast.Name, ast.Attribute, ast.Subscript)):
            return
        current = self.evaluate(target)
        # Parameters keep their identity, which is how optimizers and wrappers are matched with them.
        if any(type(each) is not Op or each.name == "torch.nn.Parameter" for each in options(current)):
            return
        if self.context.wrapper_call and type(target) is ast.Attribute and _has_often_changed(current, result):
            return
        if not (type(current) is Op and current.name == "attr" and is_module(current.args[0])):
            self.assign(target, result)


def _is_super(call: ast.Call) -> bool:
    return type(call.func) is ast.Name and call.func.id == "super"


def _has_often_changed(tensor: Value, change: Value) -> bool:
    """A layer's buffer gains an option at each call that may change it. Earlier runs of a line stand for later ones."""
    node = getattr(change, "node", None)
    return sum(type(each) is Op and each.node is node for each in options(tensor)) >= _CHANGES_OF_A_BUFFER
