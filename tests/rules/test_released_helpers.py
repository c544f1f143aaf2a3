"""fixtures/released/ddp_utils.py is as the first release wrote it. Projects that hold it must go on working."""

import ast

import pytest

from codemods.helpers import recognise
from tests.cli.support import python
from tests.rules.support import script
from tests.support import FIXTURES, assert_sound, migrate, write

RELEASED = (FIXTURES / "released" / "ddp_utils.py").read_bytes()
PROGRAM = script(
    top="from ddp_utils import get_world_size\n"
    "def contrast(a, b):\n    return (a @ b.t()).logsumexp(1).mean()\nhits = misses = 0",
    loader="data = TensorDataset(torch.arange(128.0).view(32, 4).sin(), torch.ones(32).long())\n"
    "loader = DataLoader(data, 8, True, drop_last=True)",
    loss="loss = contrast(out, x)\nhits += out.sum().item()\nmisses += x.sum().item()",
    after_epoch="torch.manual_seed(epoch)\nif time.time() < 0:\n    break",
    end="a = hits / len(data)\nb = misses / len(data)\ntorch.save([a, b], 'result.pt')",
)


def definitions(data):
    return [each for each in ast.parse(data).body if isinstance(each, (ast.FunctionDef, ast.ClassDef))]


def migrated():
    return migrate({"train.py": PROGRAM, "ddp_utils.py": RELEASED})


def test_each_is_still_recognised():
    assert [recognise(each) for each in definitions(RELEASED)] == [each.name for each in definitions(RELEASED)]


def test_newer_helpers_are_added_beside_them():
    outcome = migrated()
    assert_sound(outcome)
    before, after = (definitions(data) for data in (RELEASED, outcome.after["ddp_utils.py"]))
    assert set(map(ast.dump, before)) < set(map(ast.dump, after))
    assert {"gather_equal", "gather_totals", "decided_by_rank_zero"} < {each.name for each in after}
    assert "ShardedBatchSampler.rank_zero_draws = True" in outcome.code()


@pytest.mark.long
def test_old_and_new_helpers_train_together(tmp_path):
    outcome = migrated()
    write(outcome.before, tmp_path / "old")
    write(outcome.after, tmp_path / "new")
    result = python("-m", "ddpmigrate", "verify", "old/train.py", "new/train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("start", ["from ddp_utils import init_distributed\n", "import ddp_utils\nddp_utils."])
def test_the_group_is_started_however_the_helper_is_imported(start):
    alone = "if not torch.distributed.is_initialized():\n    torch.save(1, 'alone.pt')"
    wrap = "model = nn.parallel.DistributedDataParallel(Net().cuda())"
    source = script(top=f"{start}init_distributed()", model=wrap, end=alone)
    assert "DDP170" not in migrate({"train.py": source, "ddp_utils.py": RELEASED}).codes
