import os
from pathlib import Path

import pytest

from tests.cli.support import snapshot, write


@pytest.mark.parametrize(
    ("paths", "targets"),
    [
        (["tools/train.py"], {"tools/train.py"}),
        (["lib"], {"lib/model.py"}),
        (["lib/model.py", "./top.py", "top.py"], {"lib/model.py", "top.py"}),
        ([".", "lib"], {"tools/train.py", "lib/model.py", "top.py"}),
    ],
)
@pytest.mark.parametrize("marker", [".git/HEAD", ".git", "pyproject.toml"])
def test_the_whole_project_is_read_for_any_part_of_it(run, engine, marker, paths, targets):
    write({marker: "", "tools/train.py": "", "lib/model.py": "", "top.py": ""})
    run("check", *paths)
    assert (engine.files, engine.targets) == ({"tools/train.py", "lib/model.py", "top.py"}, targets)


def test_a_setup_py_inside_a_checkout_is_not_its_root(run, engine):
    write({".git/HEAD": "", "train.py": "", "lib/setup.py": "", "lib/nms.py": ""})
    run("check", "lib/nms.py")
    assert "train.py" in engine.files


@pytest.mark.parametrize(
    ("files", "read"),
    [
        pytest.param({"a/x.py": "import y", "a/y.py": "", "b/y.py": ""}, {"x.py", "y.py"}, id="neighbours"),
        pytest.param({"a/x.py": "import apex", "apex/setup.py": ""}, {"x.py"}, id="a-checkout-of-a-library"),
        pytest.param({"a/x.py": "import data", "data/0.jpg": ""}, {"x.py"}, id="a-folder-without-code"),
        pytest.param({"a/x.py": "from lib import y", "lib/y.py": ""}, {"a/x.py", "lib/y.py"}, id="imports-upwards"),
        pytest.param({"a/x.py": "", "train.py": "from a import x"}, {"a/x.py", "train.py"}, id="imported-from-above"),
        pytest.param({"a/x.py": "", "a/__init__.py": ""}, {"a/x.py", "a/__init__.py"}, id="package"),
        pytest.param({"a/x.py": "sys.path.append('..')", "a/LICENSE": "", "b/y.py": ""}, {"x.py"}, id="stray-sys-path"),
        pytest.param({"a/x.py": "sys.path.append('../lib')", "lib/y.py": ""}, {"a/x.py", "lib/y.py"}, id="sys-path"),
    ],
)
def test_loose_scripts_reach_as_far_as_their_imports(run, engine, files, read):
    write(files)
    run("check", "a/x.py")
    assert engine.files == read


def test_a_home_folder_under_version_control_is_no_project(run, engine, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    write({".git/HEAD": "", "a/train.py": "", "b/other.py": ""})
    run("check", "a/train.py")
    assert engine.files == {"train.py"}


def test_separate_projects_in_one_run(run, engine):
    write({"a/train.py": "OLD", "b/train.py": "OLD", "c/train.py": "OLD"})
    run("rewrite", "a", "b/train.py")
    assert snapshot() == {"a/train.py": b"NEW", "b/train.py": b"NEW", "c/train.py": b"OLD"}


def test_ignored_files_and_environments_are_skipped(run, engine):
    write({".gitignore": "\ufeffbuild/\r\n*_gen.py\r\n", "sub/.gitignore": "!\n[z-a]\n\\\n!keep_gen.py\n/local.py\n"})
    skipped = ["build/a.py", "a_gen.py", "sub/local.py", ".tox/a.py", "env/a.py", "conda/a.py"]
    write(dict.fromkeys([*skipped, "env/pyvenv.cfg", "conda/conda-meta/history", "local.py", "sub/keep_gen.py"], ""))
    run("check", ".")
    assert engine.files == {"local.py", "sub/keep_gen.py"}


def test_a_gitignore_that_lists_what_to_keep(run, engine):
    write({".gitignore": "*\n!*/\n!*.py\n*_gen.py\n", "src/nets/a.py": "", "src/a_gen.py": ""})
    run("check", ".")
    assert engine.files == {"src/nets/a.py"}


def test_ignored_code_is_read_if_it_is_imported(run, engine):
    write({".gitignore": "data/\nruns/\n", "train.py": "from data import loader", "runs/train.py": ""})
    write({"data/loader.py": "from .sub import (\n deep)", "data/sub/deep.py": "", "data/raw/tool.py": ""})
    run("check", ".")
    assert (engine.files, engine.targets) == ({"train.py", "data/loader.py", "data/sub/deep.py"}, {"train.py"})


@pytest.mark.parametrize(
    ("source", "read"), [("", {"train.py", "a.py"}), ("import lib", {"scratch/train.py", "scratch/a.py", "lib.py"})]
)
def test_an_ignored_folder_is_its_own_project_unless_it_imports_the_checkout(run, engine, source, read):
    write({".git/HEAD": "", ".gitignore": "scratch/", "setup.cfg": "", "lib.py": ""})
    write({"scratch/train.py": source, "scratch/a.py": ""})
    run("check", "scratch/train.py")
    assert (engine.files, len(engine.targets)) == (read, 1)


def test_an_installed_package_is_read_without_its_neighbours(run, engine):
    write({"site-packages/a/__init__.py": "import b", "site-packages/b/__init__.py": ""})
    run("check", "site-packages/a")
    assert engine.files == {"__init__.py"}


def test_exclude_holds_for_named_files_too(run, engine):
    write({"pyproject.toml": "[tool.ddpmigrate]\nexclude = ['legacy']", "legacy/a.py": "OLD", "b.py": "", "c.py": ""})
    run("check", "legacy/a.py", "b.py")
    assert engine.targets == {"b.py"}
    run("check", ".", "--exclude", "./b.py,c*")
    assert engine.targets == {"legacy/a.py"}


def test_an_excluded_file_is_never_changed(run, engine):
    write({"train.py": "import vendor\nOLD\nSHARED vendor.py", "vendor.py": "OLD"})
    before = snapshot()
    result = run("rewrite", ".", "--exclude", "vendor.py")
    assert (result.status, snapshot()) == (2, before)
    assert "vendor.py is excluded" in result.err


def test_scripts_without_a_suffix_are_known_by_their_first_line(run, engine):
    write({"train": "#!/usr/bin/env python3\n", "README": "hello"})
    assert "README is not a Python file" in run("check", "train", "README").err
    assert engine.targets == {"train"}


def test_odd_entries_do_not_stop_the_walk(run, engine):
    write({"train.py": "import loop", "folder.py/a.py": ""})
    os.mkfifo("pipe.py")
    Path("dangling.py").symlink_to("nowhere")
    Path("self.py").symlink_to("self.py")
    Path("loop").symlink_to(".")
    assert run("check", ".").status == 0
    assert engine.files == {"train.py", "folder.py/a.py"}
    assert "pipe.py is neither a file nor a folder" in run("check", "pipe.py").err


@pytest.mark.parametrize("name", ["run.sh", "requirements.txt", "plots.ipynb"])
def test_a_huge_file_is_named_and_not_read(run, engine, name):
    write({"train.py": "OLD", name: ""})
    os.truncate(name, 2**32)
    result = run("rewrite", ".")
    assert (result.status, Path("train.py").read_text()) == (0, "NEW")
    assert f"{name} is larger than" in result.err


def test_endless_folders_are_refused(run, engine):
    write({"train.py": "OLD", "d/" * 101 + "a.py": ""})
    result = run("rewrite", ".")
    assert (result.status, Path("train.py").read_text()) == (2, "OLD")
    assert "more than 100 deep" in result.err
    assert run("rewrite", ".", "--exclude", "d").status == 0


def test_links_are_not_followed_out_of_the_project(run, engine):
    write({"../outside/lib.py": "OLD", "train.py": "import lib, outside\nOLD"})
    Path("lib.py").symlink_to("../outside/lib.py")
    Path("outside").symlink_to("../outside")
    assert "lib.py is a link that leads out of the project" in run("rewrite", ".").err
    assert engine.files == {"train.py"}
    assert run("rewrite", "lib.py").status == 2
    assert snapshot("../outside") == {"lib.py": b"OLD"}


def test_a_link_inside_the_project_stays_a_link(run, engine):
    write({".git/HEAD": "", "common/lib.py": "OLD", "a/train.py": "import lib\nOLD\nSHARED a/lib.py"})
    Path("a/lib.py").symlink_to("../common/lib.py")
    assert run("rewrite", "a").status == 0
    assert Path("a/lib.py").is_symlink()
    assert Path("common/lib.py").read_text() == "NEW"
