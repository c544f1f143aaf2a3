"""An edit that one run of a line needs must leave right what else the line runs, or an option puts there."""

import pytest

from tests.support import migrate
from tests.two_branches import ON_FIRST, two_branches
from tests.verify.scripts import OLD, fill

WEIGHT = "torch.tensor([1.0, 5.0, 0.2]).cuda()"
WEIGHTED = f"nn.CrossEntropyLoss({WEIGHT})"
SUMMED = "nn.CrossEntropyLoss(reduction='sum')"
OWN = """
import functools
class Own(nn.Module):
    def __init__(self, name, finish):
        super().__init__()
        self.finish = finish
        setattr(self, name, torch.tensor([1.0, 5.0, 0.2]).cuda() if name == "weight" else 0)
    def forward(self, scores, classes):
        return self.finish(F.cross_entropy(scores, classes, reduction="none"))
"""
PAIRS = {
    "a-mean-that-has-weights": (WEIGHTED, "Own('weight', torch.mean)"),
    "a-mean-that-ignores-a-class": (WEIGHTED, "Own('ignore_index', torch.mean)"),
    "a-loss-for-each-sample": (WEIGHTED, "Own('other', torch.square)"),
    "weights-that-the-helper-cannot-see": (WEIGHTED, f"lambda out, y: F.cross_entropy(out, y, {WEIGHT})"),
    "weights-in-a-partial": (WEIGHTED, f"functools.partial(F.cross_entropy, weight={WEIGHT})"),
    "weights-of-another-kind": (WEIGHTED, f"nn.MultiMarginLoss(weight={WEIGHT})"),
    "a-module's-mean-for-a-sum": (SUMMED, "Own('other', torch.mean)"),
    "a-function's-mean-for-a-sum": (SUMMED, "lambda out, y: out.pow(2).mean()"),
}
CENTRED = "def centred(h, axis):\n    return h - h.mean(axis, keepdim=True)"
PARTS = """
class Part(nn.Module):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting
    def forward(self, h):
        return {}
class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Part(each) for each in ({})])
    def forward(self, h):
        return sum(part(h).pow(2).mean() for part in self.parts)
head = Head()
"""
BY_A_FLAG = "h.mean() if self.setting else h.sum()"
SIBLINGS = {
    "axes": PARTS.format("h - h.mean(self.setting, keepdim=True)", "1, 0"),
    "flags": PARTS.format(BY_A_FLAG, "1, 0"),
    "functions": PARTS.format("self.setting(h)", "torch.mean, torch.sum"),
    "a-later-change": PARTS.format(BY_A_FLAG, "1, 1") + "head.parts[0].setting = 0\nhead.parts[1].setting = 1",
}


def chosen(first, second, is_first=True, loss="loss = criterion(model(x), y)"):
    before = f"{OWN}criterion = ({first}) if len(sys.argv) {'<' if is_first else '>'} 9 else ({second})"
    return fill(OLD | {"before": before, "loss": loss})


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_an_option_picks_the_criterion(trees, name, is_first):
    trees.expect_equivalent_rewrite(chosen(*PAIRS[name], is_first, "loss = criterion(model(x), y).mean()"))


@pytest.mark.parametrize("name", ["a-module's-mean-for-a-sum", "a-mean-that-has-weights"])
def test_its_result_is_the_loss(trees, name):
    trees.expect_equivalent_rewrite(chosen(*PAIRS[name], is_first=False))


def test_only_the_criterion_that_needs_it_is_weighed():
    code = migrate(chosen(*PAIRS["a-mean-that-has-weights"])).code()
    assert "if isinstance(criterion, nn.CrossEntropyLoss) else criterion(model(x), y)" in code
    assert "gather" not in code


@pytest.mark.parametrize("test", ["<", ">"])
def test_an_option_picks_what_saves(trees, test):
    before = f"def own(state, path):\n    torch.save(state, path)\nsave = torch.save if len(sys.argv) {test} 9 else own"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": before, "save": "save(net.state_dict(), 'model.pt')"}))


@pytest.mark.parametrize("figure", ["total / 2", "torch.cat(seen).max().item()"])
def test_a_figure_that_rank_0_also_asks_for_alone(trees, figure):
    old = two_branches(
        before=f"def figure(total, seen):\n    return {figure}",
        new_epoch="total, seen = 0, []",
        loss="out = model(x)\nloss = F.cross_entropy(out, y)\ntotal += loss.item()\nseen.append(out.detach())",
        report="opt.param_groups[0]['lr'] = 0.1 / figure(total, seen)",
        save=f"{ON_FIRST}figure(total, seen)",
    )
    trees.expect_equivalent_rewrite(old)


@pytest.mark.parametrize("loss", ["v.pow(2).sum() + out.mean()", "out.pow(2).mean() * len(v)", "v.pow(2).sum(0).max()"])
def test_an_option_picks_the_samples_or_a_weight(trees, loss):
    step = f"out = model(x)\nv = out if len(sys.argv) > 9 else net[3].weight\nloss = {loss} + 0 * out.mean()"
    trees.expect_equivalent_rewrite(fill(OLD | {"loss": step}))


@pytest.mark.parametrize("other", ["net[3].weight", "out.sum(0)"])
def test_a_penalty_on_a_list_of_samples_and_other_tensors(trees, other):
    listed = f"out = model(x)\nterms = [out]\nif len(sys.argv) < 9:\n    terms.append({other})"
    trees.expect_equivalent_rewrite(fill(OLD | {"loss": f"{listed}\nloss = sum(each.tanh().sum() for each in terms)"}))


def test_a_mean_that_is_of_the_samples_only_once(trees):
    loss = "loss = F.cross_entropy(centred(centred(model(x), 1).tanh(), 0), y)"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": CENTRED, "loss": loss}))


@pytest.mark.parametrize("name", SIBLINGS)
def test_parts_that_one_line_builds(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | {"before": SIBLINGS[name], "loss": "loss = head(model(x))"}))


@pytest.mark.parametrize(
    "before",
    [
        "a, b = [nn.CrossEntropyLoss() for _ in range(len(sys.argv) + 1)]\na.reduction = 'sum'",
        "a, b = nn.CrossEntropyLoss(), nn.CrossEntropyLoss()\n(a if len(sys.argv) < 9 else b).reduction = 'sum'",
    ],
)
def test_a_reduction_for_one_of_several_criteria(trees, before):
    loss = "out = model(x)\nloss = a(out, y) + b(out, y)"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": before, "loss": loss}))


@pytest.mark.parametrize("switch", ["both[0].eval()", "(a if len(sys.argv) < 9 else b).eval()"])
@pytest.mark.parametrize("both", ["[build(), build()]", "[build() for _ in range(len(sys.argv) + 1)]"])
def test_evaluation_mode_for_one_of_several_teachers(trees, both, switch):
    build = "def build():\n    return nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).cuda()\n"
    loss = "loss = F.mse_loss(model(x), (a(x) + b(x)).detach())"
    trees.expect_equivalent_rewrite(fill(OLD | {"before": f"{build}a, b = both = {both}\n{switch}", "loss": loss}))
