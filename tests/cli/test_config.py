import pytest

from codemods import Options
from tests.cli.support import write

SETTINGS = '[tool.ddpmigrate]\nselect = ["RUN"]\nignore = ["RUN501"]\ntarget-torch = "2.4"\nsync-bn = true\n'


@pytest.mark.parametrize("text", [SETTINGS, "\ufeff" + SETTINGS.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_settings_are_found_above_the_path(run, engine, text):
    write({"pyproject.toml": text, "tools/train.py": ""})
    run("check", "tools/train.py")
    assert engine.options == Options(target_torch=(2, 4), sync_bn=True, select=("RUN",), ignore=("RUN501",))


def test_flags_win(run, engine):
    write({"pyproject.toml": SETTINGS, "requirements.txt": "torch==2.8.0", "train.py": ""})
    run("check", ".", "--select", "run502,RUN503", "--ignore", "RUN504", "--no-sync-bn", "--target-torch", "1.13.1")
    assert engine.options == Options(target_torch=(1, 13), select=("RUN502", "RUN503"), ignore=("RUN504",))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sync_bn = true", "Did you mean 'sync-bn'?"),
        ("colour = 1", "unknown key 'colour'"),
        ("target-torch = 2.10", 'must be a string, such as "2.4"'),
        ('select = "RUN"', "must be a list of strings"),
        ("exclude = [1]", "must be a list of strings"),
        ('ignore = ["XYZ"]', "no code starts with 'XYZ'"),
        ("select = [", "not valid TOML"),
    ],
)
def test_bad_settings(run, line, message):
    write({"pyproject.toml": f"[tool.ddpmigrate]\n{line}\n", "train.py": ""})
    result = run("check", ".")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("files", "release"),
    [
        ({"requirements.txt": "torch\ntorchvision>=2.5\npytorch-lightning==2.5\nopen_clip_torch==2.9"}, None),
        ({"requirements.txt": "# torch==2.5\ntorch<2.6"}, None),
        ({"requirements.txt": "\ufefftorch==2.10.0+cu121\r\n"}, (2, 10)),
        ({"requirements.txt": "Torch[opt] <3, >= 2.4 ; python_version > '3.8'"}, (2, 4)),
        ({"requirements.txt": "torch>=1.12", "requirements-dev.txt": "torch==2.5"}, (1, 12)),
        ({"requirements/base.txt": "torch~=2.5"}, (2, 5)),
        ({"pyproject.toml": '[project]\ndependencies = ["numpy", "torch>=2"]'}, (2, 0)),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "^2.4"'}, (2, 4)),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = {version = ">=2.6", source = "a"}'}, (2, 6)),
        ({"setup.py": "raise SystemExit(9)\nsetup(install_requires=['torch>=2.4.1'])"}, (2, 4)),
        ({"environment.yml": "dependencies:\n  - pytorch::pytorch=2.5.1=py3.10"}, (2, 5)),
    ],
)
def test_the_requirements_decide_the_target(run, engine, files, release):
    write({**files, "train.py": ""})
    run("check", ".")
    assert engine.options.target_torch == release


def test_apex_in_a_requirement_list_is_pointed_out(run, engine):
    write({"train.py": "OLD", "requirements.txt": "# apex\napexcharts\napex==0.1", "Dockerfile": "RUN cd apex"})
    out = run("rewrite", ".").out
    assert "requirements.txt:3:1: RUN505" in out
    assert "Dockerfile:1:8: RUN505" in out
