"""Each fixture has its expected diff beside it. UPDATE_SNAPSHOTS=1 writes them anew."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.rules.apex_support import FIXTURES, NAMES, fixture, migrate, run, snapshot

ON_RANKS = {"distributed", "reducer"}
TRAINING = [name for name in NAMES if name not in {*ON_RANKS, "inference"}]


def assert_same_training(old, new):
    assert len(new.updates) == len(old.updates) > 0
    for before, after in zip(old.updates, new.updates, strict=True):
        torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-6)
    assert new.casts == old.casts


@pytest.mark.parametrize("name", NAMES)
def test_diff(name):
    expected, actual = FIXTURES / f"{name}.diff", snapshot(fixture(name))
    if os.environ.get("UPDATE_SNAPSHOTS"):
        expected.write_text(actual)
    assert actual == expected.read_text()


@pytest.mark.parametrize("name", NAMES)
def test_no_apex_is_left_and_nothing_more_is_found(name):
    _, after = migrate(fixture(name))
    assert not any(re.search(rb"(import|from) apex", data) for data in after.values())
    again, final = migrate(after)
    assert final == after
    assert [each for each in again.findings if each.severity != "note"] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, "") for name in TRAINING),
        ("optional", "--fp32"),
        ("optional", "--opt-level O0"),
        ("fp16_optimizer", "--fp32"),
        ("fp16_optimizer", "--loss-scale 64"),
    ],
)
def test_trains_the_same(name, arguments, tmp_path):
    before = fixture(name)
    old = run(before, tmp_path / "old", *arguments.split())
    new = run(migrate(before)[1], tmp_path / "new", *arguments.split())
    assert_same_training(old, new)
    assert any(scaler.is_enabled() for scaler in new.scalers) == any(old.casts)


@pytest.mark.parametrize("name", sorted(set(TRAINING) - {"level_o0", "constant_switch", "fused"}))
def test_runs_in_float16_and_survives_an_overflow(name, tmp_path):
    after = migrate(fixture(name))[1]
    clean = run(after, tmp_path / "clean", in_float16=True)
    spoiled = run(after, tmp_path / "spoiled", in_float16=True, spoil=2)
    assert all(update.isfinite().all() for update in (*clean.updates, *spoiled.updates))
    assert 0 < len(spoiled.updates) <= len(clean.updates)


@pytest.mark.parametrize(("name", "scale"), [("level_o2", 128), ("keywords", 128), ("scale_limits", 512)])
def test_the_loss_scale_after_an_overflow(name, scale, tmp_path):
    assert run(migrate(fixture(name))[1], tmp_path, spoil=2).scalers[-1].get_scale() == scale


def test_a_checkpoint_in_the_layout_of_apex_resumes(tmp_path):
    before = fixture("resume")
    run(before, tmp_path / "old")
    saved = torch.load(tmp_path / "old" / "last.pt")
    (group,) = saved["optimizer"]["param_groups"]
    steps = {int(moments.pop("step")) for moments in saved["optimizer"]["state"].values()}
    kept = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "params")}
    saved["optimizer"]["param_groups"] = [{**kept, "bias_correction": True, "step": steps.pop()}]
    (tmp_path / "new").mkdir()
    torch.save(saved, tmp_path / "new" / "last.pt")

    for expected_count in (13, 19):  # from apex's checkpoint, then from the migrated script's own
        new = run(migrate(before)[1], tmp_path / "new")
        assert_same_training(run(before, tmp_path / "old"), new)
        assert (new.scalers[-1].get_scale(), new.scalers[-1].state_dict()["_growth_tracker"]) == (512, expected_count)


def test_the_newer_spelling_reaches_the_helpers_too():
    for name in ("loss_in_model", "wrapped_optimizer"):
        text = b"".join(migrate(fixture(name), target_torch=(2, 4))[1].values())
        assert b"torch.cuda.amp" not in text
        assert b'torch.amp.GradScaler("cuda")' in text
        assert b'torch.amp.autocast("cuda"' in text


def test_verify_agrees_on_two_ranks(tmp_path):
    for path, data in fixture("distributed").items():
        (tmp_path / path).write_bytes(data)
    command = [sys.executable, "-m", "ddpmigrate", "verify", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
