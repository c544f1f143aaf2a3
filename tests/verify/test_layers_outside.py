"""Layers and criteria outside the wrapper that do something other than what they were made, or switched, to do."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

WEIGHT = "torch.tensor([1.0, 5.0, 0.2]).cuda()"
CRITERION = "criterion = nn.CrossEntropyLoss()\n"
WEIGHTED = "loss = criterion(model(x), y)"
ADDING_UP = "lambda self, scores, classes: F.cross_entropy(scores, classes, reduction='sum')"
SOFT, SOFTENED = "soft = nn.Sequential(nn.Tanh())\n", "loss = F.nll_loss(soft(model(x)), y)"
SETTINGS = {
    "a-registered-weight": {"before": f"{CRITERION}criterion.register_buffer('weight', {WEIGHT})"},
    "a-weight-among-the-buffers": {"before": f"{CRITERION}criterion._buffers['weight'] = {WEIGHT}"},
    "a-reduction-among-the-attributes": {"before": f"{CRITERION}criterion.__dict__.update(reduction='sum')"},
    "a-weight-that-goes-in-the-end": {
        "before": f"criterion = nn.CrossEntropyLoss({WEIGHT})",
        "after": "criterion.weight = None",
    },
    "a-reduction-from-a-walk": {"before": f"{CRITERION}for each in criterion.modules():\n    each.reduction = 'sum'"},
    "a-weight-from-apply": {"before": f"{CRITERION}criterion.apply(lambda each: setattr(each, 'weight', {WEIGHT}))"},
    "a-computed-name": {"before": f"{CRITERION}setattr(criterion, 'REDUCTION'.lower(), 'sum')"},
    "a-patched-class": {"before": f"nn.CrossEntropyLoss.forward = {ADDING_UP}\n{CRITERION}"},
    "a-patched-method": {"before": "torch.Tensor.mean = torch.Tensor.sum", "loss": "loss = model(x).mean()"},
    "a-layer-that-is-assigned": {"before": f"{SOFT}soft.last = nn.LogSoftmax(0)", "loss": SOFTENED},
    "a-layer-among-the-modules": {"before": f"{SOFT}soft._modules['0'] = nn.LogSoftmax(0)", "loss": SOFTENED},
    "another-axis": {"before": "soft = nn.Softmax(1)\nsoft.dim = 0", "loss": SOFTENED},
}
TEACHERS = {"built": "nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).cuda()", "copied": "copy.deepcopy(net)"}
WAKE = "def wake(layer):\n    if isinstance(layer, nn.BatchNorm1d):\n        layer.train()\n"
SWITCHES = {
    "only-another-layer": "teacher[0].eval()",
    "a-walk": f"{WAKE}teacher.eval()\nfor layer in teacher.modules():\n    wake(layer)",
    "apply": f"{WAKE}teacher.eval()\nteacher.apply(wake)",
    "the-flag": "teacher.eval()\nteacher[1].training = True",
    "the-class's-method": "teacher.eval()\nnn.Module.train(teacher)",
    "a-method-by-name": "teacher.eval()\ngetattr(teacher, 'train' if len(sys.argv) < 9 else 'eval')()",
    "no-statistics": "teacher.eval()\nteacher[1].running_mean = teacher[1].running_var = None",
}
OWN = """
class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(6, 3), {norm}
    def forward(self, x):
        h = self.layer(x)
        return {result}
    {more}
"""
MISSED_BY_EVAL = {
    "its-own-train": ("nn.BatchNorm1d(3)", "self.norm(h)", "def train(self, mode=True): return self", ""),
    "a-plain-list": ("[nn.BatchNorm1d(3).cuda()]", "self.norm[0](h)", "", ""),
    "a-later-layer": ("nn.Identity()", "self.norm(h)", "", "teacher.norm = nn.BatchNorm1d(3).cuda()"),
}
COMPARING = {
    "a-mean": ("None", "h - h.mean(0)"),
    "all-pairs": ("None", "(h @ h.t()).softmax(1) @ h"),
    "pairs-by-einsum": ("None", "torch.einsum('ic,jc->ij', h, h).softmax(1) @ h"),
    "distances": ("None", "h * torch.cdist(h, h).mean(1, keepdim=True)"),
    "neighbours": ("None", "h + h.roll(1, 0)"),
    "a-norm-behind-a-batchnorm": ("nn.BatchNorm1d(3)", "self.norm(h) / self.norm(h).exp().norm()"),
    "a-softmax": ("None", "h.softmax(0)"),
    "a-softmax-layer": ("nn.Softmax(0)", "self.norm(h)"),
    "no-statistics": ("nn.BatchNorm1d(3, track_running_stats=False)", "self.norm(h)"),
}
DISTILLED = "loss = F.mse_loss(model(x), teacher(x).detach() + 1)"


def distilling(teacher, switch):
    return fill(OLD | {"before": f"teacher = {TEACHERS[teacher]}\n{switch}", "loss": DISTILLED})


def with_a_copy(norm, result):
    net = OWN.format(norm=norm, result=result, more="") + "net = Own()"
    return fill(OLD | {"net": net, "before": "teacher = copy.deepcopy(net).eval()", "loss": DISTILLED})


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_later(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | {"loss": WEIGHTED} | SETTINGS[name]))


@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_batchnorm_that_is_awake_gets_the_whole_batch(trees, teacher, switch):
    trees.expect_equivalent_rewrite(distilling(teacher, SWITCHES[switch]))


@pytest.mark.parametrize("name", MISSED_BY_EVAL)
def test_a_batchnorm_that_eval_does_not_reach(trees, name):
    norm, result, more, later = MISSED_BY_EVAL[name]
    before = OWN.format(norm=norm, result=result, more=more) + f"teacher = Own().cuda().eval()\n{later}"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": before, "loss": DISTILLED}))


@pytest.mark.parametrize("name", COMPARING)
def test_a_copy_of_a_model_that_compares_samples(trees, name):
    trees.expect_equivalent_rewrite(with_a_copy(*COMPARING[name]))


def test_a_copy_of_a_model_that_is_never_called(trees):
    before = OWN.format(norm="None", result="h - h.mean(0)", more="") + "first = Own()\nteacher = copy.deepcopy(first)"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": f"{before}.cuda()", "loss": DISTILLED}))


@pytest.mark.parametrize(
    "result",
    [
        "self.norm(h).softmax(1)",
        "x @ self.layer.weight.t() / self.layer.weight.std()",
        "torch.stack([h, h.tanh()]).mean(0)",
        "torch.einsum('bi,bj->bij', h, h).sum(2)",
    ],
)
def test_a_copy_of_a_plain_model_keeps_ddp(result):
    assert not {"DDP131", "DDP132"} & migrate(with_a_copy("nn.BatchNorm1d(3)", result)).codes


def test_a_mean_that_the_wrapped_model_takes_too(trees):
    net = OWN.format(norm="None", result="h - h.mean(0)", more="") + "net = Own()"
    parts = {"net": net, "before": "teacher = Own().cuda()", "loss": DISTILLED, "evaluate": "val = loss * 0"}
    trees.expect_equivalent_rewrite(fill(OLD | parts))


def test_a_mean_that_another_scripts_model_takes_too():
    inside = OWN.format(norm="None", result="centred(h)", more="") + "net = Own()"
    scripts = {"a.py": {"loss": "loss = F.cross_entropy(centred(model(x)), y)"}, "b.py": {"net": inside}}
    importing = OLD | {"start": "from common import centred", "save": ""}
    files = {path: fill(importing | parts) for path, parts in scripts.items()}
    outcome = migrate({**files, "common.py": "def centred(h):\n    return h - h.mean(0)\n"})
    assert set(outcome.statuses.values()) == {"migrated"}
    assert outcome.after["common.py"] == outcome.before["common.py"]


def test_layers_that_are_patched_to_be_measured_keep_ddp():
    before = "for layer in net.children():\n    layer.forward = layer.forward\nnet(X.cuda())"
    assert "DDP132" not in migrate(fill(OLD | {"before": before})).codes


@pytest.mark.parametrize("teacher", TEACHERS)
def test_a_teacher_at_rest_needs_no_exchange(teacher):
    walk = "teacher.eval()\nfor layer in net.modules():\n    layer.train()"
    assert "gather" not in migrate(distilling(teacher, walk if teacher == "built" else "teacher.eval()")).code()
