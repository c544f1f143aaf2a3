"""Files that are broken, huge or tangled get a clear result, and the user's code is never run."""

import pytest

from codemods.index import limits
from codemods.source import MAX_BYTES
from tests.cli.support import python, snapshot
from tests.rules.support import script
from tests.support import assert_sound, migrate, write

UNREADABLE = {
    "python-2": b"print 'epoch', 1\n",
    "syntax-from-the-future": b"def f(x) -> int where x > 0: ...\n",
    "binary": bytes(range(256)) * 4,
    "null-byte": b"x = 1\0\n",
    "utf-16": "x = 1\n".encode("utf-16"),
    "undeclared-latin-1": "name = 'é'\n".encode("latin-1"),
    "unknown-encoding": b"# coding: klingon\n",
    "mixed-tabs": b"if x:\n\ty = 1\n        z = 2\n",
    "deep-brackets": b"x = " + b"(" * 5000 + b")" * 5000,
    "deep-blocks": b"".join(b" " * depth + b"if x:\n" for depth in range(500)) + b" " * 500 + b"pass\n",
    "too-large": b"#" * (MAX_BYTES + 1),
}


def lines(template, count):
    return "\n".join(template.format(n=n, next=n + 1) for n in range(count))


def calls(depth):
    chain = lines("def f{n}(m):\n    return f{next}(m)", depth)
    return {"top": f"{chain}\ndef f{depth}(m):\n    return nn.DataParallel(m)", "model": "model = f0(Net().cuda())"}


WITHIN_LIMITS = {
    "recursion": {
        "top": "def depth(n):\n    return depth(n - 1) + depth(n - 2) if n else 0\nprint(depth(len(sys.argv)))"
    },
    "mutual-recursion": {
        "top": "def a(v):\n    return b(v)\ndef b(v):\n    return a(v) if v else v\nprint(a(sys.argv))"
    },
    "list-inside-itself": {
        "setup": "state = [model.state_dict()]\nstate.append(state)",
        "end": "torch.save(state, 'a.pt')",
    },
    "lists-added-to-each-other": {
        "top": "rows = [[name] if name else [] for name in sys.argv]\nfirst = rows[0]\n"
        + lines("if sys.argv[{n}]:\n    first.extend(rows[{n}])", 60)
    },
    "wrapped-in-each-round": {
        "top": "class Learner:\n    def task(self):\n        if len(self.net.body.weight):\n"
        "            self.net = nn.DataParallel(self.net)\n        print(self.net.head, self.net(torch.ones(2, 4)))",
        "end": "learner = Learner()\nlearner.net = json.loads(sys.argv[1])\nfor task in sys.argv:\n    learner.task()",
    },
    "class-named-as-its-base": {"top": "class Net(Net):\n    pass"},
    "module-inside-itself": {"setup": "model.module.__dict__['owner'] = model.module.parent = model"},
    "methods-under-many-tests": {
        "top": "class Deep(Net):\n    def __init__(self):\n        super().__init__()\n        u = torch.ones(4)\n"
        + lines("        u = u.abs() if sys.argv[{n}] else u.exp()", 60)
        + "\n        self.u = u",
        "model": "model = nn.DataParallel(Deep().cuda())",
    },
    "result-that-is-used-twice-in-each-line": {
        "top": "class Deep(Net):\n    def forward(self, x):\n        x = self.head(self.body(x))\n"
        + lines("        x = x * x.sigmoid()", 60)
        + "\n        return x",
        "model": "model = nn.DataParallel(Deep().cuda())",
    },
    "list-that-may-grow-in-each-line": {
        "top": "rows = [1, 2]\n" + lines("rows = rows + [{n}] if sys.argv[{n}] else rows", 60)
    },
    "long-way-to-the-model": {"forward": "x = x * 2\n" * 3000 + "out = model(x)"},
    "long-way-to-the-loss": {"forward": "out = model(x)\n" + "out = out.relu()\n" * 4500},
    "hundred-calls-deep": calls(100),
    "ninety-blocks-deep": {
        "end": "".join(" " * n + "if sys.argv:\n" for n in range(90)) + " " * 90 + "torch.save(1, 'a')"
    },
    "long-elif": {"top": "if not sys.argv:\n    size = 0\n" + lines("elif sys.argv[1] == '{n}':\n    size = {n}", 150)},
    "long-table": {"top": "CLASSES = {\n" + lines("    {n}: 'class {n}',", 1000) + "\n}"},
}
BEYOND_LIMITS = {
    "list-that-doubles": {"top": "rows = [1, 2]\n" + "rows = rows + rows\n" * 60},
    "thousand-calls-deep": calls(1000),
    "long-sum": {"loss": "loss = out.mean()" + " + 1" * 2500},
    "long-method-chain": {"forward": "out = model(x)" + ".relu()" * 1200},
    "thousand-elifs": {
        "top": "if not sys.argv:\n    size = 0\n" + lines("elif sys.argv[1] == '{n}':\n    size = {n}", 1000)
    },
    "huge-constants": {"top": "size = 9 ** 9 ** 9\ntext = 'a' * 10 ** 12\nrows = [0] * 10 ** 12\nbits = 1 << 10 ** 12"},
    "calls-that-double": {
        "top": lines("def f{n}(v):\n    return f{next}(v) + f{next}(v)", 40)
        + "\ndef f40(v):\n    return v\nf0(sys.argv)"
    },
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named_and_stops_only_its_importers(name):
    outcome = migrate({"odd.py": UNREADABLE[name], "free.py": script(), "needy.py": script(top="import odd")})
    assert outcome.statuses == {"free.py": "migrated", "needy.py": "needs-person"}
    assert {("odd.py", "GEN001"), ("needy.py", "GEN002")} <= {(each.path, each.code) for each in outcome.findings}
    assert [path for path in outcome.before if outcome.after[path] != outcome.before[path]] == ["free.py"]


def test_an_unreadable_training_script_is_a_warning():
    (finding,) = migrate(script(end="print 'done'")).findings
    assert (finding.code, finding.severity, finding.line) == ("GEN001", "warning", script().count("\n"))


@pytest.mark.parametrize("data", [b"", b"\n", b"\xef\xbb\xbf", b"# DataParallel", b"'''DataParallel'''", b"\x0c\n"])
def test_an_empty_file_is_nothing_to_do(data):
    alone = migrate({"empty.py": data})
    assert (alone.statuses, alone.findings, alone.after) == ({}, [], alone.before)
    assert migrate({"empty.py": data, "train.py": script(top="import empty")}).status == "migrated"


def test_import_cycles():
    outcome = migrate(
        {
            "train.py": script(top="from first import *", model="model = wrap(Net().cuda())"),
            "first.py": "import first\nfrom second import *",
            "second.py": "import torch\nfrom first import *\ndef wrap(m):\n    return torch.nn.DataParallel(m)",
        }
    )
    assert outcome.status == "migrated"
    assert_sound(outcome)


def test_files_that_only_import_each_other():
    outcome = migrate({"train.py": script(top="import tools"), "tools.py": "def size():\n    import train"})
    assert outcome.statuses == {"train.py": "migrated"}


@pytest.mark.parametrize("name", WITHIN_LIMITS)
def test_tangled_code_is_migrated(name):
    outcome = migrate(script(**WITHIN_LIMITS[name]))
    assert outcome.status == "migrated", outcome.findings
    assert_sound(outcome)


def test_a_huge_generated_module_is_imported_and_left_alone():
    table = "ROWS = [\n" + lines("    ({n}, 'row {n}'),", 20_000) + "\n]"
    outcome = migrate({"train.py": script(top="from table import ROWS"), "table.py": table})
    assert outcome.status == "migrated"
    assert outcome.after["table.py"] == outcome.before["table.py"]


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_absurd_code_is_migrated_or_refused_by_name(name):
    outcome = migrate(script(**BEYOND_LIMITS[name]))
    if outcome.after == outcome.before:
        assert outcome.codes & {"GEN001", "GEN004"}
    else:
        assert "DistributedDataParallel(" in outcome.after["train.py"].decode()


def power_iterations(count):
    return script(
        top="class Normed(Net):\n    def forward(self, x):\n        u = torch.ones(4)\n"
        + lines("        u = F.normalize(u)\n        self.head.weight.data.mul_(u)", count)
        + "\n        return self.head(self.body(x))",
        model="model = nn.DataParallel(Normed().cuda())",
    )


def test_changes_of_weights_share_one_search(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEARCHED", 100_000)  # a search for each would see half a million
    assert migrate(power_iterations(1000)).status == "migrated"


def test_an_analysis_that_searches_too_much_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEARCHED", 1000)
    outcome = migrate({"large.py": power_iterations(1000), "small.py": script()})
    assert outcome.statuses == {"large.py": "needs-person", "small.py": "migrated"}
    assert any(each.code == "GEN004" and "more than 1,000 values" in each.message for each in outcome.findings)


@pytest.mark.parametrize(("command", "status"), [("check", 1), ("diff", 1), ("rewrite", 0)])
def test_the_users_code_is_never_run(command, status, tmp_path):
    trap = b"open('it-ran', 'w').close()\n"
    names = ("setup", "conftest", "sitecustomize", "libcst", "typer", "codemods", "tools/__init__")
    write({"train.py": script(top="import tools\neval(\"open('it-ran', 'w')\")").encode()}, tmp_path)
    write({f"{name}.py": trap for name in names}, tmp_path)
    before = snapshot(tmp_path)
    # -I keeps the working folder off the path, as the installed command does.
    result = python("-I", "-m", "ddpmigrate", command, ".", cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert snapshot(tmp_path).keys() - {"ddp_utils.py"} == before.keys()
