"""The step stores into the loader's dict or list, and gives that to the model as a whole."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

DATA = """
class Samples(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, at):
        return {}
class Net(nn.Linear):
    def forward(self, x, *rest, gain=None, **more):
        return F.linear(x if gain is None else x * gain[:, None], self.weight, self.bias)
train_set = Samples()
"""
DICT, LIST = "{'x': X[at], 'y': Y[at]}", "[{'x': X[at]}, Y[at]]"
HEAD = "head = {}.cuda()\nopt.add_param_group({{'params': head.parameters()}})"
MIX = "b['x'] = b['x'] + b['x'].roll(1, 0)"


def program(change, sample=DICT, call="model(**b), b['y'].cuda()", **more):
    parts = {"data": DATA.format(sample), "net": "net = Net(6, 3)", "loss": f"{change}\nloss = F.cross_entropy({call})"}
    source = fill(OLD | {"start": "", "save": ""} | parts | more)
    return source.replace("x, y in loader:\n        x, y = x.cuda(), y.cuda()", "b in loader:")


PROGRAMS = {
    "mixed": program(MIX),
    "mixed-and-copied": program(f"{MIX}\nb = b.copy()"),
    "centred-by-update": program("b.update(x=b['x'] - b['x'].mean(0))", call="model(b['x']), b['y'].cuda()"),
    "by-position": program("b['gain'] = torch.arange(len(b['x'])) / 6"),
    "of-the-whole-batch": program("b.setdefault('gain', torch.linspace(0, 2, 12))"),
    "inside-a-list": program(MIX.replace("b[", "b[0]["), LIST, "model(b[0]['x']), b[1].cuda()"),
    "through-a-head": program("b['x'] = head(b['x'].cuda())", optimizer=HEAD.format("nn.Linear(6, 6)")),
    "through-a-wrapped-head": program(
        "b.update(x=head(b['x'].cuda()))", optimizer=HEAD.format("nn.DataParallel(nn.Linear(6, 6))")
    ),
    "from-another-loader": program("b['x'] = b['x'] + next(iter(val_loader))[0].repeat(2, 1)"),
    "filtered-in-a-loop": program("keep = b['y'] > 0\nfor k in b:\n    b[k] = b[k][keep]"),
    "filtered-by-items": program("keep = b['y'] > 0\nfor k, v in b.items():\n    b[k] = v[keep]"),
    "its-fields-counted": program("", call="model(**b) / len(b), b['y'].cuda()"),
    "appended": program("b.append(b[1].flip(0))", LIST, "model(**b[0]), b[2].cuda()"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(PROGRAMS[name])


@pytest.mark.parametrize(
    "change",
    [
        "b['x'] = b['x'].cuda() / 2",
        "b['epoch'] = epoch",
        "b.update(gain=torch.ones(len(b['x'])), train=True)",
        "for k in b:\n    b[k] = b[k].cuda()",
        "for k, v in b.items():\n    b[k] = v.cuda()",
        "b = {k: b[k].cuda() for k in b}",
    ],
)
def test_rows_and_settings_keep_the_shards(change):
    assert {"DDP130", "DDP132"}.isdisjoint(migrate(program(change)).codes)
