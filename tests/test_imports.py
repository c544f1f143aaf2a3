"""Of several modules with one name, the one that the script would import is migrated."""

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


def test_a_module_that_its_package_imports_is_no_script():
    files = {
        "zoo/__init__.py": "from . import nets",
        "zoo/nets.py": "import torch\nfrom . import names\nprint(torch.nn.DataParallel(torch.nn.Linear(4, 4)))",
        "zoo/names.py": "",
        "train.py": script(top="import zoo"),
    }
    assert list(migrate(files).statuses) == ["train.py"]
