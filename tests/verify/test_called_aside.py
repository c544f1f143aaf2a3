"""A function that the loss calls, and that a library calls too, for each rank alone."""

import pytest

from tests.rules.test_distributed import SAMPLED, spawned
from tests.support import migrate
from tests.verify.scripts import OLD, fill

SHARED = "def scaled(v):\n    return v / v.abs().sum()\n"
DATASET = """
class Samples(Dataset):
    def __init__(self, given=None):
        self.given = given
    def __len__(self):
        return 24
    def __getitem__(self, at):
        return {}, Y[at]
"""
READER = "class Reader:\n    def read(self, at):\n        return scaled(X[at])\n"
OPTIMIZER = """
class Own(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]['params']:
            weight.grad = scaled(weight.grad)
        super().step()
opt = Own(net.parameters(), lr=0.1)
"""


def program(sample="X[at]", made="Samples()", top=SHARED, **parts):
    data = f"{top}{DATASET.format(sample)}train_set = {made}"
    loss = "loss = F.cross_entropy(scaled(model(x)) * 9, y)"
    return fill(OLD | {"start": "", "save": "", "data": data, "loss": loss} | parts)


PROGRAMS = {
    "by-name": program("scaled(X[at])"),
    "as-a-transform-in-a-subset": program("self.given(X[at])", "Subset(Samples(scaled), range(24))"),
    "through-a-reader": program("self.given.read(at)", "Samples(Reader())", SHARED + READER),
    "in-a-step": program(optimizer=OPTIMIZER),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_exchange_goes_to_the_call(trees, name):
    assert "return v / v.abs().sum()" in migrate(PROGRAMS[name]).code()
    trees.expect_equivalent_rewrite(PROGRAMS[name])


def test_a_function_of_the_loss_alone_keeps_the_smaller_exchange():
    assert "return v / sum_over_ranks(v.abs().sum())" in migrate(program()).code()


def test_another_script_s_dataset_counts_too():
    scripts = {"train.py": program(top=""), "other.py": program("scaled(X[at])", top="", loss=OLD["loss"])}
    outcome = migrate({"lib.py": SHARED} | {path: f"from lib import scaled\n{text}" for path, text in scripts.items()})
    assert set(outcome.statuses.values()) == {"migrated"}
    assert outcome.after["lib.py"] == outcome.before["lib.py"]


def test_the_function_that_a_launcher_starts_is_no_part_of_the_data():
    source = spawned({"loader": f"data = Subset(data, [local])\n{SAMPLED}", "end": "torch.save(net, 'a.pt')"})
    assert [each.fixed for each in migrate(source).findings if each.code == "DDP170"] == [True]


def test_a_walk_over_a_set_that_workers_make_too_is_left_with_its_warning():
    top = f"{SHARED}def letters(text):\n    return list(set(text))\n"
    outcome = migrate(program("X[at] * len(letters('ab'))", top=top, before="print(letters('ab'))"))
    assert outcome.status == "migrated"
    assert [each.fixed for each in outcome.findings if each.code == "DDP150"] == [False]


def test_a_dataset_that_holds_its_trainer_does_not_train():
    source = """
    import torch
    class Samples(torch.utils.data.Dataset):
        def __init__(self, owner):
            self.owner, self.train = owner, True
        def __getitem__(self, at):
            return torch.ones(4) * self.train
    class Trainer:
        def train(self):
            model = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x in torch.utils.data.DataLoader(Samples(self), batch_size=8):
                model(x).mean().backward()
                optimizer.step()
    Trainer().train()
    """
    assert migrate(source).status == "migrated"


def test_a_look_at_the_disk_that_workers_take_too_is_left_with_its_warning():
    top = f"{SHARED}def exists(path):\n    return os.path.isfile(path)\n"
    before = "if not exists('mean.pt'):\n    torch.save(X, 'mean.pt')"
    outcome = migrate(program("X[at] * exists('a')", top=top, before=before))
    assert "return os.path.isfile(path)" in outcome.code()
    assert [each.fixed for each in outcome.findings if each.code == "DDP173"] == [False]
