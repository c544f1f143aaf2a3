"""The apex fixtures under NVIDIA's apex, against their migrations. It must be from before May 2025, and compiled."""

import importlib.util
import textwrap

import pytest
import torch

from tests.gpu.support import launch, train
from tests.rules.apex_support import NAMES, fixture, migrate
from tests.rules.test_apex_precision import WRONG_IN_FLOAT16
from tests.support import write
from tests.verify.test_apex_parts import CHECKS, START

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("apex"), reason="needs apex")

ROUNDING = 0.02  # of an update: twenty times float16's precision
# apex trains on stale weights in the first, as the rewrite warns. Its last `wrap_optimizer` does not unscale.
FAULTS_OF_APEX = {"plain_backward", "handle", "a wrapped optimizer unscales"}
ON_RANKS = {"distributed", "reducer"}


def assert_same_updates(old, new, record_property):
    assert len(new) == len(old) > 0
    pairs = [(a[1] - a[0], b[1] - b[0]) for a, b in zip(old, new, strict=True)]
    error = max(float(torch.dist(a, b) / a.norm()) for a, b in pairs)
    record_property("error", error)
    assert error < ROUNDING


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"inference", "reducer", *FAULTS_OF_APEX}))
def test_trains_the_same(name, tmp_path, record_property):
    write(fixture(name), tmp_path / "old")
    write(migrate(fixture(name))[1], tmp_path / "new")
    ranks = 2 if name in ON_RANKS else None
    old, new = (train(tmp_path / tree, "train.py", ranks=ranks)[0] for tree in ("old", "new"))
    assert_same_updates(old, new, record_property)


@pytest.mark.parametrize("name", WRONG_IN_FLOAT16)
def test_stays_as_precise_as_it_was(name, tmp_path, record_property):
    write(WRONG_IN_FLOAT16[name], tmp_path / "old")
    write(migrate(WRONG_IN_FLOAT16[name])[1], tmp_path / "new")
    assert_same_updates(*(train(tmp_path / tree, "train.py")[0] for tree in ("old", "new")), record_property)


def test_a_checkpoint_that_apex_wrote_resumes(tmp_path, record_property):
    write(fixture("resume"), tmp_path / "old")
    train(tmp_path / "old", "train.py")
    write({**migrate(fixture("resume"))[1], "last.pt": (tmp_path / "old" / "last.pt").read_bytes()}, tmp_path / "new")
    assert_same_updates(*(train(tmp_path / tree, "train.py")[0] for tree in ("old", "new")), record_property)


@pytest.mark.parametrize("name", sorted(CHECKS.keys() - FAULTS_OF_APEX))
def test_what_is_asked_of_the_emulation_holds_of_apex(name, tmp_path):
    (tmp_path / "train.py").write_text(START + textwrap.dedent(CHECKS[name]))
    launch(tmp_path, "train.py")
