"""The code that asks whether apex is installed. Once apex has gone, the answer is always yes."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from codemods.blocks import statements
from codemods.index.syntax import enclosing
from codemods.model.amp_names import Binding, Names, apex_names
from codemods.model.program import Program
from codemods.source import Source

_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")
_PROBES = ("importlib.util.find_spec", "importlib.find_loader", "pkgutil.find_loader")
_STILL_IN_APEX = ("apex.optimizers.", "apex.normalization.", "apex.contrib", "apex.transformer", "apex.multi_tensor")
CONVERTED = frozenset(
    {f"apex.optimizers.{name}" for name in ("FusedAdam", "FusedSGD", "FusedAdagrad", "FP16_Optimizer")}
    | {f"apex.normalization.{name}" for name in ("FusedLayerNorm", "FusedRMSNorm")}
    | {f"apex.normalization.fused_{kind}_norm{affine}" for kind in ("layer", "rms") for affine in ("", "_affine")}
)


def is_in_todays_apex(name: str) -> bool:
    return name.startswith((*_STILL_IN_APEX, "apex.mlp", "apex.fused_dense")) and "FP16_Optimizer" not in name


@dataclass(eq=False)
class Flag:
    """A variable such as `HAS_APEX`."""

    value: bool
    assignments: list[tuple[Source, ast.stmt]]
    reads: list[tuple[Source, ast.Name]] = field(default_factory=list)
    relays: list[tuple[Source, ast.ImportFrom, ast.alias]] = field(default_factory=list)


@dataclass
class Availability:
    tries: list[tuple[Source, ast.Try]] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    answers: dict[ast.expr, tuple[Source, bool]] = field(default_factory=dict)

    def truth(self, test: ast.expr) -> bool | None:
        if test in self.answers:
            return self.answers[test][1]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            known = self.truth(test.operand)
            return None if known is None else not known
        if isinstance(test, ast.BoolOp):
            decisive, values = isinstance(test.op, ast.Or), [self.truth(each) for each in test.values]
            return decisive if decisive in values else None if None in values else not decisive
        return None

    def is_dead(self, source: Source, node: ast.AST) -> bool:
        """Whether `node` runs only where apex is missing."""
        path = list(enclosing(source, node))
        for child, parent in pairwise(path):
            if isinstance(child, ast.ExceptHandler) and (source, parent) in self.tries:
                return True
            if isinstance(parent, ast.If | ast.IfExp) and (known := self.truth(parent.test)) is not None:
                arm = parent.orelse if known else parent.body
                if child is arm or (isinstance(arm, list) and child in arm):
                    return True
        return False


def availability(program: Program) -> Availability:
    found, apex = Availability(), program.derive(apex_names)
    kept = {b for use in apex.uses if is_in_todays_apex(use.name) and use.name not in CONVERTED for b in use.bindings}
    leaving = [binding for binding in apex.bindings if binding not in kept]
    found.tries = list(dict.fromkeys(pair for binding in leaving for pair in _guards_of(binding, leaving)))
    for use in apex.uses:
        if kept.isdisjoint(use.bindings):
            _answer(found, use.source, use.node)
    for source, node in _probes(program) if apex.bindings and not kept else ():
        _answer(found, source, node, is_boolean=True)
    names = Names[Flag](program)
    for source, statement, name, flag in list(_flags(found)):
        found.flags.append(flag)
        names.bind(source, statement, name, flag)
    for source, node, (flag, *_) in names.reads():
        flag.reads.append((source, node))
        found.answers[node] = source, flag.value
    for source, relay, alias, flag in names.relays:
        flag.relays += [(source, relay, alias)] if alias.name != "*" else []
    return found


def _guards_of(binding: Binding, leaving: Collection[Binding]) -> Iterator[tuple[Source, ast.Try]]:
    node = binding.source.parents[binding.statement]
    if not isinstance(node, ast.Try) or binding.statement not in node.body:
        return
    aliases = {alias for each in node.body if isinstance(each, ast.Import | ast.ImportFrom) for alias in each.names}
    caught = {
        ast.unparse(each) for handler in node.handlers for each in getattr(handler.type, "elts", [handler.type]) if each
    }
    only_import_errors = all(handler.type for handler in node.handlers) and caught <= set(_IMPORT_ERRORS)
    is_plain = all(isinstance(each, ast.Import | ast.ImportFrom | ast.Assign | ast.Expr) for each in node.body)
    if aliases <= {each.alias for each in leaving} and (only_import_errors or is_plain):
        yield binding.source, node


def _answer(found: Availability, source: Source, node: ast.expr, is_boolean: bool = False) -> None:
    """Record what a test of `node`, which is something when apex is there, comes to."""
    match parent := source.parents[node]:
        case ast.Compare(ops=[operator], comparators=[ast.Constant(value=None)]):
            found.answers[parent] = source, isinstance(operator, ast.IsNot | ast.NotEq)
        case ast.If() | ast.IfExp() | ast.Assert() if parent.test is node:
            found.answers[node] = source, True
        case ast.BoolOp(op=ast.And()) | ast.UnaryOp(op=ast.Not()):
            found.answers[node] = source, True
        case _ if is_boolean:
            found.answers[node] = source, True


def _probes(program: Program) -> Iterator[tuple[Source, ast.expr]]:
    for op in program.trace.named(*_PROBES, "transformers.*", dormant=True):
        asks = [getattr(each, "value", None) for each in op.args] == ["apex"] and op.name in _PROBES
        if (asks or op.name.endswith(".is_apex_available")) and isinstance(op.node, ast.expr):
            yield op.place.source, op.node


def _flags(found: Availability) -> Iterator[tuple[Source, ast.stmt, str, Flag]]:
    candidates = [(source, each, node) for source, node in found.tries for each in (*node.body, *node.orelse)]
    for answer, (source, _) in found.answers.items():
        parent = source.parents[answer]
        candidates += [(source, parent, parent)] if isinstance(parent, ast.Assign) else []  # type: ignore[list-item]
    for source, statement, guard in candidates:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                known = value.value if isinstance(value, ast.Constant) else found.truth(value)
            case _:
                continue
        others = [
            each for each in _assignments(source, name) if each is not statement and not found.is_dead(source, each)
        ]
        defaults = [each for each in others if _is_default(source, each, guard)]
        if isinstance(known, bool) and others == defaults:
            yield source, statement, name, Flag(known, [(source, each) for each in (*defaults, statement)])


def _assignments(source: Source, name: str) -> list[ast.stmt]:
    return [
        statement
        for statement in statements(source.tree.body)
        for target in getattr(statement, "targets", [getattr(statement, "target", None)])
        if target and any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(target))
    ]


def _is_default(source: Source, statement: ast.stmt, guard: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
    return is_constant and source.parents[statement] is source.parents[guard] and statement.lineno < guard.lineno
