"""DDP raises at the second step if a weight got no gradient, and searching for such weights costs time."""

import pytest

from tests.rules.support import assert_rewritten, case, model

SEARCH = "find_unused_parameters=True"
STAGES = "self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))"
COUNTED = "self.n = len(sys.argv)\nself.stages = nn.ModuleList([nn.Linear(4, 4) for _ in range(self.n)])"
ALL_BUT_LAST = "for at in range(self.n - 1):\n    x = self.stages[at](x)"
SPARE = "self.spare = nn.Linear(4, 4)"
BOTH = "return self.head(self.body(x)), self.spare(x)"
EACH = "return [stage(self.head(self.body(x))) for stage in self.stages]"
LOSS = "loss = F.cross_entropy(out, y)"
FOR_TRAINING = "if self.training:\n    x = self.spare(x)"
BY_EPOCH = "out = model(x, epoch)"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("stage-by-the-data", STAGES, "x = self.stages[int(x.sum() > 0)](x)"),
        model("while-it-is-large", SPARE, "while x.norm() > 1:\n    x = self.spare(x) / 2"),
        model("either-layer", SPARE, "x = (self.spare if option else self.body)(x)", forward=BY_EPOCH),
        model("first-stages", STAGES, "for stage in self.stages[: len(sys.argv)]:\n    x = stage(x)"),
        model("two-of-three-stages", STAGES, "for stage in self.stages[:2]:\n    x = stage(x)"),
        model("last-stage", COUNTED, "x = self.stages[-1](x)"),
        model("all-but-the-last-stage", COUNTED, ALL_BUT_LAST),
        model("count-stops-short", STAGES, "for at in range(2):\n    x = self.stages[at](x)"),
        model("all-but-one", COUNTED, "for at in range(len(self.stages) - 1):\n    x = self.stages[at](x)"),
        model("returns-early", STAGES, "for one in self.stages:\n    if x.sum():\n        return x\n    x = one(x)"),
        model("last-result-dropped", COUNTED, "z = x\nfor one in self.stages:\n    x = x + z\n    z = one(x)"),
        model("positions", SPARE, "x = x.gather(1, self.spare(x).topk(4)[1])"),
        model("order", SPARE, "x = x.gather(1, self.spare(x).argsort(1))"),
        model("statistics", "self.norm = nn.BatchNorm1d(4)", "x = x - self.norm.running_mean"),
        model("stops-early", STAGES, "for one in self.stages:\n    x = one(x)\n    if x.sum():\n        break"),
        model("grows-deeper", STAGES, "for at in range(option):\n    x = self.stages[at](x)", forward=BY_EPOCH),
        model("last-of-the-outputs", STAGES, EACH, forward="out = model(x)[-1]"),
        model("output-by-task", SPARE, BOTH, forward="out = model(x)[epoch % 2]"),
        model("either-output", SPARE, BOTH, forward="one, two = model(x)\nout = one if epoch else two"),
        model(
            "second-loss-after-a-warm-up",
            SPARE,
            BOTH,
            forward="out, extra = model(x)",
            loss=f"{LOSS}\nif epoch:\n    loss = loss + extra.mean()",
        ),
        model("weight-without-its-bias", SPARE, "x = F.linear(x, self.spare.weight)"),
        model("bias-without-its-weight", SPARE, "x = x + self.spare.bias"),
        model("trained-in-evaluation-mode", SPARE, FOR_TRAINING, setup="model.eval()"),
        model(
            "sure-in-only-one-of-two-steps",
            SPARE,
            "if option:\n    x = self.spare(x)",
            forward=f"model(x, True).mean().backward()\nopt.step()\n{BY_EPOCH}",
        ),
        model("detached-at-first", SPARE, "x = self.spare(x)\nif option:\n    x = x.detach()", forward=BY_EPOCH),
        model("gradients-off", SPARE, "with torch.set_grad_enabled(option):\n    x = self.spare(x)", forward=BY_EPOCH),
        model("parameter", "self.p = nn.Parameter(torch.ones(4))", "if option:\n    x = x * self.p", forward=BY_EPOCH),
        model("copied-layer", f"{SPARE}\nself.twin = copy.deepcopy(self.spare)", "x = self.twin(x)"),
        model(
            "pattern-of-a-transformer",
            "self.layer = nn.TransformerEncoderLayer(4, 1)\nself.encoder = nn.TransformerEncoder(self.layer, 2)",
            "x = self.encoder(x)",
        ),
        case("extra-heads", top="import torchvision", model="model = nn.DataParallel(torchvision.models.googlenet())"),
    ],
)
def test_searched(slots, expected):
    assert_rewritten(slots, [SEARCH])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("trained-in-training-mode", SPARE, FOR_TRAINING, setup="model.train()"),
        model("every-stage", STAGES, "for at in range(3):\n    x = self.stages[at](x)"),
        model("each-stage-by-number", STAGES, "x = self.stages[2](self.stages[1](self.stages[0](x)))"),
        model("last-stage-apart", COUNTED, f"{ALL_BUT_LAST}\nx = self.stages[-1](x)"),
        model("slice-and-the-rest", COUNTED, "x = self.stages[0](x)\nfor one in self.stages[1:]:\n    x = one(x)"),
        model("one-stage-twice", COUNTED, "x = self.stages[0](x)\nfor one in self.stages:\n    x = one(x)"),
        model("two-streams", COUNTED, "z = x\nfor one in self.stages:\n    x = x + z\n    z = one(x)\nx = x + z"),
        model("values", SPARE, "x = self.spare(x).topk(4)[0]"),
        model("both-outputs", SPARE, BOTH, forward="out, extra = model(x)", loss=f"{LOSS} + extra.mean()"),
        model(
            "each-output-in-turn",
            STAGES,
            EACH,
            forward="outs = model(x)\nprint(outs[-1])",
            loss="loss = 0\nfor at in range(len(outs)):\n    loss += F.cross_entropy(outs[at], y)",
        ),
        model("optional-penalty", "pass", "pass", loss=f"{LOSS}\nif epoch:\n    loss = loss + out.abs().mean()"),
        model("no-bias", "self.spare = nn.Linear(4, 4, bias=False)", "x = F.linear(x, self.spare.weight)"),
        model("weight-and-bias", SPARE, "x = F.linear(x, self.spare.weight, self.spare.bias)"),
        model("in-both-arms", SPARE, "x = self.spare(x) if option else self.spare(-x)", forward=BY_EPOCH),
        case("one-head", top="import torchvision", model="model = nn.DataParallel(torchvision.models.resnet18())"),
    ],
)
def test_not_searched(slots, expected):
    assert_rewritten(slots, [f"!{SEARCH}", "DistributedDataParallel("])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [model("class-centres", SPARE, "pass", loss="loss = F.cross_entropy(out @ model.module.spare.weight, y)")],
)
def test_the_search_would_miss_a_weight_that_the_loss_takes_itself(slots, expected):
    assert_rewritten(slots, ["Replica(", "average_gradients(opt)"])


@pytest.mark.parametrize(("result", "is_unused"), [("a", True), ("a + b", False)])
def test_a_stream_that_ends_in_the_last_block(result, is_unused):
    top = f"""
class Block(Net):
    def forward(self, a, b):
        return self.body(a + b), self.head(a + b)
class Streams(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList([Block() for _ in range(depth)])
    def forward(self, x):
        a = b = x
        for block in self.blocks:
            a, b = block(a, b)
        return {result}"""
    model = "model = nn.DataParallel(Streams(int(sys.argv[1])).cuda())"
    assert_rewritten({"top": top, "model": model}, ["!" * (not is_unused) + "find_unused_parameters=True"])


@pytest.mark.parametrize(
    "taken",
    [
        "x.gather(1, self.spare(x).sort(1).indices)",
        "x * self.spare(x).ge(0)",
        "x + torch.autograd.Variable(self.spare(x))",
        "x + torch.distributions.Normal(self.spare(x), 1).sample()",
        "x.expand_as(self.spare(x))",
    ],
)
def test_a_layer_that_no_gradient_gets_back_to(taken):
    assert_rewritten(*model("", "self.spare = nn.Linear(4, 4)", f"x = {taken}", "find_unused_parameters=True").values)
