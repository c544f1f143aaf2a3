"""Following each kind of block once must give what following every block gives."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codemods.index.follow import follow
from codemods.index.modules import Project
from codemods.index.repeats import Repeats
from codemods.index.values import options
from tests.rules.support import script
from tests.support import migrate

# A block's extra constructor lines, and the lines that its `forward` starts with.
BLOCKS = {
    "plain": ("pass", "pass"),
    "idle": ("self.spare = nn.Linear(4, 4)", "pass"),
    "by-size": ("self.spare = nn.Linear(4, 4)", "if self.width != 8: x = self.spare(x)"),
    "by-switch": ("self.spare = nn.Linear(4, 4)", "if self.on: x = self.spare(x)"),
    "built-by-size": ("self.spare = nn.Linear(4, 4) if width > 4 else None", "if self.spare: x = self.spare(x)"),
    "by-chance": ("self.spare = nn.Linear(4, 4)", "if random.random() < 0.5: x = self.spare(x)"),
    "by-global": ("self.spare = nn.Linear(4, 4)", "if USE_SPARE: x = self.spare(x)"),
    "built-by-global": ("if USE_SPARE: self.spare = nn.Linear(4, 4)", "pass"),
    "by-class": ("if Block.extra: self.spare = nn.Linear(4, 4)", "pass"),
    "by-option": ("self.spare = nn.Linear(4, 4)", "if args.deep: x = self.spare(x)"),
    "detached": ("self.spare = nn.Linear(4, 4)", "x = x + self.spare(x).detach()"),
    "parameter": ("self.gain = nn.Parameter(torch.randn(4))", "x = x * self.gain"),
    "buffer": ("self.register_buffer('noise', torch.randn(4))", "x = x + self.noise"),
    "batchnorm": ("self.norm = nn.BatchNorm1d(4)", "x = self.norm(x)"),
    "frozen": ("self.spare = nn.Linear(4, 4); self.spare.weight.requires_grad = False", "pass"),
    "library": ("self.spare = torchvision.models.resnet18()", "x = self.spare.layer1(x)"),
    "unseen": ("self.spare = timm.create_model('a')", "x = self.spare(x)"),
    "closure": ("self.spare = nn.Linear(4, 4); self.run = lambda x: self.spare(x)", "x = self.run(x)"),
    "checkpoint": ("self.spare = nn.Linear(4, 4)", "x = torch.utils.checkpoint.checkpoint(self.spare, x)"),
    "function": ("pass", "x = Scaled.apply(x)"),
    "on-the-device-of": ("self.spare = nn.Linear(4, 4)", "x = x.to(self.spare(x).device)"),
    "keeps": ("pass", "self.seen = x"),
    "collects": ("pass", "SEEN.append(x)"),
    "across-samples": ("pass", "x = x - x.mean(0)"),
    "draws": ("pass", "x = x + torch.randn(4).cuda()"),
    "names-a-gpu": ("pass", "x = x.cuda(self.width)"),
}
TOP = """
import timm, torchvision
args = argparse.ArgumentParser().parse_args()
USE_SPARE, SEEN = False, []

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

class Block(nn.Module):
    extra = False
    def __init__(self, width, on):
        super().__init__()
        self.width, self.on, self.layer = width, on, nn.Linear(4, 4)
        {built}
    def forward(self, x):
        {run}
        return self.layer(x)

class Stack(nn.Module):
    def __init__(self, on=True):
        super().__init__()
        self.a = Block({sizes[0]}, on)
        self.b = Block({sizes[1]}, True)
        self.aux = Block({sizes[2]}, on)
    def forward(self, x):
        {body}
"""
BODIES = [
    "return self.b(self.a(x)), self.aux(x)",
    "return self.b(x), self.aux(x)",
    "return self.a(self.a(self.b(x))), self.aux(x)",
    "return (self.b(self.a(x)) if args.long else self.a(x)), self.aux(x)",
    "return self.b(self.a(x).detach()), self.aux(x)",
]
BETWEEN = ["", "USE_SPARE = True", "Block.extra = True", "other.eval()", "other.a.requires_grad_(False)"]
BOTH = "out, aux = model(x)\nout = out + aux"
STEPS = [
    BOTH,
    "out, aux = model(x)",
    f"with torch.no_grad():\n    target = other(x)[0]\n{BOTH}\nout = out - target",
    f"model(x)\n{BOTH}",
    f"{BOTH}\nout = out + model(x + 1)[0]",
    f"{BOTH}\nout = other(other(out)[0])[0]",
    f"{BOTH}\nout = other(torch.ones(4, 4))[0].sum() + other(out)[0]",
    f"{BOTH}\nout = out + model.module(x)[0] + model.module(x)[0]",
]
EVALUATIONS = [
    "",
    "for x, y in DataLoader(data):\n    score = other(model(x)[0])[0].sum().item()\nif score > 1:\n    break",
]


def program(block, sizes=(4, 8, 4), body=BODIES[0], on=True, between="", step=BOTH, evaluation="", wraps_other=False):
    built, run = BLOCKS[block]
    other = "nn.DataParallel(Stack().cuda())" if wraps_other else "Stack().cuda()"
    return script(
        top=TOP.format(built=built, run=run, sizes=sizes, body=body),
        model=f"other = {other}\n{between.replace('other.a', 'other.module.a') if wraps_other else between}\n"
        f"model = nn.DataParallel(Stack({on}).cuda())",
        optimizer="opt = torch.optim.SGD([*model.parameters(), *other.parameters()], lr=0.1)",
        forward=step,
        after_epoch=evaluation,
    )


def assert_as_if_all_were_followed(text):
    assert_same_outcome(text)
    assert_same_outcome(already_distributed(text))
    assert_same_outcome(with_apex(text))


def with_apex(text):
    start = "from apex import amp\n[model, other], opt = amp.initialize([model, other], opt, opt_level='O2')\n"
    scaled = "with amp.scale_loss(loss, opt) as scaled:\n            scaled.backward()"
    return (
        text.replace("nn.DataParallel", "").replace("for epoch", f"{start}for epoch").replace("loss.backward()", scaled)
    )


def already_distributed(text):
    start = "torch.distributed.init_process_group('nccl')\ndata = "
    sharded = text.replace("shuffle=True", "sampler=torch.utils.data.DistributedSampler(data)")
    return sharded.replace("nn.DataParallel", "nn.parallel.DistributedDataParallel").replace("data = ", start, 1)


def assert_same_outcome(text):
    with mock.patch.object(Repeats, "once", lambda self, what, outline, follow, learn: follow()):
        expected = migrate(text)
    found = migrate(text)
    assert (found.decisions, found.code()) == (expected.decisions, expected.code())


@pytest.mark.parametrize("block", BLOCKS)
def test_each_kind_of_block(block):
    assert_as_if_all_were_followed(program(block, step=STEPS[3]))


ARRANGEMENTS = st.builds(
    program,
    st.sampled_from(sorted(BLOCKS)),
    st.tuples(*[st.sampled_from([0, 4, 8])] * 3),
    st.sampled_from(BODIES),
    st.sampled_from([True, False, "args.on"]),
    st.sampled_from(BETWEEN),
    st.sampled_from(STEPS),
    st.sampled_from(EVALUATIONS),
    st.booleans(),
)


def test_blocks_in_any_arrangement(examples):
    examples(15)(given(ARRANGEMENTS)(assert_as_if_all_were_followed))()


@pytest.mark.parametrize(
    ("block", "settings", "has_unused"),
    [
        ("plain", {}, False),
        ("plain", {"step": STEPS[1]}, True),
        ("plain", {"body": BODIES[3]}, True),
        ("by-size", {"sizes": (4, 4, 4)}, False),
        ("by-size", {"sizes": (4, 4, 8)}, True),
        ("on-the-device-of", {}, True),
        ("by-switch", {"on": False}, True),
        ("built-by-global", {}, False),
        ("built-by-global", {"between": BETWEEN[1]}, True),
        ("by-class", {"between": BETWEEN[2]}, True),
    ],
)
def test_a_block_that_differs_from_its_twins_is_seen(block, settings, has_unused):
    assert ("find_unused_parameters=True" in migrate(program(block, **settings)).code()) == has_unused


def traced(text):
    project = Project({"train.py": text.encode()})
    return follow(project, project.source("train.py"))


@pytest.mark.parametrize("block", ["batchnorm", "function"])
def test_twins_are_followed_once(block):
    trace = traced(program(block, sizes=(4, 8, 16)))
    followed = [(frame.function.owner.node.name, frame.function.node.name) for frame in trace.frames]
    assert followed.count(("Block", "__init__")) == followed.count(("Block", "forward")) == 1
    assert len(trace.named("torch.nn.BatchNorm1d")) == (6 if block == "batchnorm" else 0)


def test_a_long_model_of_optional_layers_takes_steps_in_proportion():
    def steps(layers):
        body = "\n        ".join(["if x.shape[1] > x.ndim: x = x.relu()"] * layers + [BODIES[0]])
        return len(traced(program("plain", body=body)).ops)

    assert steps(200) < 11 * steps(20)


def test_a_buffer_that_every_call_may_change_does_not_gain_options_for_ever():
    body = "\n        ".join(["self.a.count(x)"] * 50 + [BODIES[0]])
    counting = "self.seen = torch.zeros(1)\n    def count(self, x):\n        if x.any(): self.seen.add_(1)"
    trace = traced(program("plain", body=body).replace("pass", counting, 1))
    assert len(trace.named(".add_")) == 50
    assert max(len(options(each.new)) for each in trace.writes_to("seen")) < 10


def test_the_searches_that_save_following_are_limited_too(monkeypatch):
    text = program("plain", step=STEPS[4], body=BODIES[2])
    assert traced(text).gave_up is None
    monkeypatch.setattr("codemods.index.limits.MAX_SEARCHED", 1)
    assert "looks at more than" in traced(text).gave_up[0]
