"""Migrated programs run on a GPU, with real NCCL and real autocast."""

import json
import shutil

import pytest
import torch

from tests.gpu.support import train
from tests.support import CASES, migrate, old_program, write
from tests.test_helpers import run_checks


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_check_of_the_helpers(ranks, tmp_path_factory):
    run_checks("nccl", ranks, tmp_path_factory)


@pytest.mark.parametrize("ranks", [2, None], ids=["two-ranks", "plain-python"])
@pytest.mark.parametrize("name", CASES)
def test_trains_and_the_ranks_stay_alike(name, ranks, tmp_path):
    case = json.loads((CASES[name] / "case.json").read_text())
    shutil.copytree(CASES[name] / "old", tmp_path, dirs_exist_ok=True)
    write(migrate(old_program(name)).after, tmp_path)
    for arguments in [case[key] for key in ("setup_args", "args") if key in case] or [[]]:
        first, *others = train(tmp_path, case.get("entry", "train.py"), *arguments, ranks=ranks)
        assert any(not torch.equal(before, after) for before, after in first)
        assert all(after.isfinite().all() for _, after in first)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
