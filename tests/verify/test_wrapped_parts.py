"""Models, and parts of one, whose wrapper takes their place by whatever means."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill


def built(layers, run):
    lines = ("class Net(nn.Module):", "    def __init__(self):", "        super().__init__()", f"        {layers}")
    return "\n".join((*lines, "    def forward(self, x):", f"        {run}", "net = Net()"))


PARTS = "net[:2], net[2], net[3]"
NAMED = built(f"self.body, self.act, self.head = {PARTS}", "return self.head(self.act(self.body(x)))")
LISTED = built(f"self.layers = nn.ModuleList([{PARTS}])", "for each in self.layers: x = each(x)\n        return x")
KEYED = built(
    "self.layers = nn.ModuleDict({'a': net[:2], 'b': net[2], 'c': net[3]})",
    "return self.layers['c'](self.layers['b'](self.layers['a'](x)))",
)
CHILDREN = "for name, part in list(net.named_children()):\n    "
WRAPS = {
    "children-of-a-sequential": ("", f"{CHILDREN}setattr(net, name, DP(part))"),
    "a-table-of-a-sequential": ("", "net._modules['0'] = DP(net._modules['0'])"),
    "a-new-sequential": ("", "model = nn.Sequential(*[DP(each) for each in net])"),
    "children": (NAMED, f"{CHILDREN}setattr(net, name, DP(part))"),
    "children-added-again": (NAMED, f"{CHILDREN}net.add_module(name, DP(part))"),
    "its-table": (NAMED, "net._modules['body'] = DP(net.body)"),
    "a-name-from-outside": (NAMED, "name = os.getenv('PART', 'body')\nsetattr(net, name, DP(getattr(net, name)))"),
    "names-and-one-has-no-weights": (NAMED, "for n in ('body', 'act'):\n    setattr(net, n, DP(getattr(net, n)))"),
    "a-new-list": (LISTED, "net.layers = nn.ModuleList([DP(each) for each in net.layers])"),
    "items-of-a-dict": (KEYED, "for key, part in net.layers.items():\n    net.layers[key] = DP(part)"),
    "an-attribute-of-a-dict": (KEYED, "net.layers.a = DP(net.layers.a)"),
}
HELD = {
    "a-key-from-outside": "held, key = {'net': net}, os.getenv('KEY', 'net')\n"
    "held[key] = DP(held[key])\nmodel = held['net']",
    "a-module-dict": "held = nn.ModuleDict({'net': net})\n"
    "for key in held:\n    held[key] = DP(held[key])\nmodel = held.net",
    "a-namespace": "import types\nheld = types.SimpleNamespace(net=net)\nfor key, each in vars(held).items():\n"
    "    setattr(held, key, DP(each))\nmodel = held.net",
    "a-dict-with-attributes": "class Held(dict):\n    __getattr__ = dict.__getitem__\nheld = Held(net=net)\n"
    "for key, each in held.items():\n    held[key] = DP(each)\nmodel = held.net",
}
WRAPS |= {name: ("", wrap) for name, wrap in HELD.items()}
CHOICES = {
    "one-part-or-another": (NAMED, "if {}:\n    net.head = DP(net.head)\nelse:\n    net.body = DP(net.body)"),
    "the-whole-or-an-item": ("", "if {}:\n    model = DP(net)\nelse:\n    net[0] = DP(net[0])"),
}
for name, (net, wrap) in CHOICES.items():
    WRAPS |= {f"{name}-{test}": (net, wrap.format(f"len(sys.argv) {test} 9")) for test in "<>"}


def wrapped(net, wrap):
    return fill(OLD | {"net": net, "wrap": f"model = net\n{wrap.replace('DP', 'nn.DataParallel')}"})


@pytest.mark.parametrize("name", WRAPS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(wrapped(*WRAPS[name]))


@pytest.mark.parametrize(
    "wrap", ["net.body = DP(net.body)", "for_saving = DP(net)", "features = DP(net.body)\nprint(features(X).shape)"]
)
def test_a_wrapper_whose_use_we_see_leaves_the_batch_sharded(wrap):
    assert "DDP132" not in migrate(wrapped(NAMED, wrap)).codes


@pytest.mark.parametrize(
    "wrap",
    [
        "import functools\nmodel = functools.reduce(lambda made, step: step(made), [lambda each: DP(each)], net)",
        "class Held:\n    def __setattr__(self, name, value):\n        vars(self)[name] = DP(value)\nHeld().net = net",
    ],
)
def test_a_wrap_that_we_never_see_made_gets_a_warning(wrap):
    assert migrate(wrapped("", wrap)).codes == {"DDP197"}
