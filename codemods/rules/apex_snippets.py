"""What the apex rules share: the spelling of native AMP, and a few kinds of edit.

Their code may hold `SCALER` and `ENABLED`, which `apex_route` fills in once every edit is known.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Protocol

from codemods.edits import DropImport, Edit, Insert, Replace, ReplaceStatement, parts
from codemods.findings import Code
from codemods.index.syntax import argument_node, is_repeatable
from codemods.model.amp_guards import availability
from codemods.model.amp_names import Use, apex_names
from codemods.model.program import Program
from codemods.rules.base import Proposal
from codemods.source import Source

SCALER, ENABLED = "<scaler>", "<enabled>"
OR_ALREADY = " or @torch.is_autocast_enabled()"
GROUP = "apex"


class Written(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def node(self) -> ast.AST: ...


def say(code: Code, at: Written, message: str, *edits: Edit) -> Proposal:
    return Proposal(code, at.source, at.node, message, edits, GROUP)


def uses(program: Program, *names: str) -> list[Use]:
    guards = program.derive(availability)
    return [use for use in program.derive(apex_names).named(*names) if not guards.is_dead(use.source, use.node)]


def calls(program: Program, *names: str) -> Iterator[tuple[Use, ast.Call]]:
    return ((use, use.call) for use in uses(program, *names) if use.call)


def amp_call(program: Program, name: str, *arguments: str) -> str:
    """`autocast` or `GradScaler`, spelled for the oldest torch that the project supports."""
    is_new = _has_new_spelling(program)
    given = ", ".join(filter(None, ('"cuda"' if is_new else "", *arguments)))
    return f"@torch.amp.{name}({given})" if is_new else f"@torch.cuda.amp.{name}({given})"


def amp_decorator(program: Program, name: str) -> str:
    return f'@torch.amp.{name}(device_type="cuda")' if _has_new_spelling(program) else f"@torch.cuda.amp.{name}"


def _has_new_spelling(program: Program) -> bool:
    return (program.options.target_torch or (0, 0)) >= (2, 4)


def bound(call: ast.Call, signature: Sequence[str]) -> dict[str, ast.expr]:
    """The arguments that are written out, by name."""
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return {name: node for at, name in enumerate(signature) if (node := argument_node(call, at))} | named


def literal(node: ast.expr | None, default: object = None) -> object:
    """The value of a literal, `default` for no argument, and the node itself for anything else."""
    return default if node is None else node.value if isinstance(node, ast.Constant) else node


def swap_name(program: Program, use: Use, target: str) -> list[Edit]:
    """Make `use` mean `target`. A name of the user's own choice, or one that other files import, stays."""
    relayed = any(each.dotted == use.bindings[0].dotted for each in program.derive(apex_names).relays)
    is_kept = all(each.alias.asname or relayed or each.source is not use.source for each in use.bindings)
    if not (isinstance(use.node, ast.Name) and is_kept and all(each.name != "*" for each in use.bindings)):
        return [Replace(use.source, use.node, f"@{target}")]
    module, _, member = target.rpartition(".")
    edits: list[Edit] = []
    for each in use.bindings:
        alias = "" if each.name == member else f" as {each.name}"
        edits.append(DropImport(each.source, each.statement, each.alias))
        edits.append(Insert(each.source, each.statement, f"from {module} import {member}{alias}"))
    return edits


def pass_through(source: Source, call: ast.expr, results: Sequence[ast.expr]) -> Edit:
    """Take out a call that gave back its arguments, keeping the names that it bound to them."""
    statement = source.parents[call]
    if isinstance(statement, ast.Expr) and all(map(_has_no_effect, results)):
        return ReplaceStatement(source, statement, "")
    whole = ast.Tuple(list(results)) if results[1:] else results[0]
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        pairs = list(_renamings(statement.targets[0], whole))
        if all(value in source.parents for _, value in pairs):
            nodes = {f"{side}{n}": node for n, pair in enumerate(pairs) for side, node in zip("tv", pair, strict=True)}
            targets, values = (", ".join(f"${side}{n}" for n in range(len(pairs))) for side in "tv")
            return ReplaceStatement(source, statement, f"{targets} = {values}" if pairs else "", parts=parts(**nodes))
    named = {f"v{n}": node for n, node in enumerate(results)}
    return Replace(source, call, ", ".join(f"${name}" for name in named), parts=parts(**named))


def _has_no_effect(node: ast.expr) -> bool:
    return all(map(is_repeatable, node.elts)) if isinstance(node, ast.List) else is_repeatable(node)


def _renamings(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        is_plain = not any(isinstance(each, ast.Starred) for each in (*target.elts, *value.elts))
        if is_plain and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                yield from _renamings(*pair)
            return
    is_filler = ast.unparse(target) == "_" and ast.unparse(value) in ("[]", "None")
    if ast.unparse(target) != ast.unparse(value) and not is_filler:
        yield target, value
