"""The modules that a script would import are migrated, among namesakes and through computed names."""

import pytest

from tests.rules.support import script
from tests.support import assert_sound, migrate

SAVING = "import torch\ndef save(model):\n    torch.save(model.state_dict(), 'last.pt')\n"


@pytest.mark.parametrize(
    ("top", "meant", "others"),
    [
        pytest.param("", "big/utils.py", ["utils.py", "big/lib/utils.py"], id="beside-the-script"),
        pytest.param("", "utils.py", ["big/lib/utils.py", "big/lib/__init__.py"], id="above-before-a-package"),
        pytest.param("", "big/lib/utils.py", ["big/lib/__init__.py", "small/utils.py"], id="own-before-a-neighbour's"),
        pytest.param("sys.path.append('../new')", "new/utils.py", ["lib/utils.py", "big/a/utils.py"], id="named"),
        pytest.param(
            "sys.path.insert(0, os.path.join(os.path.dirname(__file__), '..', 'src', 'v2'))",
            "src/v2/utils.py",
            ["src/v1/utils.py", "src/utils.py"],
            id="named-in-pieces",
        ),
    ],
)
def test_the_module_that_is_meant_gets_the_edit(top, meant, others):
    files = {path: "" if path.endswith("__init__.py") else SAVING for path in (meant, *others)}
    outcome = migrate({**files, "big/train.py": script(top=f"{top}\nfrom utils import save", end="save(model)")})
    assert [path for path in files if outcome.after[path] != outcome.before[path]] == [meant]
    assert "GEN006" not in outcome.codes
    assert_sound(outcome)


def test_two_scripts_of_one_folder_may_name_different_folders():
    files = {f"{name}/utils.py": SAVING for name in ("a", "b", "c")}
    for name in ("b", "c"):
        top = f"sys.path.append('{name}')\nfrom utils import save"
        files[f"train_{name}.py"] = script(top=top, end="save(model)")
    outcome = migrate(files)
    assert ["is_main_process" in outcome.code(f"{name}/utils.py") for name in "abc"] == [False, True, True]


def test_a_guess_between_equally_near_modules_is_reported():
    files = {"a/utils.py": SAVING, "b/utils.py": SAVING}
    outcome = migrate({**files, "train.py": script(top="from utils import save", end="save(model)")})
    messages = [each.message for each in outcome.findings if each.code == "GEN006"]
    assert messages == ["we take this for a/utils.py, but b/utils.py fits too"]


def test_a_copy_of_a_library_in_a_distant_package_is_not_the_library():
    copy = {"old/tools/kit/__init__.py": "", "old/tools/kit/saver/__init__.py": SAVING}
    outcome = migrate({**copy, "big/train.py": script(top="from saver import save", end="save(model)")})
    assert all(outcome.after[path] == outcome.before[path] for path in copy)


def test_a_module_that_its_package_imports_is_no_script():
    files = {
        "zoo/__init__.py": "from . import nets",
        "zoo/nets.py": "import torch\nfrom . import names\nprint(torch.nn.DataParallel(torch.nn.Linear(4, 4)))",
        "zoo/names.py": "",
        "train.py": script(top="import zoo"),
    }
    assert list(migrate(files).statuses) == ["train.py"]


LOADING = """
    import torch
    def build():
        net = torch.nn.Linear(4, 4)
        net.load_state_dict(torch.load('a.pt'))
        return net
"""
ZOO = {"zoo/__init__.py": "", "zoo/small_net.py": LOADING, "zoo/large_net.py": LOADING, "zoo/notes.py": LOADING}


def built_by(maker, **more):
    top = "import importlib\nname = sys.argv[1]"
    return migrate({**ZOO, **more, "train.py": script(top=top, model=f"model = nn.DataParallel({maker}().cuda())")})


@pytest.mark.parametrize(
    ("name", "followed"),
    [
        ("'zoo.' + name + '_net'", {"small_net", "large_net"}),
        ("f'zoo.{name}_net'", {"small_net", "large_net"}),
        ("'zoo.%s_net' % name", {"small_net", "large_net"}),
        ("'zoo.{}'.format(name)", {"small_net", "large_net", "notes"}),
        ("'zoo.small_net' if name else 'zoo.notes'", {"small_net", "notes"}),
        ("f'.{name}_net', 'zoo'", {"small_net", "large_net"}),
        ("'.notes', package='zoo'", {"notes"}),
        ("'.' + name, __name__", set()),
        ("'other.' + name", set()),
        ("name", set()),
    ],
)
def test_each_module_that_fits_a_computed_name_is_followed(name, followed):
    outcome = built_by(f"importlib.import_module({name}).build")
    assert {path[4:-3] for path in ZOO if "map_location" in outcome.code(path)} == followed
    assert ("DDP192" in outcome.codes) == (not followed)
    assert_sound(outcome)


@pytest.mark.parametrize("name", ["'zoo.%s.net' % name", "f'zoo.{name}.net'", "'zoo.' + name + '.net'"])
def test_a_computed_name_may_have_its_unknown_part_in_the_middle(name):
    files = {"zoo/a/__init__.py": "", "zoo/a/net.py": LOADING, "zoo/b/net.py": LOADING, "zoo/b/other.py": LOADING}
    outcome = built_by(f"importlib.import_module({name}).build", **files)
    assert {path for path in {**ZOO, **files} if "map_location" in outcome.code(path)} == {
        "zoo/a/net.py",
        "zoo/b/net.py",
    }
    assert "DDP192" not in outcome.codes


def test_a_package_that_imports_its_folder_in_a_loop_gives_an_unseen_model():
    package = "import importlib, os\nNETS = {}\nfor it in os.listdir():\n    importlib.import_module('zoo.' + it)"
    outcome = built_by("importlib.import_module('zoo').NETS[name]", **{"zoo/__init__.py": package})
    assert "DDP192" in outcome.codes
    assert "DDP161" not in outcome.codes


def test_a_module_that_fits_and_does_not_parse_is_unseen():
    outcome = built_by("importlib.import_module('zoo.' + name).build", **{"zoo/old.py": "print 'a'"})
    assert outcome.status == "migrated"
    assert {"DDP161", "DDP192"} <= outcome.codes


@pytest.mark.parametrize("imports", ["import zoo.small_net", "from . import small_net"])
def test_eval_of_a_name_in_a_package_reaches_what_that_has_imported(imports):
    model = "model = nn.DataParallel(eval('zoo.' + sys.argv[1] + '.build')().cuda())"
    outcome = migrate({**ZOO, "zoo/__init__.py": imports, "train.py": script(top="import zoo", model=model)})
    assert [path for path in ZOO if "map_location" in outcome.code(path)] == ["zoo/small_net.py"]
    assert "DDP192" not in outcome.codes


@pytest.mark.parametrize("name", ["'net_' + sys.argv[1]", "'net_a' if sys.argv else 'net_b'"])
def test_a_model_that_is_moved_through_a_computed_name_is_seen(name):
    top = "class Task:\n    def __init__(self, net):\n        self.net_a = net"
    outcome = migrate(script(top=top, after_epoch=f"getattr(Task(model), {name}).cpu().cuda()"))
    assert "model = Replica(" in outcome.code()


@pytest.mark.parametrize(("addition", "is_reported"), [("insert(0, 'v2')", True), ("append('v2')", False)])
def test_a_folder_that_may_hide_the_scripts_own_module_is_reported(addition, is_reported):
    train = script(top=f"sys.path.{addition}\nimport utils")
    assert ("GEN006" in migrate({"train.py": train, "utils.py": "", "v2/utils.py": ""}).codes) == is_reported


@pytest.mark.parametrize(("library", "may_lack"), [("fancy_losses", True), ("torchvision", False)])
def test_what_stands_in_for_a_missing_library_is_migrated_too(library, may_lack):
    top = f"try:\n    import {library}\n    HAS_IT = True\nexcept ImportError:\n    HAS_IT = False"
    outcome = migrate(script(top=top, end="if not HAS_IT:\n    torch.save(model.state_dict(), 'last.pt')"))
    assert ("is_main_process()" in outcome.code()) == may_lack
