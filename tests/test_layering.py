"""Who may import whom."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def imports_of(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT).as_posix(), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path.relative_to(ROOT).as_posix(), f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden", "except_in"),
    [
        ("codemods", "torch ddpmigrate subprocess shutil typer rich", ()),
        ("codemods/index", "libcst codemods.model codemods.rules codemods.rewrite codemods.engine", ()),
        ("codemods/model", "libcst codemods.rules codemods.rewrite codemods.engine", ()),
        ("codemods/rules", "libcst codemods.rewrite codemods.engine", ()),
        ("ddpmigrate", "torch", ("ddpmigrate/verify/probe/",)),
        ("ddpmigrate", "libcst codemods.index codemods.model codemods.rules codemods.rewrite", ()),
        ("ddpmigrate", "ddpmigrate.cli", ("ddpmigrate/__main__.py",)),
        ("ddpmigrate/project", "ddpmigrate.plan ddpmigrate.report ddpmigrate.commands ddpmigrate.verify", ()),
        ("ddpmigrate/report", "ddpmigrate.commands ddpmigrate.workspace ddpmigrate.trial", ()),
        ("ddpmigrate/verify", "codemods ddpmigrate.plan ddpmigrate.commands ddpmigrate.codes", ()),
    ],
)
def test_imports_point_down(folder, forbidden, except_in):
    prefixes = tuple(f"{name}." for name in forbidden.split())
    imports = list(imports_of(folder))
    assert imports
    assert [
        (path, name) for path, name in imports if f"{name}.".startswith(prefixes) and not path.startswith(except_in)
    ] == []
