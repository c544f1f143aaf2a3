"""Calls whose arguments are not written where a rule would look for them."""

import pytest

from tests.rules.support import script
from tests.rules.test_distributed import distributed
from tests.support import assert_sound, migrate
from tests.two_branches import START, two_branches


def test_an_argument_that_the_migration_needs_blocks_it():
    outcome = migrate(two_branches(start=START.replace("type=int, default=-1", "**dict(type=int, default=-1)")))
    assert outcome.blockers == {"GEN007"}
    assert outcome.after == outcome.before


def test_an_argument_is_not_given_a_second_time():
    outcome = migrate(distributed(model="model = DDP(Net().cuda(), **{'device_ids': [0, 1]})"))
    assert [each.fixed for each in outcome.findings if each.code == "DDP313"] == [False]
    assert (outcome.status, outcome.after) == ("unchanged", outcome.before)


def test_a_loss_that_is_scaled_through_a_star_needs_a_person():
    scaled = "with amp.scale_loss(*(loss, opt)) as scaled:\n        scaled.backward()"
    update = f"opt.zero_grad()\nif sys.argv[1]:\n    {scaled}\nelse:\n    loss.backward()\nopt.step()"
    setup = "from apex import amp\nmodel, opt = amp.initialize(model, opt)"
    assert migrate(script(model="model = Net().cuda()", setup=setup, update=update)).blockers == {"AMP211"}


@pytest.mark.parametrize("given", ["x + torch.zeros_like(input=x)", "copy.deepcopy(x=Net())(x)", "x / len()"])
def test_a_first_argument_that_is_named_or_missing(given):
    outcome = migrate(script(forward=f"out = model({given})"))
    assert outcome.status == "migrated"
    assert_sound(outcome)


def test_a_gpu_that_another_script_chooses_too_is_replaced_once():
    gpus = "import torch\ntorch.cuda.set_device(torch.device('cuda:1'))"
    shown = "import gpus, torch\nprint(torch.nn.DataParallel(torch.nn.Linear(1, 1)))"
    assert_sound(migrate({"train.py": script(top="import gpus"), "gpus.py": gpus, "show.py": shown}))
