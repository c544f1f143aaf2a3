"""What the rewrite adds for a part that an option switches on must also do when it is off."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

HEAD = "head = nn.Linear(3, 3).cuda() if on else nn.Identity()"
SECOND = "torch.optim.SGD(head.parameters(), 0.1)"
CLIPPED = "nn.utils.clip_grad_norm_([*net.parameters(), *head.parameters()], 0.1)\nopt.step()\n"
THROUGH_HEAD = "head.zero_grad()\nloss = F.cross_entropy(head(model(x)), y)"
SCHEDULES = "torch.optim.lr_scheduler"
BAR = {
    "before": "class Bar:\n    def __init__(self, rows):\n        self.rows = rows\n"
    "    def __iter__(self):\n        yield from self.rows",
    "new_epoch": "batches = Bar(loader) if on else loader",
    "batches": "batches",
}
TWO_HEADS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(6, 3), nn.Linear(6, 3)
    def forward(self, x):
        return self.main(x), self.extra(x)
net = Net()
"""
EXTRA_TERMS = {
    "or-zero": "loss = loss + (extra.pow(2).mean() if epoch else 0)",
    "or-an-empty-tensor": "term = torch.zeros(())\nif epoch:\n    term = extra.pow(2).mean()\nloss = loss + term",
    "or-detached": "loss = loss + (extra if epoch else extra.detach()).pow(2).mean()",
    "in-a-list": "terms = [loss]\nif epoch:\n    terms.append(extra.pow(2).mean())\nloss = sum(terms)",
    "in-a-dict": "terms = {'a': loss}\nif epoch:\n    terms['b'] = extra.pow(2).mean()\nloss = sum(terms.values())",
    "filtered": "terms = {'a': loss, 'b': extra.mean()}\nloss = sum(terms[k] for k in terms if k in 'ab'[: epoch + 1])",
}
PARTS = {
    "an-optimizer-that-is-none": {
        "before": f"{HEAD}\nsecond = {SECOND} if on else None",
        "loss": THROUGH_HEAD,
        "step": f"{CLIPPED}if second:\n    second.step()",
    },
    "an-optimizer-that-is-not-there": {
        "before": f"{HEAD}\nif on:\n    second = {SECOND}",
        "loss": THROUGH_HEAD,
        "step": f"{CLIPPED}if on:\n    second.step()",
    },
    "an-optimizer-in-an-else": {
        "before": f"{HEAD}\noff = not on or len(sys.argv) % 9 == 8\nif off:\n    pass\nelse:\n    second = {SECOND}",
        "loss": THROUGH_HEAD,
        "step": f"{CLIPPED}if off:\n    continue\nsecond.step()",
    },
    "a-clipped-head-that-no-optimizer-has": {"before": HEAD, "loss": THROUGH_HEAD, "step": CLIPPED},
    "a-clipped-body-that-no-optimizer-has": {
        "optimizer": "opt = torch.optim.SGD(net[3].parameters(), 0.1)",
        "before": "head = nn.Identity()",
        "backward": "loss.backward(retain_graph=True)\nif on:\n    loss.backward()",
        "step": CLIPPED,
    },
    "clipped-weights-that-a-name-leaves-out": {
        "optimizer": "opt = torch.optim.SGD([p for name, p in net.named_parameters() if on or '3' in name], 0.1)",
        "before": "head = nn.Identity()",
        "backward": "loss.backward(retain_graph=True)\nloss.backward()",
        "step": CLIPPED,
    },
    "a-wrap-of-the-whole-or-a-part": {
        "net": "class Two(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.body, self.head = net[:3], net[3]\n    def forward(self, x):\n"
        "        return self.head(self.body(x))\nnet = Two()",
        "wrap": "model = net\nif on:\n    model = nn.DataParallel(model)\n"
        "else:\n    model.body = nn.DataParallel(model.body)",
    },
    "a-second-wrapper": {
        "before": "head = nn.Linear(3, 3).cuda()\nopt.add_param_group({'params': head.parameters()})\n"
        "if on:\n    other = nn.DataParallel(nn.Linear(6, 3).cuda())\n"
        "    opt.add_param_group({'params': other.parameters()})",
        "loss": "loss = F.cross_entropy(head(model(x)) + (other(x) if on else 0), y)",
    },
    "a-head-that-is-dropped": {
        "before": "head = nn.Linear(3, 3).cuda()\nif on:\n    head = nn.DataParallel(head)\n"
        "else:\n    head = nn.Identity()\nopt.add_param_group({'params': head.parameters()})",
        "loss": THROUGH_HEAD,
    },
    "a-figure-for-the-schedule": {
        "before": f"schedule = {SCHEDULES}.ReduceLROnPlateau(opt) if on else {SCHEDULES}.StepLR(opt, 1)",
        "save": "schedule.step(loss.item() if on else None)",
    },
    "a-sum-and-two-ways-backward": {
        "before": "back = (lambda total: total.backward()) if on else torch.autograd.backward",
        "loss": "loss = F.cross_entropy(model(x), y, reduction='sum')",
        "backward": "back(loss)",
    },
    "a-loader-of-ready-batches": {
        "loader": "ready = list(zip(X.split(12), Y.split(12)))\n"
        "loader = DataLoader(train_set if on else ready, 12 if on else None, shuffle=True)"
    },
    "a-loader-or-a-list": {"loader": f"{OLD['loader']} if on else list(zip(X.split(12), Y.split(12)))"},
    "a-bar-around-a-shard": BAR | {"after": "print(len(list(loader)))"},
    "a-bar-around-whole-batches": BAR | {"loss": "loss = F.cross_entropy(model(x + x.flip(0)), y)"},
}


@pytest.mark.parametrize("test", ["len(sys.argv) < 9", "len(sys.argv) > 9"])
@pytest.mark.parametrize("name", PARTS)
def test_the_rewrite_is_equivalent(trees, name, test):
    trees.expect_equivalent_rewrite(fill(OLD | {"data": f"on = {test}"} | PARTS[name]))


def with_two_heads(term):
    loss = f"scores, extra = model(x)\nloss = F.cross_entropy(scores, y)\n{term}"
    return fill(OLD | {"net": TWO_HEADS, "loss": loss, "evaluate": "val = loss * 0"})


def test_two_arms_that_each_take_both_outputs_need_no_search():
    arm = "scores, extra = model(x)\n    loss = F.cross_entropy(scores + extra, y)"
    parts = {"net": TWO_HEADS, "loss": f"if epoch:\n    {arm}\nelse:\n    {arm}", "evaluate": "val = loss * 0"}
    assert "find_unused_parameters" not in migrate(fill(OLD | parts)).code()


@pytest.mark.parametrize("name", EXTRA_TERMS)
def test_a_term_for_a_second_output(trees, name):
    trees.expect_equivalent_rewrite(with_two_heads(EXTRA_TERMS[name]))


@pytest.mark.parametrize(
    "term", ["loss = loss + (extra.mean() if epoch else extra.exp().mean())", "loss = sum([loss, extra.mean()])"]
)
def test_a_term_that_is_always_there_needs_no_search(term):
    assert "find_unused_parameters" not in migrate(with_two_heads(term)).code()
