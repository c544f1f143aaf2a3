"""A large project is folded, and planned in lots. Neither may change what its programs become."""

import ast
import gc

import pytest

from codemods import Options, jobs, plan_migration
from codemods.index import modules
from codemods.index.folding import Folded, fold
from codemods.index.modules import Project
from codemods.index.trace import Trace
from codemods.jobs import in_turn
from codemods.lot import plan_lot
from codemods.source import Source
from tests.rules.support import script
from tests.support import CASES, assert_sound, migrate, old_program

AWKWARD = '''\
import functools

@functools.cache
def decorated(a,
              b=(1,
                 2)):  # é
    """Two
lines."""
    return a + b
def one_line(): return "é"; pass
class Tabs:
\tdef method(self):
\t\tdef inner():
\t\t\treturn 1
\t\treturn inner
\tasync def waits(self): pass
def imports():
    import os
    return os
\fdef after_form_feed(): pass
def last(): return \\
    1'''


def test_a_folded_tree_reads_as_the_whole_one():
    source = Source("a.py", AWKWARD.encode())
    fold(source)
    folded = [node.name for node in (*source.tree.body, *source.tree.body[3].body) if type(node) is Folded]
    assert folded == ["decorated", "one_line", "imports", "last", "method"]
    assert set(source.imports) <= set(ast.walk(source.tree))
    assert ast.dump(source.tree, include_attributes=True) == ast.dump(ast.parse(AWKWARD), include_attributes=True)


@pytest.mark.parametrize("name", CASES)
def test_folding_changes_no_result(name, monkeypatch):
    whole = migrate(old_program(name))
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    folded = migrate(old_program(name))
    assert (folded.after, folded.findings) == (whole.after, whole.findings)


@pytest.mark.parametrize("in_one_folder", [False, True])
def test_lots_are_migrated_as_one_project_is(in_one_folder, monkeypatch):
    names = ["classifier", "contrastive", "detector", "trainer-package", "shared-loader-factory"]
    files = {f"{name}/{path}": data for name in names for path, data in old_program(name).items()}
    if in_one_folder:
        files |= {f"trainer-package/{name}.py": old_program(name)["train.py"] for name in names[:2]}
    together = migrate(files)
    monkeypatch.setattr(jobs, "JOB_BYTES", 1)
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    assert len(modules.Project(files).lots(None)) >= len(names)
    apart = migrate(files)
    assert apart.decisions == together.decisions
    assert set(apart.statuses.values()) == {"migrated"}
    assert_sound(apart)


def traces_in_memory(files):
    """The migration and those that planning leaves, with the collector off as the command has it."""
    gc.collect()
    gc.disable()
    try:
        before = {each for each in gc.get_objects() if type(each) is Trace}
        migration = plan_migration(files, Options())
        return migration, [each for each in gc.get_objects() if type(each) is Trace and each not in before]
    finally:
        gc.enable()


def test_one_lot_is_in_memory_at_a_time(monkeypatch):
    monkeypatch.setattr(jobs, "JOB_BYTES", 1)
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    files = {}
    for name in "abcde":
        files[f"{name}/train.py"] = script(top="import shared").encode()
        files[f"{name}/shared.py"] = b"NAME = 'DataParallel'"
        files[f"{name}/unrelated.py"] = b"import shared\nprint(shared.NAME)"
    migration, traces = traces_in_memory(files)
    left = {each.entry.path for each in traces}
    assert len(migration.programs) == 5
    assert "e/train.py" in left
    assert all(path.startswith("e/") for path in left)


def test_nothing_of_a_program_outlives_its_migration():
    plan_migration({"forgotten.py": script().encode()}, Options()).render()
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Source and each.path == "forgotten.py"]


def test_a_program_that_only_asks_about_ranks_is_listed_but_not_kept(monkeypatch):
    files = {"tool.py": b"import torch\nprint(torch.distributed.is_available(), 'DataParallel')"}
    whole = plan_migration(files, Options())
    monkeypatch.setattr(jobs, "LARGE_BYTES", 0)
    folded, traces = traces_in_memory(files)
    assert len(whole.programs) == 1
    assert (folded.programs, [len(each.ops) for each in traces]) == (whole.programs, [0])


def test_a_large_trace_is_freed_when_its_program_is_followed_again(monkeypatch):
    setup = "last = {'mean': 0}\ndef put(holder, key, value):\n    holder[key] = value"
    files = {"train.py": script(setup=setup, after_epoch="print(last['mean'])\nput(last, 'mean', loss)").encode()}
    assert len(traces_in_memory(files)[1]) == 2
    monkeypatch.setattr(Trace, "is_large", True)
    assert len(traces_in_memory(files)[1]) == 1


def test_a_refused_program_is_named_after_its_trace_is_freed(monkeypatch):
    monkeypatch.setattr("codemods.index.memory.MAX_STEPS", 60)
    monkeypatch.setattr("codemods.index.trace._MANY_OPS", 1)
    files = {"train.py": script().encode()}
    [plan] = plan_lot(Project(files, in_turn), ["train.py"], Options(), None)
    assert not plan.program.trace.ops
    assert [each.code.id for each in plan.blockers] == ["GEN004"]
    assert plan.report().status == "needs-person"
