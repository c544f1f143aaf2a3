"""Code that torch calls, and that reads a figure of the batch or looks across its samples."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

NOTED = "out = model(x)\nloss = F.cross_entropy(out, y)\nk = loss.item()"
OPTIMIZER = """
class Own(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = 0.1 * {}
        super().step()
opt = Own(net.parameters(), 0.1)
"""
PARAMETRIZED = """
import torch.nn.utils.parametrize
class Scaled(nn.Module):
    def forward(self, weight):
        return weight * k
nn.utils.parametrize.register_parametrization(net[3], "weight", Scaled())
"""
FOR_ALL_STEPS = """
from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(lambda opt, *_: opt.param_groups[0].update(lr=0.1 * k))
"""
FOR_ALL_MODULES = (
    "nn.modules.module.register_module_forward_hook(lambda each, _, out: out - out.mean(0) if each is model else out)"
)
SCALING_HOOK = """
class Hook:
    def __call__(self, grad):
        return grad * self.k
hook = Hook()
net[3].weight.register_hook(hook)
"""
PRECONDITIONED = """
class Own(torch.optim.SGD):
    def __init__(self, layer):
        super().__init__(net.parameters(), 0.1)
        self.sizes = {{}}
        layer.{}(self.note)
    def note(self, layer, given, *_):
        self.sizes[layer] = given[0].detach().pow(2).mean()
    def step(self):
        for layer, size in self.sizes.items():
            layer.weight.grad /= size
        super().step()
opt = Own(net[3])
"""
SCORING = "score = torch.zeros(8).cuda()\ndef note(layer, given, made):\n    score.add_(made.detach().abs().sum(0))\n"
HOOKING = "handle = net[2].register_forward_hook(note)"
PRUNING = "net[3].weight.data *= score / score.max()"
HEAD = "head = nn.Linear(3, 3).cuda()\n"
THROUGH_HEAD = "loss = F.cross_entropy(head(model(x)), y)"
MODEL = """
class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.heat = nn.Linear(6, 3), 1.0
    def forward(self, x, y=None, centre=False):
        h = self.layer(x) * self.heat
        if y is not None:
            return F.cross_entropy(h, y, reduction="sum")
        return h - h.mean(0) if centre else h
net = Own()
"""


def function(forward, backward, loss="loss = F.cross_entropy(Own.apply(model(x)), y)\nk = loss.item()"):
    before = (
        "class Own(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x):\n        ctx.x = x\n"
        f"        return {forward}\n    @staticmethod\n    def backward(ctx, grad):\n        return {backward}"
    )
    return {"before": before, "loss": loss}


def with_a_copy(loss):
    return {"net": MODEL, "before": "teacher = copy.deepcopy(net).eval()", "loss": loss}


SCRIPTS = {
    "a-step-reads-a-global": {"optimizer": OPTIMIZER.format("loss.item()")},
    "a-step-reads-an-attribute": {"optimizer": OPTIMIZER.format("self.seen"), "step": "opt.seen = k\nopt.step()"},
    "a-step-reads-its-state": {
        "optimizer": OPTIMIZER.format("self.state['k']"),
        "step": "opt.state['k'] = k\nopt.step()",
    },
    "a-step-reads-a-list": {
        "optimizer": OPTIMIZER.format("self.seen[-1]") + "opt.seen = []",
        "step": "opt.seen.append(k)\nopt.step()",
    },
    "a-hook-that-is-an-instance": {"before": SCALING_HOOK, "backward": "hook.k = k\nloss.backward()"},
    "a-weight's-hook": {"before": "net[3].weight.register_hook(lambda grad: grad * k)"},
    "a-forward-hook": {"before": "k = 1.0\nnet[2].register_forward_hook(lambda _, given, out: out * k)"},
    "a-parametrization": {"before": f"k = 1.0{PARAMETRIZED}"},
    "a-hook-for-all-steps": {"before": FOR_ALL_STEPS},
    "a-hook-for-all-modules": {"before": FOR_ALL_MODULES},
    "a-backward-reads-a-global": function("x * 1", "grad * k"),
    "a-backward-counts-the-samples": function("x * 1", "grad / grad.size(0)"),
    "a-backward-centres": function("x * 1", "grad - grad.mean(0)"),
    "a-mean-with-the-gradient-of-a-sum": function("x.pow(2).mean()", "grad * ctx.x", "loss = Own.apply(model(x))"),
    "a-copy's-attribute": with_a_copy("loss = F.mse_loss(model(x), teacher(x) + 1)\nteacher.heat = loss.item()"),
    "a-copy-with-a-flag": with_a_copy("loss = F.mse_loss(model(x), teacher(x, centre=True).detach())"),
    "a-copy-gives-a-loss": with_a_copy("loss = (model(x).pow(2) * teacher(x, y).detach()).mean()"),
    "the-class's-backward": {"backward": "loss.backward()\ntorch.Tensor.backward(model(x).sum())"},
    "groups-that-are-assigned": {
        "before": f"{HEAD}opt.param_groups = torch.optim.SGD([*net.parameters(), head.weight], 0.1).param_groups",
        "loss": THROUGH_HEAD,
    },
    "an-optimizer-that-is-set-up-again": {
        "before": f"{HEAD}opt.__init__([*net.parameters(), head.weight], 0.1)",
        "loss": THROUGH_HEAD,
    },
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | {"loss": NOTED} | SCRIPTS[name]))


@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ({"optimizer": PRECONDITIONED.format("register_forward_pre_hook")}, "DDP196"),
        ({"optimizer": PRECONDITIONED.format("register_full_backward_hook")}, "DDP198"),
        ({"before": SCORING + HOOKING, "save": PRUNING}, "DDP196"),
    ],
)
def test_notes_of_a_hook_that_steer_training_need_a_person(parts, code):
    assert migrate(fill(OLD | parts)).blockers == {code}


@pytest.mark.parametrize(
    "parts",
    [
        {"before": SCORING + HOOKING, "save": "print(score)"},
        {"before": SCORING, "save": f"{HOOKING}\nnet(X.cuda())\nhandle.remove()\n{PRUNING}"},
    ],
    ids=["printed", "from-a-pass-of-their-own"],
)
def test_other_notes_of_a_hook_do_not(parts):
    assert migrate(fill(OLD | parts)).status == "migrated"


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "k = 2.0\nnet[3].weight.register_hook(lambda grad: grad * k)"},
        {"optimizer": OPTIMIZER.format("epoch")},
        function("x.view_as(x)", "-grad * (epoch + 1)"),
    ],
)
def test_what_all_ranks_have_alike_needs_no_exchange(parts):
    code = migrate(fill(OLD | parts)).code()
    assert "DDP(" in code
    assert not any(each in code for each in ("_over_ranks", "gather", "WholeBatch"))
