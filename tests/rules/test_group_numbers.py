"""A script may ask for its rank and the number of ranks, and get 0 and 1 beside DataParallel."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten

ASKING = """\
import itertools
import torch.distributed as dist
from torch.utils.data import Dataset, Subset
def rank():
    return dist.get_rank() if dist.is_initialized() else 0
def world():
    return dist.get_world_size() if dist.is_initialized() else 1
"""
STARTING = """\
if 'WORLD_SIZE' in os.environ:
    dist.init_process_group('nccl')
    torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
"""
WRAPPING = """\
if 'WORLD_SIZE' in os.environ:
    model = nn.parallel.DistributedDataParallel(Net().cuda())
else:
    model = nn.DataParallel(Net().cuda())"""
DATASET = """\
class Own(Dataset):
    def __init__(self):
        {}
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return {}
loader = DataLoader(Own(), batch_size=8)"""


def subset(indices):
    return {"loader": f"loader = DataLoader(Subset(data, {indices}), batch_size=8)"}


def dataset(built, sample):
    return {"loader": DATASET.format(built, sample)}


def asking(slots, has_branch):
    branch = {"top": ASKING + STARTING, "model": WRAPPING} if has_branch else {"top": ASKING}
    return {**slots, **branch, "top": branch["top"] + slots.get("top", "")}


SHAPED = {
    "range": subset("range(rank(), 32)"),
    "chunk": subset("torch.arange(32).chunk(2)[rank()]"),
    "filter": subset("[at for at in range(32) if at % 2 == rank()]"),
    "own-generator": subset("np.random.RandomState(rank()).permutation(32)[:24]"),
    "dataset-that-asks": dataset("pass", "data[index * world() + rank()]"),
    "dataset-that-knows": dataset("self.at, self.step = rank(), world()", "data[index * self.step + self.at]"),
    "dataset-that-is-cut": dataset("self.rows = torch.ones(32, 2, 4)[rank() :]", "self.rows[index]"),
    "some-batches": {"walk": "itertools.islice(loader, rank(), None, 2)"},
    "skipped-batches": {"forward": "if epoch % 2 != rank():\n    continue\nout = model(x)"},
    "part-of-a-batch": {"forward": "x, y = x.chunk(2)[rank()], y.chunk(2)[rank()]\nout = model(x)"},
    "labels": {"loss": "loss = F.cross_entropy(out @ out.t(), torch.arange(len(x)).cuda() + rank() * len(x))"},
    "size-of-a-bank": {
        "setup": "bank = torch.ones(8 * world(), 4)",
        "loss": "loss = F.cross_entropy(out @ bank.t(), y)",
    },
    "model": {"top": "class Net(Net):\n    def forward(self, x):\n        return self.head(x) / world()"},
    "rate": {"optimizer": "opt = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank()))"},
    "later-rate": {"after_epoch": "opt.param_groups[0]['lr'] = 0.1 / (1 + rank())"},
    "first-weights": {"setup": "nn.init.constant_(model.module.head.bias, rank())"},
    "steps": {"update": "opt.zero_grad()\nloss.backward()\nif (epoch + rank()) % 2 == 0:\n    opt.step()"},
    "data-for-a-group": {"loader": "if world() > 1:\n    data = Subset(data, range(24))\nloader = DataLoader(data, 8)"},
    "evaluation": {"after_epoch": "with torch.no_grad():\n    print(model(data.tensors[0][rank() :: 2].cuda()))"},
}
HARMLESS = {
    "device": {"loss": "loss = F.cross_entropy(out, y + torch.zeros(1, device=rank()).long())"},
    "device-text": {
        "setup": "weights = torch.ones(4).to(f'cuda:{rank()}')",
        "forward": "out = model(x) * weights",
    },
    "name-in-a-dataset": dataset("self.name = f'part {rank()}'", "data[index]"),
    "augmentation": dataset("self.own = np.random.RandomState(rank())", "data[index][0] + self.own.rand(), 1"),
    "test-of-the-rank": {"after_epoch": "if rank() in (-1, 0):\n    print(epoch)"},
}
both_kinds = pytest.mark.parametrize("has_branch", [False, True], ids=["one-branch", "two-branches"])


@both_kinds
@pytest.mark.parametrize("name", SHAPED)
def test_what_they_shape_needs_a_person(name, has_branch):
    assert_refused(asking(SHAPED[name], has_branch), ["DDP134"])


@both_kinds
@pytest.mark.parametrize("name", HARMLESS)
def test_what_leaves_the_training_alone(name, has_branch):
    assert_rewritten(asking(HARMLESS[name], has_branch), ["!DDP134", "!device=rank()"])


@both_kinds
def test_a_seed_with_the_rank_in_it_does_not_split_the_data(has_branch):
    split = "data, rest = torch.utils.data.random_split(data, [24, 8])"
    loader = f"torch.manual_seed(1 + rank())\n{split}\nloader = DataLoader(data, batch_size=8)"
    assert_rewritten(asking({"loader": loader}, has_branch), ["manual_seed(1 + rank())\nshare_random_state()"])


@pytest.mark.parametrize(
    "setting",
    [
        "shuffle=not dist.is_initialized()",
        "drop_last=world() > 1",
        "sampler=torch.utils.data.RandomSampler(data, num_samples=32 // world())",
    ],
)
def test_a_loader_that_our_group_would_change(setting):
    assert_refused(asking({"loader": f"loader = DataLoader(data, 8, {setting})"}, has_branch=False), ["DDP134"])


@both_kinds
def test_a_model_that_computes_otherwise_in_a_group(has_branch):
    forward = "def forward(self, x):\n        if world() > 1:\n            x = x * 2\n        return self.head(x)"
    assert_rewritten(asking({"top": f"class Net(Net):\n    {forward}"}, has_branch), ["DDP128"])
