import ast

import pytest

from codemods import helpers
from codemods.edits import Replace
from codemods.rewrite import additions
from codemods.rewrite.apply import apply_edits, helper_module_bytes
from codemods.source import Source

SAMPLE = '''
import os
import random

import torch.distributed as dist


def ranks():
    """How many there are.

    Never fewer than one.
    """
    return max(dist.get_world_size(), int(os.environ["N"]))


def share(size):
    """One part."""
    return size // ranks()


def draw():
    """Any number."""
    return random.random()
'''


@pytest.fixture
def sample(monkeypatch):
    catalogue = {helper.name: helper for helper in helpers._helpers_in(SAMPLE)}
    for module in (helpers, additions):
        monkeypatch.setattr(module, "catalogue", lambda: catalogue)
    monkeypatch.setattr(helpers, "_first_lines", lambda: {helper.summary for helper in catalogue.values()})
    monkeypatch.setattr(helpers, "_by_summary", lambda: {h.summary: h.name for h in catalogue.values()})


def shared(text, module=None, names=None):
    source = Source("train.py", text.encode())
    eight = next(node for node in ast.walk(source.tree) if getattr(node, "value", None) == 8)
    return apply_edits(source, [Replace(source, eight, "@share($it)")], names or {}, module).decode()


def test_inlined_in_the_style_of_the_file(sample):
    text = "import torch\nif 'x':\n\tdist = max = 8\n".replace("\n", "\r\n")
    assert shared(text, names={"ranks": "count"}) == (
        "import builtins\nimport os\nimport torch\n\n\n"
        'def count():\n\t"""How many there are.\n\n\tNever fewer than one.\n\t"""\n'
        "\treturn builtins.max(torch.distributed.get_world_size(), int(os.environ['N']))\n\n\n"
        'def share(size):\n\t"""One part."""\n\treturn size // count()\n\n\n'
        "if 'x':\n\tdist = max = share(8)\n"
    ).replace("\n", "\r\n")


def test_imported_after_the_path_is_set_and_before_the_first_use(sample):
    text = "import sys\nsys.path.append('..')\nimport mine\n{}n = {}\nimport late\n"
    assert shared(text.format("", 8), "utils") == text.format("from utils import share\n", "share(8)")


def test_helpers_already_there_are_reused(sample):
    text = "def part(n):\n    '''One part.'''\nn = {}\n"
    assert shared(text.format(8)) == text.format("part(8)")
    assert shared("from .utils import draw\nn = 8\n", ".utils") == "from .utils import draw, share\nn = share(8)\n"


def test_the_shared_module_holds_only_what_is_needed_and_can_grow(sample):
    first = helper_module_bytes(["draw"], {}, None)
    assert first.endswith(b'\n\nimport random\n\n\ndef draw():\n    """Any number."""\n    return random.random()\n')
    second = helper_module_bytes(["draw", "share"], {}, Source("utils.py", first))
    defined = [node.name for node in ast.parse(second).body if isinstance(node, ast.FunctionDef)]
    assert defined == ["draw", "ranks", "share"]
    assert helper_module_bytes(["share"], {}, Source("utils.py", second)) == second


def test_every_real_helper_is_ascii_and_is_known_by_its_docstring():
    for name, helper in helpers.catalogue().items():
        assert helper.code.isascii()
        assert helpers.recognise(ast.parse(helper.code).body[0]) == name
