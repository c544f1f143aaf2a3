"""A program that is beyond the limits costs a bounded time, and what it may run is left alone."""

import pytest

from codemods import Options, plan_migration
from codemods.index import limits
from tests.rules.support import script
from tests.support import migrate

FRAMEWORK = (
    "import torch\n"
    "def wrap(model):\n    return torch.nn.DataParallel(model.cuda())\n"
    "def small():\n    return 1\n"
    "def huge():\n" + "    small()\n" * 1000
)


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr("codemods.index.memory.MAX_STEPS", 1000)


def plan(scripts, targets=None):
    files = {path: text.encode() for path, text in {"framework.py": FRAMEWORK, **scripts}.items()}
    migration = plan_migration(files, Options(), targets)
    return {each.entry: each.status for each in migration.programs}, migration


def trainer(first="", model="model = nn.DataParallel(Net().cuda())"):
    return script(top=f"import framework\n{first}", model=model)


@pytest.mark.parametrize("targets", [None, ["good.py"]])
def test_a_line_that_a_refused_program_may_reach_is_not_edited(few_steps, targets):
    wrap = "model = framework.wrap(Net())"
    statuses, migration = plan({"good.py": trainer(model=wrap), "huge.py": trainer("framework.huge()", wrap)}, targets)
    assert statuses["good.py"] == "needs-person"
    assert [each.path for each in migration.findings if each.code == "GEN005"] == ["framework.py"]
    assert not migration.render()


def test_a_refused_program_blocks_no_edit_of_a_file_that_it_does_not_import(few_steps):
    statuses, migration = plan({"good.py": trainer(), "huge.py": trainer("framework.huge()")})
    assert statuses == {"good.py": "migrated", "huge.py": "needs-person"}
    assert list(migration.render()) == ["good.py"]


@pytest.mark.parametrize(
    ("refused", "last", "targets", "status"),
    [
        ("ab", "z.py", None, "migrated"),
        ("abc", "z.py", None, "needs-person"),
        ("abc", "z.py", ["z.py"], "migrated"),
        (["tools/a", "tools/b", "tools/c"], "z.py", None, "migrated"),
    ],
)
def test_a_framework_is_given_up_after_three_refusals(few_steps, refused, last, targets, status):
    scripts = {f"{name}.py": trainer("framework.huge()") for name in refused}
    statuses, migration = plan({**scripts, last: trainer(), "zz_unrelated.py": script()}, targets)
    assert statuses[last] == status
    assert targets or statuses["zz_unrelated.py"] == "migrated"
    reasons = [each.message for each in migration.findings if each.path == last and each.code == "GEN004"]
    assert ["a.py, b.py, c.py went beyond" in each for each in reasons] == [True] * (status != "migrated")


def registry(entries, **slots):
    known = ", ".join(f"'known{number}': 0" for number in range(20))
    stores = "".join(f"table[sys.argv[1]] = sys.argv[{number}]\n" for number in range(entries))
    return script(top=f"table = {{{known}}}\n{stores}", **slots)


def test_a_registry_takes_work_in_proportion_to_its_entries(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEARCHED", 200_000)  # with all its earlier values in each entry, 900,000
    assert migrate(registry(300)).status == "migrated"


def test_replacing_settings_counts_as_searching(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEARCHED", 20_000)
    assert migrate(registry(300)).blockers == {"GEN004"}


@pytest.mark.parametrize(("later", "exchange"), [(0, "mean_over_ranks("), (50, "gather_equal(")])
def test_a_figure_is_not_lost_among_the_entries_of_a_registry(later, exchange):
    stores = "table[sys.argv[2]] = loss.item()\n" + "table[sys.argv[3]] = sys.argv[4]\n" * later
    update = f"opt.zero_grad()\nloss.backward()\nopt.step()\n{stores}opt.param_groups[0]['lr'] = table['known0']"
    assert exchange in migrate(registry(50, update=update)).code()


def test_the_moves_of_many_models_are_searched_once(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEARCHED", 100_000)
    built = "".join(f"    {number}: lambda: nn.DataParallel(moved()),\n" for number in range(150))
    gpu = "torch.cuda.is_available()" + " and sys.argv[1] != 'cpu'" * 10
    top = f"def moved():\n    net = Net()\n    if {gpu}:\n        net.cuda()\n    return net\nZOO = {{\n{built}}}"
    assert migrate(script(top=top, model="model = ZOO[int(sys.argv[1])]()")).status == "migrated"
