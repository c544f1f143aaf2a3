import ast
from textwrap import dedent

import libcst
import pytest

from codemods import edits as e
from codemods.rewrite import EditError
from codemods.rewrite.apply import apply_edits
from codemods.source import Source


class File:
    """Builds edits from the text that their nodes start with."""

    def __init__(self, text, path="train.py"):
        self.source = Source(path, text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        self.edits = []

    def node(self, text, kind=ast.expr):
        nodes = [n for n in ast.walk(self.source.tree) if isinstance(n, kind)]
        matches = (lambda n: ast.unparse(n).startswith(text)) if kind is ast.stmt else lambda n: ast.unparse(n) == text
        return min(filter(matches, nodes), key=lambda n: (n.lineno, n.col_offset))

    def add(self, kind, node, *args, parts=None, **keywords):
        found = e.parts(**{name: self.node(text) for name, text in (parts or {}).items()})
        self.edits.append(kind(self.source, node, *args, parts=found, **keywords))
        return self

    def call(self, function):
        return self.source.parents[self.node(function)]

    def replace(self, text, code, **parts):
        return self.add(e.Replace, self.node(text), code, parts=parts)

    def set(self, function, name, code, position=None):
        return self.add(e.SetArgument, self.call(function), name, code, position)

    def drop(self, function, argument):
        return self.add(e.DropArgument, self.call(function), self.node(argument))

    def insert(self, text, code, after=False, order=0, **parts):
        return self.add(e.Insert, self.node(text, ast.stmt), code, after, order, parts=parts)

    def swap(self, text, code="", **parts):
        return self.add(e.ReplaceStatement, self.node(text, ast.stmt), code, parts=parts)

    def enclose(self, text, header, last=None):
        return self.add(e.Enclose, self.node(text, ast.stmt), self.node(last or text, ast.stmt), header)

    def keep(self, text, block="body"):
        return self.add(e.KeepBlock, self.node(text, ast.stmt), block)

    def comment(self, text, comment):
        return self.add(e.Comment, self.node(text, ast.stmt), comment)

    def data(self, names=None, module=None, **keywords):
        data = apply_edits(self.source, self.edits, names or {}, module, **keywords)
        ast.parse(data)
        return data

    def becomes(self, expected, **keywords):
        assert self.data(**keywords).decode() == dedent(expected).lstrip("\n")


@pytest.mark.parametrize(
    ("before", "node", "code", "after"),
    [
        ("y = a + b", "a + b", "$it * w", "y = (a + b) * w"),
        ("y = (a + b) * c", "a + b", "f($it)", "y = f(a + b) * c"),
        ("y = c - a", "a", "$it - 1", "y = c - (a - 1)"),
        ("y = a ** 2", "a", "-$it", "y = (-a) ** 2"),
        ("a.backward()", "a", "$it * w", "(a * w).backward()"),
        ("y = a, b", "(a, b)", "f($it)", "y = f((a, b))"),
        ("if(a): pass", "a", "b", "if(b): pass"),
        ("y = p and a and q", "a", "$it or b", "y = p and (a or b) and q"),
        ("y = x[1:a, ...]", "a", "b", "y = x[1:b, ...]"),
        ("f(*a, k=1)", "a", "b", "f(*b, k=1)"),
        ("y = 'é☃' + a", "a", 'g("k")', "y = 'é☃' + g('k')"),
        ('print(f"é {b} {a:>{w}}" "x")', "a", '$it["k"]', 'print(f"é {b} {a[\'k\']:>{w}}" "x")'),
        ("y = [v for v in a]", "a", "b if c else $it", "y = [v for v in (b if c else a)]"),
        ("y = 8", "8", "$it.bit_length()", "y = (8).bit_length()"),
        ("y = a", "a", '"%s $it @b" % %scaler', 'y = "%s $it @b" % scaler'),
        ("y = a", "a", 'f"cuda:{$it}"', 'y = f"cuda:{a}"'),
        ("x = 1; y = a;z = 2", "a", "b", "x = 1; y = b;z = 2"),
        ("def f(x=a): pass", "a", "b", "def f(x=b): pass"),
    ],
)
def test_replace(before, node, code, after):
    File(before).replace(node, code).becomes(after)


def test_replacements_nest_and_equal_ones_count_once():
    File("y = a").replace("a", "f($it)").replace("a", "g($it)").replace("a", "f($it)").becomes("y = g(f(a))")


def test_parts_keep_their_edits_and_removed_code_loses_them():
    file = File("m = wrap(net(a), b)").replace("wrap(net(a), b)", "$m.cuda()", m="net(a)")
    file.replace("a", "c").replace("b", "@os.sep").becomes("m = net(c).cuda()")


def test_a_part_that_spans_lines_gains_parentheses():
    File("f(a\n  + b)\n").swap("f(", "y = $x", x="a + b").becomes("y = (a\n  + b)\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(k=v)"),
        ("f(a, k=1)", "f(a, k=v)"),
        ("f(a, b)", "f(a, v)"),
        ("f(a, **kw)", "f(a, **kw, k=v)"),
        ("f(x for x in y)", "f((x for x in y), k=v)"),
        ("f(\n    a,  # one\n    j=2,  # two\n)", "f(\n    a,  # one\n    j=2,  # two\n    k=v,\n)"),
        ("f(a,\n  j=2)", "f(a,\n  j=2,\n  k=v)"),
        ("f(\n    a, j=2\n)", "f(\n    a, j=2, k=v\n)"),
    ],
)
def test_set_argument(before, after):
    File(before).set("f", "k", "v", 1).becomes(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(x)", "f()"),
        ("f(x, b)", "f(b)"),
        ("f(a, k=x)", "f(a)"),
        ("f(a, **x)", "f(a)"),
        ("f(a,\n  k=x, j=2)", "f(a,\n  j=2)"),
        ("f(a, k=x,\n  j=2)", "f(a,\n  j=2)"),
        ("f(\n    a,  # one\n    k=x,  # two\n)", "# two\nf(\n    a,  # one\n)"),
    ],
)
def test_drop_argument(before, after):
    File(before).drop("f", "x").becomes(after)


def test_an_argument_that_is_dropped_and_set_becomes_a_keyword():
    File("f(a, x)").drop("f", "x").set("f", "k", "$it", 1).becomes("f(a, k=x)")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "s"),
        ("a, b", "a, b, s"),
        ("a, b=1", "a, b=1, *, s"),
        ("a, b,\n      c", "a, b,\n      c, s"),
        ("a, *rest, **kw", "a, *rest, s, **kw"),
        ("\n    a,\n    b,\n", "\n    a,\n    b,\n    s,\n"),
    ],
)
def test_add_parameter(before, after):
    file = File(f"def f({before}): pass")
    file.add(e.AddParameter, file.source.tree.body[0], "%s").becomes(f"def f({after}): pass")


def test_a_decorator_goes_innermost():
    file = File("class A:\n\t# why\n\t@old  # note\n\tdef f(): pass\n\n\t# too\n\tdef g(): pass\n")
    for function in file.source.tree.body[0].body:
        file.add(e.Decorate, function, "new(1)")
    file.becomes(
        "class A:\n\t# why\n\t@old  # note\n\t@new(1)\n\tdef f(): pass\n\n\t# too\n\t@new(1)\n\tdef g(): pass\n"
    )


def test_the_body_of_a_try_is_kept_with_its_else_and_finally():
    File("try: a\nexcept E: b\nelse: c\nfinally: d\n").keep("try").becomes("a\nc\nd\n")


def test_many_edits_on_one_statement():
    file = File("""
        def f():
            a()

            # why
            save(x,
                 '''two
        lines''')  # note

            copy()
            b()
    """)
    file.insert("save", "second()", order=1).insert("save", "first()").insert("copy", "wait()", after=True)
    file.enclose("save", "with c:").enclose("save", "if r:").enclose("copy", "if r:").replace("x", "y")
    file.becomes("""
        def f():
            a()

            first()
            second()
            # why
            if r:
                with c:
                    save(y,
                         '''two
        lines''')  # note

                copy()
            wait()
            b()
    """)


def test_an_insert_keeps_neighbouring_enclosures_apart():
    file = File("a()\nb()\n").enclose("a", "if r:").enclose("b", "if r:").insert("b", "wait()")
    file.becomes("if r:\n    a()\nwait()\nif r:\n    b()\n")


def test_an_enclosed_if_gains_the_test_where_that_needs_no_brackets():
    File("if x:  # c\n    a()\n").enclose("if x", "if r:").becomes("if r and x:  # c\n    a()\n")
    File("if x or y:\n    a()\n").enclose("if x", "if r:").becomes("if r:\n    if x or y:\n        a()\n")
    File("if x:\n    a()\nelse:\n    b()\n").enclose("if x", "if r:").becomes(
        "if r:\n    if x:\n        a()\n    else:\n        b()\n"
    )


def test_enclosed_blank_and_continued_lines():
    file = File("a = \\\n    1\n\nb()\n").enclose("a", "with c:", "b")
    assert file.data() == b"with c:\n    a = \\\n        1\n\n    b()\n"


def test_one_line_suites_and_semicolons():
    File("if x: a(); b()  # c\n").enclose("b", "if r:").becomes("if x:\n    a()\n    if r:\n        b()  # c\n")
    File("if x: a()\n").swap("a", "b()").becomes("if x: b()\n")


def test_elif():
    text = "if a:\n    p()\nelif b:\n    q()\nelse:\n    r()\n"
    File(text).keep("if b").becomes("if a:\n    p()\nelse:\n    q()\n")
    File(text).keep("if a", "orelse").becomes("if b:\n    q()\nelse:\n    r()\n")
    File(text).replace("b", "c").swap("r()").becomes("if a:\n    p()\nelif c:\n    q()\n")
    File(text).insert("if b", "s()").becomes(
        "if a:\n    p()\nelse:\n    s()\n    if b:\n        q()\n    else:\n        r()\n"
    )


def test_comments_outlive_their_statements():
    File("x()\n\n# above\na()  # beside\nb()\n").swap("a").becomes("x()\n\n# above\n# beside\nb()\n")
    File("a()  # beside\n").swap("a", "b()\nc()").becomes("b()  # beside\nc()\n")
    File("x()\nwith s:  # head\n    a(b)\n").keep("with").replace("b", "c").becomes("x()\n# head\na(c)\n")


def test_emptied_blocks():
    File("if x:\n    a()\nelse:\n    b()\n").swap("a").swap("b").becomes("if x:\n    pass\n")
    File("def f():\n    a()\n\n    b()\n").swap("a").becomes("def f():\n    b()\n")
    File("if x:\n    a()\nb()\n").keep("if", "orelse").becomes("b()\n")


def test_a_statement_can_be_its_own_part():
    File("a(b)  # c\n").swap("a", "try:\n    $it\nfinally:\n    z()").replace("b", "d").becomes(
        "try:\n    a(d)  # c\nfinally:\n    z()\n"
    )


def test_comment_is_added_once_and_nothing_goes_above_a_docstring():
    File("x()\na()\n").comment("a", "TODO").becomes("x()\n# TODO\na()\n")
    File("x()\n# TODO\na()\n").comment("a", "TODO").becomes("x()\n# TODO\na()\n")
    File('def f():\n    "doc"\n').insert("'doc'", "a()").becomes('def f():\n    "doc"\n    a()\n')


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"if x:\r\n\ta()\r\n", b"if x:\r\n\tif r:\r\n\t\ta()\r\n"),
        (b"x = 1\r\ny = 2\na()\r\n", b"x = 1\r\ny = 2\nif r:\r\n    a()\r\n"),
        (b"x = 1\ra()\r", b"x = 1\rif r:\r    a()\r"),
        (b"\xef\xbb\xbfa()", b"\xef\xbb\xbfif r:\n    a()"),
        (b"# coding: latin-1\na('\xe9')\n", b"# coding: latin-1\nif r:\n    a('\xe9')\n"),
        (b"x.cuda(async=True)\na()\n", b"x.cuda(non_blocking=True)\nif r:\n    a()\n"),
        (b"try:\n  x\nexcept E :\n  y\n\x0c\na()\n", b"try:\n  x\nexcept E :\n  y\n\x0c\nif r:\n  a()\n"),
    ],
)
def test_bytes_survive(before, after):
    assert File(before).enclose("a", "if r:").data() == after


@pytest.mark.parametrize(
    "file",
    [
        File("x\ny = a").replace("a", "b").replace("a", "c"),
        File("x\nif a: b").keep("if").swap("if", "c"),
        File("a\nb\nc").enclose("a", "if p:", "b").enclose("b", "if q:", "c"),
        File("x\nf()").set("f", "k", "g($it)"),
        File("x\ny = a").replace("a", "$b"),
        File("x\ny = a").replace("a", "@no_such_helper"),
        File("x\ny = a").add(e.Replace, File("x\ny = a").node("a"), "b"),
    ],
)
def test_conflicts_name_the_file_and_line(file):
    with pytest.raises(EditError, match=r"^train\.py:2: "):
        file.data()


DDP = "@torch.nn.parallel.DistributedDataParallel"
SAMPLER = "@torch.utils.data.DistributedSampler"


@pytest.mark.parametrize(
    ("imports", "code", "new_imports", "spelling"),
    [
        ("import torch", "@torch.cuda.amp.autocast", "import torch", "torch.cuda.amp.autocast"),
        ("import torch as T", "@torch.load", "import torch as T", "T.load"),
        ("from torch import nn", "@torch.load", "import torch\nfrom torch import nn", "torch.load"),
        (
            "import torch\nimport torch.nn as nn\nimport mine",
            "@torch.distributed.barrier",
            "import torch\nimport torch.distributed as dist\nimport torch.nn as nn\nimport mine",
            "dist.barrier",
        ),
        ("import torch\ndist = 1", "@torch.distributed.barrier", "import torch\ndist = 1", "torch.distributed.barrier"),
        ("import torch", DDP, "import torch\nfrom torch.nn.parallel import DistributedDataParallel", DDP[19:]),
        (
            "from torch.utils.data import DataLoader, Subset",
            SAMPLER,
            "from torch.utils.data import DataLoader, DistributedSampler, Subset",
            "DistributedSampler",
        ),
        ("from torch.utils import data", SAMPLER, "from torch.utils import data", "data.DistributedSampler"),
        ("import torch\ntorch.utils.data.X", SAMPLER, "import torch\ntorch.utils.data.X", SAMPLER[1:]),
        ("from copy import copy", "@copy.deepcopy", "import copy as _copy\nfrom copy import copy", "_copy.deepcopy"),
        (
            '"doc"\nfrom __future__ import division\nimport torch',
            "@os.sep",
            '"doc"\nfrom __future__ import division\nimport os\nimport torch',
            "os.sep",
        ),
        (
            'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"\nimport mine',
            "@torch.load",
            'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "1"\nimport mine\nimport torch',
            "torch.load",
        ),
        ("if x:\n    import os", "@os.sep", "import os\n\nif x:\n    import os", "os.sep"),
    ],
)
def test_library_names(imports, code, new_imports, spelling):
    File(f"{imports}\ny = a\n").replace("a", code).becomes(f"{new_imports}\ny = {spelling}\n")


def test_a_local_variable_does_not_shadow_a_library_name():
    text = "import torch\nimport torch.distributed as dist\ndef f(dist):\n    return {}\n"
    File(text.format("a")).replace("a", "@torch.distributed.barrier").becomes(text.format("torch.distributed.barrier"))


def test_orphaned_imports_go_and_free_their_names():
    text = f"import unused\nimport torch\nfrom apex.parallel import {DDP[19:]}\nm = {DDP[19:]}(m)\n"
    File(text).replace("DistributedDataParallel", DDP).becomes(text.replace("apex", "torch.nn"))


def test_imports_that_others_may_read_stay():
    text = "from apex import amp\ny = {}\n"
    File(text.format("amp"), "pkg/__init__.py").replace("amp", "1").becomes(text.format(1))
    File(text.format("amp")).replace("amp", "1").becomes(text.format(1), exported={"amp"})
    File(text.format("amp, ['amp']")).replace("amp", "1").becomes("y = 1, ['amp']\n")
    text += "__all__ = ['amp']\n"
    File(text.format("amp")).replace("amp", "1").becomes(text.format(1))


def test_drop_import():
    file = File("from a import (\n    b,\n    c,\n)\n")
    statement = file.source.tree.body[0]
    file.add(e.DropImport, statement, statement.names[0]).becomes("from a import (\n    c,\n)\n")


@pytest.mark.parametrize(
    "rest",
    [
        "@first\n@second\ndef f():\n\tpass\n",
        "@(\n\tfirst\n)\ndef f():\n\tpass\n",
        "if p:\n\tq\nelif r:\n\ts\n\t# still inside\n",
        "p = 'é'; q = 2;\n",
        "p = 1; \\\nq = 2\n",
        "p = '''\n\t# text\n'''  # comment\n",
        "_ddpmigrate_statement_0 = 1\nprint(_ddpmigrate_statement_0)\n",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_what_libcst_is_not_shown_keeps_its_bytes_and_sets_the_style(rest, newline):
    def saved(statement):
        return f"def g():\n\tpass\n{rest}{statement}\n{rest}z = 0".replace("\n", newline).encode()

    assert File(saved("y = a")).enclose("y = a", "if b:").data() == saved("if b:\n\ty = a")


@pytest.mark.parametrize("odd", ["if p:\n  q\n  a\n", "match p:\n  case 1:\n        a\n"])
def test_a_new_block_is_indented_as_most_are(odd):
    text = f"{odd}def f():\n    pass\ndef g():\n    {{}}\n"
    File(text.format("y = b")).replace("a", "a").enclose("y = b", "if r:").becomes(text.format("if r:\n        y = b"))


def test_libcst_reads_only_the_statements_that_are_edited(monkeypatch):
    read, parse = [], libcst.parse_module
    monkeypatch.setattr(libcst, "parse_module", lambda text: read.append(text) or parse(text))
    text = "class A:\n    def f():\n        return far\n    def g():\n        near = 1\n        return {}\nafter = 2\n"
    File(text.format("a")).replace("a", "b").becomes(text.format("b"))
    assert {"far", "near", "after", "return"} & set("".join(read).split()) == {"return"}


def test_an_error_of_ours_names_the_file(monkeypatch):
    monkeypatch.setattr(libcst, "parse_module", lambda text: {}[0])
    with pytest.raises(EditError, match=r"lib/net\.py:1: .*KeyError"):
        File("y = a", "lib/net.py").replace("a", "b").data()
