"""What the project's own samplers do as they draw."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.index.syntax import unannotated
from codemods.index.values import Function, Object, Op, Value, members, options, origins, reached
from codemods.model.facts import Loader, module_calls
from codemods.model.program import Program
from codemods.model.tensor_ops import generator_of
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_of, classes_of, code_run

_DRAWS = ("__iter__", "__next__")
_CHANGES = frozenset({"pop", "popleft", "popitem", "remove", "discard", "rotate", "add", "append", "extend", "update"})


class Drawing:
    """`code` is what some samplers run as they draw, and `used` what they keep and name there."""

    def __init__(self, samplers: list[Value]) -> None:
        self.code: dict[Function, list[ast.AST]] = {}
        self._names = set(_DRAWS)
        self.used = reached([*members(samplers, depth=0), *filter(_is_own, origins(*samplers))], self._parts_of)

    @property
    def is_lazy(self) -> bool:
        nodes = (node for nodes in self.code.values() for node in nodes)
        has_next = any(type(each) is Object and each.cls and each.cls.member("__next__") for each in self.used)
        return has_next or any(isinstance(each, (ast.Yield, ast.YieldFrom, ast.GeneratorExp)) for each in nodes)

    @property
    def goes_on_where_it_stopped(self) -> bool:
        keeps_an_iterator = any(type(each) is Object and each.kind == "iterator" for each in self.used)
        return keeps_an_iterator or (self.is_lazy and any(map(_changes_what_is_kept, self.code.values())))

    def _parts_of(self, value: Value) -> list[Value]:
        if type(value) is Op:
            is_sampler = value.name.startswith("torch.utils.data.") and value.name.endswith("BatchSampler")
            return options(value.argument(0, "sampler")) if is_sampler else []
        if type(value) is not Object or value.kind == "iterator":
            return []
        if value.cls is None:
            return [each for each in members(value.contents(), depth=0) if type(each) is Object]
        for function in code_run(value.cls, *self._names):
            self.code[function] = function.nodes
            self._names.update(node.attr for node in self.code[function] if type(node) is ast.Attribute)
        return members((held for name, held in value.slots.items() if name in self._names), depth=0)


def tells_its_draws(program: Program, loader: Loader) -> bool:
    """Whether a sampler notes what it drew for the step or the dataset. Only rank 0's notes would fit the batches."""
    code = Drawing(samplers_given(loader)).code
    stores = [n for nodes in code.values() for n in nodes if type(n) is ast.Attribute and type(n.ctx) is ast.Store]
    if not stores or not any(generator_of(each.name) for each in calls_of(list(code))):
        return False
    loading = (each for cls in classes_of(loader.argument("dataset")) for each in code_run(cls, "__getitem__"))
    on_others = {each.attr for each in stores if type(each.value) is not ast.Name}
    if not on_others.isdisjoint(_attributes_read(each.node for each in loading)):
        return True
    in_step = filter(program.derive(Timeline).in_batch_loop, program.trace.places)
    outside_models = {place.statement for place in in_step if not module_calls(place)}
    return not {each.attr for each in stores}.isdisjoint(_attributes_read(outside_models))


def _attributes_read(code: Iterable[ast.AST]) -> set[str]:
    nodes = (node for each in code for node in ast.walk(each))
    return {node.attr for node in nodes if type(node) is ast.Attribute and type(node.ctx) is ast.Load}


def samplers_given(loader: Loader) -> list[Value]:
    return [each for name in ("sampler", "batch_sampler") if (each := loader.argument(name))]


def _is_own(value: Value) -> bool:
    return type(value) is Object and value.cls is not None


def _changes_what_is_kept(function: list[ast.AST]) -> bool:
    """Whether it changes an attribute, what one holds, or a variable that outlives the call."""
    aliases: set[str] = set()
    for node in function:
        match unannotated(node):
            case ast.Global() | ast.Nonlocal() | ast.Attribute(ctx=ast.Store()):
                return True
            case ast.Assign([ast.Name(name)], held) | ast.For(ast.Name(name), held) if _is_kept(held, aliases):
                aliases.add(name)
    return any(_is_kept(_changed_by(node), aliases) for node in function)


def _changed_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(changed, ctx=ast.Store() | ast.Del()) | ast.Call(ast.Name("next"), [changed, *_]):
            return changed
        case ast.Attribute(changed, method) if method in _CHANGES:
            return changed
    return None


def _is_kept(node: ast.expr | None, aliases: set[str]) -> bool:
    while type(node) is ast.Subscript and type(node.slice) is not ast.Slice:  # a slice of a list is a copy
        node = node.value
    return type(node) is ast.Attribute or (type(node) is ast.Name and node.id in aliases)
