"""Whatever is done to a fixture, the result is a valid rewrite or a finding, and never an exception."""

import ast
import copy
from random import Random

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from tests.support import CASES, assert_sound, migrate, old_program

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")

# hypothesis mixes constants of whatever modules are loaded into larger numbers, and the examples would then vary.
randoms = st.tuples(*[st.integers(0, 99)] * 4).map(lambda digits: Random(str(digits)))

# Each puts STATEMENT somewhere unusual.
SURROUNDINGS = (
    "if unknown:\n    STATEMENT",
    "if unknown:\n    pass\nelif other:\n    STATEMENT\nelse:\n    STATEMENT",
    "for _ in unknown:\n    STATEMENT",
    "while unknown():\n    STATEMENT\nelse:\n    pass",
    "try:\n    STATEMENT\nfinally:\n    pass",
    "try:\n    unknown()\nexcept OSError:\n    STATEMENT",
    "with unknown() as _:\n    STATEMENT",
    "match unknown:\n    case [1, *_]:\n        STATEMENT",
    "def inner():\n    STATEMENT\ninner()",
    "STATEMENT\nSTATEMENT",
    "pass",
)
# Each stands in for EXPRESSION.
REPLACEMENTS = (
    *(
        "None",
        "0",
        "'cuda:0'",
        "[]",
        "unknown",
        "unknown(EXPRESSION)",
        "unknown(*EXPRESSION)",
        "(lambda: EXPRESSION)()",
    ),
    *("[EXPRESSION][0]", "{'key': EXPRESSION}['key']", "EXPRESSION if unknown else None", "unknown or EXPRESSION"),
    *("(held := EXPRESSION)", "[EXPRESSION for _ in unknown]", "(EXPRESSION, EXPRESSION)"),
)


class Substitute(ast.NodeTransformer):
    def __init__(self, is_target, replacement):
        self.is_target, self.replacement = is_target, replacement

    def visit(self, node):
        return copy.deepcopy(self.replacement) if self.is_target(node) else self.generic_visit(node)


def mutated(tree, random):
    """Surrounds a statement, replaces an expression, or changes how a call passes its arguments."""
    nodes = list(ast.walk(tree))
    kind = random.choice(["statement", "expression", "arguments"])
    if kind == "arguments":
        call = random.choice([each for each in nodes if isinstance(each, ast.Call)])
        packed = [ast.Starred(ast.List(call.args, ast.Load()), ast.Load())]
        call.args = random.choice([[], call.args[1:], call.args[::-1], packed])
        call.keywords = random.choice([[], call.keywords, [ast.keyword(None, ast.Name("unknown", ast.Load()))]])
        return tree
    if kind == "statement":
        target = random.choice([each for each in nodes if isinstance(each, ast.stmt)])
        template, hole = ast.parse(random.choice(SURROUNDINGS)), "STATEMENT"
    else:
        loads = (each for each in nodes if isinstance(each, ast.expr))
        target = random.choice([each for each in loads if isinstance(getattr(each, "ctx", ast.Load()), ast.Load)])
        template, hole = ast.parse(random.choice(REPLACEMENTS), mode="eval"), "EXPRESSION"
    filled = Substitute(lambda node: isinstance(node, (ast.Expr, ast.Name)) and ast.unparse(node) == hole, target)
    return Substitute(lambda node: node is target, filled.visit(template).body).visit(tree)


def compiles(source):
    try:
        return bool(compile(source, "mutant", "exec"))
    except (SyntaxError, ValueError):
        return False


def test_a_mutated_fixture_gives_a_valid_rewrite_or_a_finding(examples):
    @examples(40)
    @given(st.sampled_from(sorted(set(CASES) - {"async-keyword"})), randoms, st.integers(1, 6))
    def check(name, random, changes):
        files = old_program(name)
        for _ in range(changes):
            path = random.choice([path for path, data in files.items() if b"(" in data])
            try:
                source = ast.unparse(mutated(ast.parse(files[path]), random))
            except (IndexError, ValueError):  # no such node is left, or the tree cannot be written
                continue
            files[path] = source.encode() if compiles(source) else files[path]
        note("".join(f"# {path}\n{data.decode()}\n" for path, data in files.items()))
        outcome = migrate(files)
        assert_sound(outcome)
        assert ("needs-person" in outcome.statuses.values()) == bool(outcome.blockers)

    check()


def test_a_damaged_fixture_gives_a_valid_rewrite_or_a_finding(examples):
    @examples(15)
    @given(st.sampled_from(list(CASES)), randoms)
    def check(name, random):
        files = old_program(name)
        path = max(files, key=lambda path: len(files[path]))
        start, length = random.randrange(len(files[path])), random.randrange(200)
        noise = random.randbytes(random.randrange(4))
        files[path] = files[path][:start] + noise + files[path][start + length :]
        outcome = migrate(files)
        if compiles(files[path]):
            assert_sound(outcome)
        else:
            assert outcome.findings
            assert outcome.after == outcome.before or "GEN003" in outcome.codes

    check()
