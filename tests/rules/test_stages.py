"""Programs that train more than once."""

import pytest

from tests.support import assert_sound, migrate

HEAD = """\
import random, sys
import torch
from torch import nn
from torch.utils.data import DataLoader

data = torch.ones(32, 4)
loader = DataLoader(data, batch_size=8)
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
def fit(model, loader, epochs=2):
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        for x in loader:
            opt.zero_grad()
            model(x.cuda()).pow(2).mean().backward()
            opt.step()
"""
WRAP = "model = nn.DataParallel(net)\n"
FIT = "fit(model, loader)\n"


def rewritten(code):
    outcome = migrate(HEAD + code)
    assert outcome.status == "migrated", outcome.findings
    assert_sound(outcome)
    return outcome.code()


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("fit(net, loader)\n" + WRAP + FIT, id="warm-up-before-the-wrap"),
        pytest.param(WRAP + FIT + "model.module[1] = nn.Linear(4, 4).cuda()\n" + FIT, id="new-last-layer"),
    ],
)
def test_weights_that_ddp_would_miss_start_alike_and_are_averaged(code):
    result = rewritten(code)
    assert all(each in result for each in ("Replica(", "share_random_state()", "average_gradients(opt)"))


def test_a_random_number_of_epochs_is_rank_zero_s():
    result = rewritten(WRAP + "for stage in range(3):\n    fit(model, loader, random.randint(1, 2))")
    assert "from_rank_zero(random.randint(1, 2))" in result


def test_a_loop_that_shards_its_loader_gets_none_with_a_sampler():
    predict = "with torch.no_grad():\n    labels = torch.cat([model(x.cuda()) for x in loader])\n"
    result = rewritten(WRAP + FIT + predict + "fit(model, DataLoader(labels, batch_size=8))")
    assert "for x in shard(loader)" in result
    assert "DistributedSampler" not in result


def test_a_function_that_unwraps_after_an_early_return():
    wrap = "on = len(sys.argv) > 1\nmodel = nn.DataParallel(net) if on else net\n"
    core = "def core(model):\n    if not on:\n        return model\n    return model.module\nprint(core(model))"
    assert "if not on and get_world_size() == 1:" in rewritten(wrap + FIT + core)
