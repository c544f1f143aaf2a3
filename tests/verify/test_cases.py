"""Every case's reference passes, and each of its mistakes fails."""

import json
import shutil
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "fixtures" / "cases"
CASES = {path.parent: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/case.json"))}


@pytest.mark.parametrize(
    ("folder", "mistake"),
    [
        pytest.param(folder, mistake, id=f"{folder.name}-{mistake or 'reference'}")
        for folder, case in CASES.items()
        for mistake in (None, *case["mistakes"])
    ],
)
def test_case(trees, folder, mistake):
    case = CASES[folder]
    entry = case.get("entry", "train.py")
    shutil.copytree(folder / "old", trees.old)
    shutil.copytree(folder / "reference", trees.new)
    for name, right, wrong in case["mistakes"].get(mistake, ()):
        source = (trees.new / name).read_text()
        assert right in source
        (trees.new / name).write_text(source.replace(right, wrong))
    if "setup_args" in case:
        trees.leave_checkpoints(entry, case["setup_args"], "legacy" if "old_world" in case else "python")
    trees.expect(1 if mistake else 0, entry=entry, args=tuple(case.get("args", ())))
