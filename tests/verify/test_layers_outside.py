"""Layers and criteria outside the wrapper that do something other than what they were made, or switched, to do."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

WEIGHT = "torch.tensor([1.0, 5.0, 0.2]).cuda()"
CRITERION = "criterion = nn.CrossEntropyLoss()\n"
WEIGHTED = "loss = criterion(model(x), y)"
SETTINGS = {
    "a-registered-weight": {"before": f"{CRITERION}criterion.register_buffer('weight', {WEIGHT})"},
    "a-weight-among-the-buffers": {"before": f"{CRITERION}criterion._buffers['weight'] = {WEIGHT}"},
    "a-reduction-among-the-attributes": {"before": f"{CRITERION}criterion.__dict__.update(reduction='sum')"},
    "a-weight-that-goes-in-the-end": {
        "before": f"criterion = nn.CrossEntropyLoss({WEIGHT})",
        "after": "criterion.weight = None",
    },
    "another-axis": {"before": "soft = nn.Softmax(1)\nsoft.dim = 0", "loss": "loss = F.nll_loss(soft(model(x)), y)"},
}
TEACHERS = {"built": "nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).cuda()", "copied": "copy.deepcopy(net)"}
WAKE = "def wake(layer):\n    if isinstance(layer, nn.BatchNorm1d):\n        layer.train()\n"
SWITCHES = {
    "only-another-layer": "teacher[0].eval()",
    "a-walk": f"{WAKE}teacher.eval()\nfor layer in teacher.modules():\n    wake(layer)",
    "apply": f"{WAKE}teacher.eval()\nteacher.apply(wake)",
    "the-flag": "teacher.eval()\nteacher[1].training = True",
    "no-statistics": "teacher.eval()\nteacher[1].running_mean = teacher[1].running_var = None",
}


def distilling(teacher, switch):
    loss = "loss = F.mse_loss(model(x), teacher(x).detach() + 1)"
    return fill(OLD | {"before": f"teacher = {TEACHERS[teacher]}\n{switch}", "loss": loss})


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_later(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | {"loss": WEIGHTED} | SETTINGS[name]))


@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_batchnorm_that_is_awake_gets_the_whole_batch(trees, teacher, switch):
    trees.expect_equivalent_rewrite(distilling(teacher, SWITCHES[switch]))


@pytest.mark.parametrize("teacher", TEACHERS)
def test_a_teacher_at_rest_needs_no_exchange(teacher):
    walk = "teacher.eval()\nfor layer in net.modules():\n    layer.train()"
    assert "gather" not in migrate(distilling(teacher, walk if teacher == "built" else "teacher.eval()")).code()
