"""What a wrapped model does in `forward`, besides computing its result."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, model

KEEP = "self.features = self.body(x)"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("counter", "self.steps = 0", "self.steps += 1\nx = x / self.steps", "DDP199"),
        model("flag", "self.is_new = True", "if self.is_new:\n    self.is_new = False\n    x = x * 2", "DDP199"),
        model("list", "self.seen = []", "self.seen.append(x.mean(0))\nx = x - torch.stack(self.seen).sum(0)", "DDP199"),
        model("a-kept-size-and-a-copy", "", "self.size = x.size(0)", "!without_graphs", end="copy.deepcopy(model)"),
        model("kept-features-and-an-early-copy", "", KEEP, "!without_graphs", setup="copy.deepcopy(model)"),
        model("kept-features-and-a-copy", "", KEEP, "deepcopy(without_graphs(model))", end="copy.deepcopy(model)"),
        model("list-that-is-never-read", "self.seen = []", "self.seen.append(x.shape)", "!DDP199"),
        model("dict", "self.seen = {'steps': 0}", "self.seen['steps'] += 1\nx = x / self.seen['steps']", "DDP199"),
        model("assigned-before-it-is-read", "self.seen = None", "self.seen = x\nx = x * self.seen", "!DDP199"),
        model("buffer", "self.register_buffer('runs', torch.ones(1))", "self.runs += 1\nx = x / self.runs", "!DDP199"),
        model(
            "constant-that-the-loss-reads-too",
            "self.masks = {}",
            "self.masks['all'] = torch.ones(4)",
            "!DDP196",
            loss="loss = F.cross_entropy(out * model.module.masks['all'], y)",
        ),
        model(
            "pruned",
            "pass",
            "pass",
            "DDP199",
            after_epoch="nn.utils.prune.l1_unstructured(model.module.head, 'weight', 1)",
        ),
        model(
            "pruned-by-chance",
            "pass",
            "pass",
            "DDP132",
            after_epoch="nn.utils.prune.random_unstructured(model.module.head, 'weight', 1)",
        ),
        model(
            "scores-or-a-loss-first",
            "pass",
            "h = self.head(self.body(x))\nreturn (h,) if option is None else (F.cross_entropy(h, option), h)",
            "!DDP131",
            "!DDP132",
            forward="out = model(x, y if len(sys.argv) else None)",
            loss="loss = out[0]\nif torch.cuda.device_count() > 1:\n    loss = loss.mean()",
        ),
        model("never-read", "self.seen = None", "self.seen = x", "!DDP199"),
        model("clipped-for-some-shapes", "pass", "if x.dim() == 2:\n    self.body.bias.data.clamp_(0, 1)", "!DDP142"),
        model("weights-are-clipped", "pass", "self.body.weight.data.clamp_(-1, 1)", "!DDP142"),
        model(
            "figure-stored-in-the-model",
            "self.heat = 1",
            "x = x / self.heat",
            "mean_over_ranks(",
            after_epoch="model.module.heat = loss.item()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("weights-from-samples", "pass", "self.body.bias.data.copy_(x.mean(0))", "DDP142"),
        model("weights-in-two-steps", "pass", "self.body.bias.data.mul_(0.5).add_(x.mean(0))", "DDP142"),
        model("weights-after-a-test", "pass", "if x.mean() > 0:\n    self.body.bias.data.zero_()", "DDP142"),
        model("weights-by-chance", "pass", "self.body.bias.data.normal_()", "DDP142"),
        model("renormalised-rows", "self.table = nn.Embedding(4, 4, max_norm=1)", "x = self.table(x)", "DDP142"),
        model(
            "penalty-in-an-attribute",
            "self.penalty = 0",
            "self.penalty = self.body(x).square().mean()",
            "DDP196",
            loss="loss = F.cross_entropy(out, y) + model.module.penalty",
        ),
    ],
)
def test_refused(slots, expected):
    assert_refused(slots, expected)


def test_a_wrapper_inside_a_model_that_we_cannot_see_still_splits_the_batch():
    """Gathering its input would give BatchNorm the whole batch."""
    model = "model = eval(sys.argv[1])().cuda()\nmodel.encoder = nn.DataParallel(model.encoder)"
    slots = {"model": model, "loss": "loss = F.cross_entropy(out, torch.arange(8).cuda())"}
    assert_rewritten(slots, ["WholeBatchReplica(model.encoder", "!gather_", "DDP192"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("own", "self.u = nn.Parameter(torch.ones(4))", "self.u.data = F.normalize(self.u, dim=0)", "DDP199"),
        model("of-a-layer", "", "self.body.weight.data = self.body.weight.data.clamp(-1, 1)", "DDP199"),
        model("by-name", "", "getattr(self.body, sys.argv[1]).data = torch.ones(4)", "DDP199"),
        model("of-an-activation", "", "x.data = x.data.sign()", "!DDP199"),
    ],
)
def test_a_weight_that_forward_gives_new_data(slots, expected):
    assert_rewritten(slots, expected)
