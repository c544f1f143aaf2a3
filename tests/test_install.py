"""ddpmigrate as it is installed, in an environment of its own, with and without a user's package called `codemods`."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling import build

from tests.cli.support import CLASSIFIER, REPOSITORY, write

THEIRS = {"codemods/__init__.py": "", "codemods/engine.py": "OWNER = 'user'\n"}
# What setuptools writes for an editable install: a finder that is asked after all of `sys.path`.
FINDER = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{folder!r}]) if name == "codemods" else None

sys.meta_path.append(Finder)
"""
USES_OURS = """
from codemods import Options, plan_migration

with open("train.py", "rb") as file:
    changed: dict[str, bytes] = plan_migration({"train.py": file.read()}, Options()).render()
print(*changed)
"""


@dataclass
class Environment:
    python: Path
    packages: Path
    project: Path
    variables: dict

    def run(self, *argv):
        return subprocess.run(
            [self.python, *argv], cwd=self.project, env=self.variables, capture_output=True, text=True, timeout=300
        )


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("wheel", "editable")}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(REPOSITORY)
        return {kind: folder / getattr(build, f"build_{kind}")(folder) for kind, folder in folders.items()}


@pytest.fixture(params=["wheel", "editable"])
def installed(request, wheels, tmp_path):
    """The dependencies are borrowed from the environment of the tests."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    with ZipFile(wheels[request.param]) as wheel:
        wheel.extractall(packages)
    write({"dependencies.pth": sysconfig.get_path("purelib")}, packages)
    write({"project/train.py": CLASSIFIER}, tmp_path)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return Environment(tmp_path / "env/bin/python", packages, tmp_path / "project", variables)


def test_the_wheel_has_types_and_a_licence_and_claims_only_our_own_name(wheels):
    with ZipFile(wheels["wheel"]) as wheel:
        names = wheel.namelist()
    assert {"ddpmigrate/py.typed", "ddpmigrate/_engine/codemods/py.typed"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    assert [name for name in names if not name.lstrip("_").startswith("ddpmigrate")] == []


def test_codemods_is_ours_where_the_user_has_none(installed):
    write({"use.py": USES_OURS}, installed.project)
    result = installed.run("use.py")
    assert "train.py" in result.stdout, result.stderr
    assert "Before:" in installed.run("-m", "ddpmigrate", "explain", "DDP101").stdout


def test_a_type_checker_finds_both_packages(installed):
    write({"use.py": "import ddpmigrate.errors, codemods\ncodemods.Options(partial='yes')\n"}, installed.project)
    command = [sys.executable, "-m", "mypy", "--python-executable", installed.python, "use.py"]
    result = subprocess.run(command, cwd=installed.project, env=installed.variables, capture_output=True, text=True)
    assert "[arg-type]" in result.stdout
    assert "Found 1 error" in result.stdout


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("place", ["working-folder", "pythonpath", "installed", "editable-path", "editable-finder"])
def test_the_user_gets_their_codemods_and_the_command_gets_ours(installed, tmp_path, place, has_init):
    folder = {"working-folder": installed.project, "installed": installed.packages}.get(place, tmp_path / "theirs")
    write({name: text for name, text in THEIRS.items() if has_init or text}, folder)
    if place == "pythonpath":
        installed.variables["PYTHONPATH"] = str(folder)
    elif place == "editable-path":
        write({"theirs.pth": str(folder)}, installed.packages)
    elif place == "editable-finder":
        write({"theirs.pth": "import finder", "finder.py": FINDER.format(folder=str(folder))}, installed.packages)
    theirs = installed.run("-c", "from codemods.engine import OWNER; print(OWNER)")
    assert (theirs.stdout, theirs.stderr) == ("user\n", "")
    ours = installed.run("-m", "ddpmigrate", "check", "train.py")
    assert "train.py: would be migrated" in ours.stderr


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_a_verified_script_gets_its_own_codemods(installed):
    write(THEIRS, installed.packages)
    write({"train.py": CLASSIFIER + b"from codemods.engine import OWNER\n"}, installed.project)
    result = installed.run("-m", "ddpmigrate", "verify", "train.py")
    assert result.returncode == 0, result.stdout + result.stderr
