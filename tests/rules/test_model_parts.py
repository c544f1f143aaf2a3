"""What a model is made of: blocks that it runs unnamed, copies or borrows, and what it keeps on itself."""

import textwrap

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model

# DataParallel sets this bias from the first replica's rows alone, which needs a person.
FITS_ITSELF = """\
import functools, torchdiffeq
from collections import OrderedDict
from torch.utils.checkpoint import checkpoint_sequential

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def forward(self, x, *more, **options):
        self.fc.bias.data.copy_(x.mean(0))
        return self.fc(x)
"""
HAS_A_SPARE_LAYER = """\
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.spare = nn.Linear(4, 4)
    def forward(self, x, use_spare=False):
        return self.spare(x) if use_spare else self.fc(x)
"""
NAMED = "self.block = Block()"
NUMBERED = "for i in range(int(sys.argv[1])):\n    self.add_module('block%d' % i, Block())"
TWO_FORWARDS = "out = model(x) + model(x.flip(1))"


def outer(name, built, run, *expected, block=FITS_ITSELF, **slots):
    built, run = (textwrap.indent(text, " " * 8) for text in (built, run))
    top = (
        f"{block}\nclass Outer(nn.Module):\n    def __init__(self):\n        super().__init__()\n{built}\n"
        f"    def forward(self, x):\n{run}\n        return x"
    )
    return case(name, *expected, top=top, model="model = nn.DataParallel(Outer().cuda())", **slots)


def walk(name, built, run):
    return outer(name, built, run, "DDP142")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        walk("by-its-name", NAMED, "x = self.block(x)"),
        walk("children", NUMBERED, "for each in self.children():\n    x = each(x)"),
        walk("named-children", NUMBERED, "for name, each in self.named_children():\n    x = each(x)"),
        walk("listed-children", NAMED, "for each in list(self.children()):\n    x = each(x)"),
        walk("modules-values", NUMBERED, "for each in self._modules.values():\n    x = each(x)"),
        walk("modules-items", NUMBERED, "for name, each in self._modules.items():\n    x = each(x)"),
        walk("modules-key", NUMBERED, "for i in range(int(sys.argv[1])):\n    x = self._modules['block%d' % i](x)"),
        walk("forward-of-a-child", NUMBERED, "for each in self.children():\n    x = each.forward(x)"),
        walk("getattr", NUMBERED, "for i in range(int(sys.argv[1])):\n    x = getattr(self, 'block%d' % i)(x)"),
        walk("dunder-getattr", NAMED, "x = self.__getattr__('block')(x)"),
        walk("get-submodule", NAMED, "x = self.get_submodule('block')(x)"),
        walk("eval", NUMBERED, "for i in range(int(sys.argv[1])):\n    x = eval('self.block%d' % i)(x)"),
        walk("register-module", "self.register_module('block', Block())", "x = self.block(x)"),
        walk("named-in-sequential", "self.all = nn.Sequential(OrderedDict(block=Block()))", "x = self.all.block(x)"),
        walk("added", "self.all = nn.Sequential()\nself.all.add_module('block', Block())", "x = self.all.block(x)"),
        walk("dict-attribute", "self.all = nn.ModuleDict({'block': Block()})", "x = self.all.block(x)"),
        walk("dict-of-pairs", "self.all = nn.ModuleDict([['block', Block()]])", "x = self.all['block'](x)"),
        walk("segments", "self.all = nn.Sequential(Block(), Block())", "x = checkpoint_sequential(self.all, 2, x)"),
        walk("reduce", "self.all = nn.ModuleList([Block()])", "x = functools.reduce(lambda h, f: f(h), self.all, x)"),
        walk("solver", NAMED, "x = torchdiffeq.odeint(self.block, x, torch.ones(2))[1]"),
        walk("vmap", NAMED, "x = torch.vmap(self.block)(x)"),
        walk("encoder", "self.all = nn.TransformerEncoder(Block(), 2)", "x = self.all(x)"),
        walk("copies", "self.all = nn.Sequential(*[copy.deepcopy(Block()) for _ in range(2)])", "x = self.all(x)"),
    ],
)
def test_what_a_block_does_is_seen_however_it_is_reached(slots, expected):
    assert_refused(slots, expected)


def copies(name, run, *expected):
    built = "block = Block()\nself.first, self.second = copy.deepcopy(block), copy.deepcopy(block)"
    return outer(name, built, run, *expected, block=HAS_A_SPARE_LAYER)


def borrowed(name, layers):
    built = f"net = torchvision.models.resnet18()\nself.trunk = {layers}\nself.head = nn.Linear(4, 4)"
    run = "x = self.head(self.trunk(x))"
    return outer(name, built, run, "broadcast_buffers=False", block="import torchvision", forward=TWO_FORWARDS)


def checkpointed(name, made, *expected):
    built = f"{made}\nself.spare = nn.Linear(4, 4)"
    return outer(name, built, "x = self.trunk(x)", *expected, block="import timm, torchvision, transformers")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        copies("each-copy-has-its-own-weights", "x = self.first(self.first(x), True)", "find_unused_parameters=True"),
        copies("spare-layer-in-a-copy", "x = self.second(self.first(x))", "find_unused_parameters=True"),
        copies(
            "all-used",
            "x = self.first(self.first(x), True)\nx = self.second(self.second(x), True)",
            "!find_unused_parameters",
        ),
        borrowed("all-but-the-last", "nn.Sequential(*list(net.children())[:-1])"),
        borrowed("slice", "net.features[:4]"),
        borrowed("copy", "copy.deepcopy(net.layer4)"),
        checkpointed("none", "self.trunk = timm.create_model('a')", "find_unused_parameters=True", "!Replica"),
        checkpointed(
            "transformers",
            "self.trunk = transformers.AutoModel.from_pretrained('a')\nself.trunk.gradient_checkpointing_enable()",
            "Replica(",
        ),
        checkpointed("timm", "self.trunk = timm.create_model('a')\nself.trunk.set_grad_checkpointing()", "Replica("),
        checkpointed("option", "self.trunk = torchvision.models.densenet121(memory_efficient=True)", "Replica("),
        checkpointed("option-off", "self.trunk = torchvision.models.densenet121(memory_efficient=False)", "!Replica"),
        outer(
            "checkpoint-in-a-child",
            "for i in range(int(sys.argv[1])):\n    self.add_module('block%d' % i, Block())",
            "for each in self.children():\n    x = each(x)",
            "Replica(",
            block=HAS_A_SPARE_LAYER.replace("self.fc(x)", "torch.utils.checkpoint.checkpoint(self.fc, x)"),
        ),
        case(
            "borrowed-head-outside-the-wrapper",
            "average_gradients(opt",
            top="import torchvision\nhead = nn.Sequential(*list(torchvision.models.vgg16().classifier.children())[1:])",
            optimizer="opt = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)",
            forward="out = head(model(x))",
        ),
    ],
)
def test_the_wrapper_suits_the_weights_inside(slots, expected):
    assert_rewritten(slots, expected)


WITH_NORM = "model = nn.DataParallel(nn.Sequential(Net(), nn.BatchNorm1d(4)).cuda())\nfixed = torch.ones(8, 4).cuda()"


def sampled(name, code, *expected):
    return case(name, *expected, model=WITH_NORM, after_epoch=code)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        sampled("training-mode", "print(model(fixed))", "DDP129"),
        sampled("switched-back", "model.eval()\nmodel.train()\nprint(model(fixed))", "DDP129"),
        sampled("evaluation-mode", "model.eval()\nprint(model(fixed))\nmodel.train()", "!DDP129"),
        sampled("by-a-flag", "model.train(False)\nprint(model(fixed))\nmodel.train()", "!DDP129"),
        sampled("own-rows", "model(x)", "!DDP129"),
        case("before-the-loop", "DDP129", model=WITH_NORM, setup="print(model(fixed).shape)"),
        case("no-batch-norm", "!DDP129", after_epoch="print(model(torch.ones(8, 4).cuda()))"),
    ],
)
def test_batch_norm_on_a_batch_that_is_not_split(slots, expected):
    assert_rewritten(slots, expected)


AVERAGES = ":\n    self.mean = x.mean().detach()\nx = x - self.mean\nself.mean = self.mean * 0.9"
OFFERED = """\
class Spare(Net):
    def __init__({}):
        super().__init__()
        self.spare = nn.Linear(4, 4)
class Plain(Net):
    def __init__(self, classes):
        super().__init__()
"""


def offered(name, signature, expected):
    built = "model = nn.DataParallel({'a': Spare, 'b': Plain}[sys.argv[1]](classes=4).cuda())"
    return case(name, expected, top=OFFERED.format(signature), model=built)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        offered("takes-the-call", "self, classes, width=2", "find_unused"),
        offered("takes-any-keyword", "self, **options", "find_unused"),
        offered("lacks-the-keyword", "self", "!find_unused"),
        offered("needs-more", "self, classes, width", "!find_unused"),
    ],
)
def test_only_classes_that_can_take_the_call_are_meant(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("made-if-absent", "pass", f"if not hasattr(self, 'mean'){AVERAGES}", "DDP199"),
        model("made-if-unlisted", "pass", f"if 'mean' not in self.__dict__{AVERAGES}", "DDP199"),
        model("made-anew-each-time", "pass", f"if True{AVERAGES}", "!DDP199"),
        case(
            "used-at-once-by-a-model-that-may-run-unwrapped",
            "!DDP196",
            top="class Keeper(Net):\n    def forward(self, x):\n        self.first = self.body(x)\n"
            "        return self.head(self.first)",
            model="model = Keeper().cuda()\nalone = model\nmodel = nn.DataParallel(model)",
            forward="out = alone(x) if sys.argv[1:] else model(x)",
        ),
    ],
)
def test_an_attribute_that_forward_assigns(slots, expected):
    assert_rewritten(slots, expected)
