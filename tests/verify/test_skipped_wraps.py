"""A test around a wrap is overridden only where that wraps no model that had no wrapper."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

HEAD = "nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)).cuda()"
WITH_HEAD = {
    "loss": "loss = F.cross_entropy(head(model(x)), y)",
    "before": "opt.add_param_group({'params': head.parameters()})",
    "after": "torch.save(head.state_dict(), 'head.pt')",
}
OPTIONAL_HEAD = {
    "data": "wanted = '--head' in sys.argv",
    "loss": "out = model(x)\nif wanted:\n    out = head(out)\nloss = F.cross_entropy(out, y)",
    "before": "if wanted:\n    opt.add_param_group({'params': head.parameters()})",
}


def prepared(test, for_model="", for_head=""):
    function = f"def prepare(part, how=None):\n    if {test}:\n        part = nn.DataParallel(part)\n    return part"
    return WITH_HEAD | {"wrap": f"{function}\nmodel = prepare(net, {for_model})\nhead = prepare({HEAD}, {for_head})"}


def optional(built, wrapped):
    return OPTIONAL_HEAD | {"net": built, "wrap": f"{OLD['wrap']}\nif {wrapped}:\n    head = nn.DataParallel(head)"}


PICKED = {
    "by-its-layers": prepared("len(part) > 2"),
    "by-a-class": prepared("'Linear' in type(part[0]).__name__"),
    "by-its-size": prepared("sum(each.numel() for each in part.parameters()) > 50 and torch.cuda.device_count() > 1"),
    "by-a-name": prepared("how.startswith('net')", "'net'", "'head'"),
    "by-its-key": WITH_HEAD
    | {
        "wrap": f"nets = {{'net': net, 'head': {HEAD}}}\nfor key in sorted(nets):\n    if 'head' in key:\n"
        "        continue\n    nets[key] = nn.DataParallel(nets[key])\nmodel, head = nets['net'], nets['head']"
    },
    "by-an-option": prepared("how", "len(sys.argv) < 9", "False"),
}
SHARDED = {
    "a-flag-of-the-call": prepared("how and torch.cuda.device_count() > 1", "True", "False"),
    "none": optional(f"head = {HEAD} if wanted else None", "head is not None"),
    "its-option": optional(f"head = {HEAD} if wanted else None", "wanted"),
    "its-option-and-the-gpus": optional(f"if wanted:\n    head = {HEAD}", "wanted and torch.cuda.device_count() > 1"),
    "its-test-again": optional(f"if len(sys.argv) == 9:\n    head = {HEAD}", "len(sys.argv) == 9"),
}


@pytest.mark.parametrize("name", PICKED | SHARDED)
def test_the_rewrite_is_equivalent(trees, name):
    old = fill(OLD | (PICKED | SHARDED)[name])
    trees.expect_equivalent_rewrite(old)
    assert ("DDP132" in migrate(old).codes) == (name in PICKED)


@pytest.mark.parametrize("name", ["a-flag-of-the-call", "its-option-and-the-gpus"])
def test_the_count_of_gpus_is_still_overridden(name):
    assert "(torch.cuda.device_count() > 1 or get_world_size() > 1)" in migrate(fill(OLD | SHARDED[name])).code()


@pytest.mark.parametrize("maker", ["eval(name)", "getattr(sys.modules[__name__], name)", "eval(name + '.make')"])
def test_a_wrapper_that_an_unnamed_class_keeps_still_splits_the_batch(trees, maker):
    critic = (
        "class Critic:\n    def __init__(self, head):\n        self.head = head\n"
        "    def loss(self, out, y):\n        return F.cross_entropy(self.head(out), y)\n"
        "Critic.make = Critic\nname = os.environ.get('CRITIC', 'Critic')\n"
        f"head = nn.DataParallel({HEAD})\ncritic = {maker}(head)"
    )
    trees.expect_equivalent_rewrite(fill(OLD | WITH_HEAD | {"net": critic, "loss": "loss = critic.loss(model(x), y)"}))


@pytest.mark.parametrize(
    "code",
    [
        "state = model.state_dict()\nif many:\n    state = {key[7:]: value for key, value in state.items()}\n"
        "torch.save(state, 'plain.pt')",
        "for key, weight in model.named_parameters():\n    if key.startswith('module.0' if many else '0'):\n"
        "        weight.data.mul_(0.5)",
        "if many and len(sys.argv) < 9:\n    model.module[0].weight.data.mul_(0.5)",
        "if not many:\n    part = model\nelse:\n    part = getattr(model, 'module')\npart[0].weight.data.mul_(0.5)",
    ],
)
def test_ranks_without_the_option_do_what_several_gpus_did_with_it(trees, code):
    wrap = "many = len(sys.argv) < 9\nmodel = net\nif many:\n    model = nn.DataParallel(net)"
    old = fill(OLD | {"wrap": wrap, "before": code})
    new = migrate(old).after["train.py"].decode()
    trees.write(old, new.replace("many = len(sys.argv) < 9", "many = False")).expect(0)


def test_two_flags_that_branches_set_are_not_taken_for_one():
    flags = "wanted = True if '--head' in sys.argv else False\nmany = True if '--many' in sys.argv else False"
    parts = optional(f"if wanted:\n    head = {HEAD}", "wanted and many") | {"data": flags}
    assert "if wanted and (many or get_world_size() > 1):" in migrate(fill(OLD | parts)).code()
