"""What loading one sample leaves behind for the next."""

import textwrap

import pytest

from tests.rules.support import assert_rewritten

DATASET = """\
class Own(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.seen, self.ids, self.order, self.file, self.transform = 0, {{}}, list(range(32)), None, transform
    def __getitem__(self, index):
{}
        return data[index]
"""
WARMING = """\
import torchvision
class Warming:
    seen = 0
    def __call__(self, sample):
        self.seen += 1
        return sample * min(1, self.seen / 64)
"""


def loading(lines, made="Own()", more=""):
    return {"top": more + DATASET.format(textwrap.indent(lines, " " * 8)), "loader": f"loader = DataLoader({made}, 8)"}


@pytest.mark.parametrize(
    "lines",
    [
        "self.seen += 1",
        "self.seen = (self.seen + 1) % 8",
        "if index == 0:\n    random.shuffle(self.order)",
        "if index == 0:\n    self.order = np.random.permutation(32)",
        "if index == 31:\n    self.order.reverse()",
        "label = self.ids.setdefault(index % 4, len(self.ids))",
        "if index not in self.ids:\n    self.ids[index] = len(self.ids)",
    ],
)
def test_state_that_lasts_is_reported(lines):
    assert_rewritten(loading(lines), ["DDP152"])


@pytest.mark.parametrize(
    "lines",
    [
        "if index not in self.ids:\n    self.ids[index] = data[index]",
        "if self.file is None:\n    self.file = open('rows')",
        "self.sample = data[index][0]\nself.sample += 1",
        "random.shuffle(self.order[index])",
    ],
    ids=["cache", "opened-once", "scratch", "one-sample"],
)
def test_state_that_changes_no_sample_is_not(lines):
    assert_rewritten(loading(lines), ["!DDP152"])


@pytest.mark.parametrize(
    "made",
    [
        "Own(Warming())",
        "torch.utils.data.Subset(Own(torchvision.transforms.Compose([Warming()])), range(8))",
        "torchvision.datasets.MNIST('.', transform=Warming())",
    ],
)
def test_the_state_of_a_transform(made):
    assert_rewritten(loading("self.transform(index)", made, WARMING), ["DDP152"])


@pytest.mark.parametrize(
    "slots",
    [
        loading("label = hash(str(index)) % 4"),
        {"forward": "out = model(x * (hash('a') % 3))"},
        {"loader": "loader = DataLoader(data, 8, collate_fn=lambda rows: (rows[0], torch.tensor(hash(str(rows)))))"},
    ],
    ids=["dataset", "loop", "collate"],
)
def test_each_process_hashes_a_text_otherwise(slots):
    assert_rewritten(slots, ["DDP150"])
