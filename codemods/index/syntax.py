"""Questions about a syntax tree that need no values."""

from __future__ import annotations

import ast
from collections.abc import Container, Hashable, Iterable, Iterator
from itertools import takewhile

from codemods.blocks import SIMPLE, blocks, statements
from codemods.source import Source

_HARMLESS_ERRORS = {"KeyboardInterrupt", "StopIteration", "SystemExit"}
_INSIDES = ("data", "loc", "iloc", "at", "iat")  # of a tensor, and of a table of pandas
_ATTRS_FIELDS = ("ib", "attrib", "field")
_ONE_TARGET = frozenset({ast.AugAssign, ast.AnnAssign, ast.For})


def changed_in_place(statement: ast.stmt) -> ast.expr | None:
    """The `x` of a statement like `x.add_(1).mul_(2)` or `x.data[i].copy_(y)`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    receiver = None
    while isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        if not call.func.attr.endswith("_") or call.func.attr.endswith(("__", "unscale_")):
            break
        call = receiver = call.func.value
    return None if receiver is None else holder(receiver)


def holder(node: ast.expr) -> ast.expr:
    """The variable or attribute whose tensor changes when `node` is written to."""
    while (type(node) is ast.Attribute and node.attr in _INSIDES) or (
        type(node) is ast.Subscript and _text_key(node) is None
    ):
        node = node.value
    return node


def _text_key(node: ast.Subscript) -> str | None:
    key = node.slice
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None


def unannotated(node: ast.AST) -> ast.AST:
    """`name: kind = value` as a plain assignment, which is not in the tree. Anything else as it is."""
    return ast.Assign([node.target], node.value) if type(node) is ast.AnnAssign and node.value else node


def assigned_value(statement: ast.stmt) -> ast.expr | None:
    return statement.value if isinstance(statement, (ast.Assign, ast.AnnAssign)) else None


def targets(statement: ast.stmt) -> list[ast.expr]:
    """The names, attributes and items that one statement changes."""
    if type(statement) is ast.Assign:
        pending = statement.targets.copy()
    elif type(statement) is ast.Expr:
        return [receiver] if (receiver := changed_in_place(statement)) else []
    elif type(statement) in _ONE_TARGET:
        pending = [statement.target]  # type: ignore[attr-defined]
    elif type(statement) is ast.With:
        pending = [item.optional_vars for item in statement.items if item.optional_vars]
    else:
        return []
    found = []
    while pending:
        target = pending.pop()
        if type(target) is ast.Tuple or type(target) is ast.List:
            pending += target.elts
        elif type(target) is ast.Starred:
            pending.append(target.value)
        else:
            found.append(holder(target))
    return found


def assigned_names(body: list[ast.stmt]) -> set[str]:
    inner = statements(body, into_scopes=False)
    patterns = (case.pattern for statement in inner if type(statement) is ast.Match for case in statement.cases)
    names = {target.id for statement in inner for target in targets(statement) if type(target) is ast.Name}
    return names.union(*map(captured_names, patterns))


def mutable_keys(tree: ast.Module) -> set[str]:
    """Attributes, text keys and globals that something other than a constructor assigns, and containers that change."""
    found: set[str] = set()
    pending: list[ast.stmt] = list(tree.body)
    for statement in pending:
        if type(statement) is ast.Assign and type(statement.targets[0]) is ast.Name and len(statement.targets) == 1:
            continue
        for target in targets(statement):
            if type(target) is ast.Attribute:
                found.add(target.attr)
            elif type(target) is ast.Subscript:
                found.add(_text_key(target) or "")
        if type(statement) is ast.Assign and type(statement.targets[0]) is ast.Subscript:
            found.add(elements_key(statement.targets[0].value))
        if type(statement) is ast.Expr and (name := _extended(statement.value)):
            found.add(elements_key(name))
        if type(statement) is ast.Expr and type(statement.value) is ast.Call:
            found.update(_keys_set_by(statement.value))
        if type(statement) in SIMPLE:
            continue
        if type(statement) is ast.Global or type(statement) is ast.Nonlocal:
            found.update(statement.names)
        elif getattr(statement, "name", "") != "__init__":
            for block in blocks(statement):
                pending += block
    return found


def _extended(call: ast.expr) -> ast.expr | None:
    if type(call) is not ast.Call or type(call.func) is not ast.Attribute:
        return None
    if call.func.attr in ("append", "extend", "insert", "update"):
        return call.func.value
    return call.args[0] if call.func.attr.startswith(("heappush", "insort")) and call.args else None


def _keys_set_by(call: ast.Call) -> list[str]:
    if last_name(call.func) not in ("update", "setattr", "__setattr__", "register_buffer"):
        return []
    keys = [key for each in call.args for key in (each.keys if type(each) is ast.Dict else [each])]
    texts = [key.value for key in keys if type(key) is ast.Constant and isinstance(key.value, str)]
    return texts + [each.arg for each in call.keywords if each.arg]


def last_name(node: ast.AST) -> str:
    """The `b` of `a.b`, or a variable's own name, or ''."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def slot_of(node: ast.expr) -> Hashable:
    """The key under which a variable, an attribute or an item is stored."""
    return ("[]", _text_key(node)) if type(node) is ast.Subscript else last_name(node)


def elements_key(sequence: ast.AST) -> str:
    """Stands among the mutable keys for the elements of a container that is known by this name."""
    return f"{last_name(sequence)}[]"


def search(source: Source, node: ast.stmt, *words: str) -> Iterable[ast.AST]:
    """`ast.walk`, for a search that can find nothing unless one of `words` is in the statement."""
    text = "".join(source.lines[node.lineno - 1 : node.end_lineno])
    return ast.walk(node) if any(map(text.__contains__, words)) else ()


def suspends(source: Source, node: ast.AST) -> bool:
    """Whether other code may run in the middle of a statement."""
    inner = search(source, node, "yield", "await") if isinstance(node, ast.stmt) else ast.walk(node)
    return any(isinstance(each, (ast.Yield, ast.YieldFrom, ast.Await)) for each in inner)


def block_of(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    """The list of statements that `statement` is one of."""
    return next(block for block in blocks(source.parents[statement]) if statement in block)


def end_of_run(source: Source, statement: ast.stmt, alike: Container[ast.stmt]) -> ast.stmt:
    """The last of the `alike` statements that directly follow one."""
    block = block_of(source, statement)
    return [statement, *takewhile(alike.__contains__, block[block.index(statement) + 1 :])][-1]


def enclosing(source: Source, node: ast.AST) -> Iterator[ast.AST]:
    """`node` and everything around it in its file, innermost first."""
    current: ast.AST | None = node
    while current is not None:
        yield current
        current = source.parents.get(current)


def statement_of(source: Source, node: ast.AST) -> ast.stmt:
    return next(each for each in enclosing(source, node) if isinstance(each, ast.stmt))


def argument_node(call: ast.AST, position: int | None, keyword: str = "") -> ast.expr | None:
    """An argument as it is written in the call itself, not through `*` or `**`."""
    if not isinstance(call, ast.Call):
        return None
    if position is not None and position < len(call.args):
        starred = any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1])
        return None if starred else call.args[position]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


def has_unpacking(call: ast.Call) -> bool:
    return any(isinstance(a, ast.Starred) for a in call.args) or any(k.arg is None for k in call.keywords)


def is_repeatable(node: ast.expr) -> bool:
    """Whether writing the expression a second time gives the same object and does nothing else."""
    return not any(isinstance(each, (ast.Call, ast.NamedExpr, ast.List, ast.ListComp)) for each in ast.walk(node))


def goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether the program carries on after an error."""
    caught = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)} if handler.type else {""}
    last = handler.body[-1]
    stops = isinstance(last, ast.Raise) or (
        isinstance(last, ast.Expr) and ast.unparse(last).startswith(("sys.exit(", "exit("))
    )
    return not stops and not (caught and caught <= _HARMLESS_ERRORS)


def captured_names(pattern: ast.pattern) -> list[str]:
    names = (getattr(each, "name", None) or getattr(each, "rest", None) for each in ast.walk(pattern))
    return [name for name in names if name]


def field_names(cls: ast.ClassDef) -> list[str]:
    """The arguments that the constructor takes, if it is a dataclass or the like."""
    declared: list[ast.expr] = [each.target for each in cls.body if type(each) is ast.AnnAssign and _is_argument(each)]
    assignments = (each for each in cls.body if type(each) is ast.Assign and cls.decorator_list)
    calls = ((each.targets[0], each.value) for each in assignments)
    declared += (name for name, call in calls if type(call) is ast.Call and last_name(call.func) in _ATTRS_FIELDS)
    return [each.id for each in declared if type(each) is ast.Name]


def init_only_fields(cls: ast.ClassDef) -> list[str]:
    """Those that a dataclass passes on to `__post_init__`."""
    return [ast.unparse(each.target) for each in cls.body if type(each) is ast.AnnAssign and _kind(each) == "InitVar"]


def _kind(field: ast.AnnAssign) -> str:
    return last_name(field.annotation.value if type(field.annotation) is ast.Subscript else field.annotation)


def _is_argument(field: ast.AnnAssign) -> bool:
    is_left_out = getattr(field.value and argument_node(field.value, None, "init"), "value", True) is False
    return _kind(field) not in ("ClassVar", "KW_ONLY") and not is_left_out


def is_in_inner_scope(source: Source, node: ast.AST) -> bool:
    """Whether a lambda or a comprehension lies between a node and its statement, so that it may not run just there."""
    around = takewhile(lambda each: not isinstance(each, ast.stmt), enclosing(source, node))
    return any(isinstance(each, ast.Lambda) or hasattr(each, "generators") for each in around)
