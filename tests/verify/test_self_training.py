"""Scripts that make their own labels between passes, with a library that draws as it fits."""

import textwrap

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill, programs

LIBRARY = """
import numpy as np

class Groups:
    def __init__(self, random_state=None):
        self.chance = np.random if random_state is None else np.random.RandomState(random_state)
    def fit(self, rows):
        self.centres_ = rows[self.chance.permutation(len(rows))[:3]]
        self.labels_ = np.square(rows[:, None] - self.centres_).sum(2).argmin(1)
        return self
    def fit_predict(self, rows):
        return self.fit(rows).labels_
    def split(self, rows):
        return (self.chance.permutation(24)[:12] for _ in range(2))

def grouped(rows):
    return Groups().fit(rows).centres_
"""
TOP = "from sklearn.model_selection import Groups as Splitter\nfrom third import Groups, grouped\ngroups = Groups()"
FEATURES = """\
model.eval()
with torch.no_grad():
    f = torch.cat([model(a.cuda()) for a, _ in DataLoader(train_set, 12)]).cpu()
model.train()
"""
LOADER = "loader = DataLoader({}, 4, shuffle=True, drop_last=True)"
LABELLED = LOADER.format("TensorDataset(X[:24], torch.tensor(groups.fit_predict(f.numpy())))")
TABLE = {"loss": "loss = F.cross_entropy(model(x) @ torch.tensor(table).cuda().T, y)"}
SHARED = "result_on_rank_zero(model("


def labelling(statements, **parts):
    return OLD | {"data": TOP, "new_epoch": FEATURES + statements} | parts


PROGRAMS = {
    "an-estimator-from-before-the-loop": labelling(LABELLED),
    "labels-in-place": labelling("train_set.tensors = X[:24], torch.tensor(Groups().fit(f.numpy()).labels_)"),
    "centres-of-a-fit-for-no-result": labelling("groups.fit(f.numpy())\ntable = groups.centres_", **TABLE),
    "centres-from-a-function": labelling("table = grouped(f.numpy())", **TABLE),
    "a-fit-in-each-step": labelling("", loss=f"table = Groups().fit(X[:, :3].numpy()).centres_\n{TABLE['loss']}"),
    "a-fit-in-set-up": labelling("", data=f"{TOP}\nY[:] = torch.tensor(groups.fit_predict(X.numpy()))"),
    "a-split-for-each-epoch": labelling(
        "kept = next(splits)\n" + LOADER.format("TensorDataset(X[kept], Y[kept])"),
        before="splits = Splitter().split(X)",
    ),
}


def with_library(trees):
    return (
        trees.write(LIBRARY, LIBRARY, "third.py")
        .write(LIBRARY, LIBRARY, "sklearn/model_selection.py")
        .write("", "", "sklearn/__init__.py")
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rewrite_is_equivalent(trees, name):
    with_library(trees).expect_equivalent_rewrite(fill(PROGRAMS[name]))


def test_each_fold_is_drawn_alike(trees):
    top, _, run = fill(
        OLD | {"data": TOP, "loader": "#\n" + LOADER.format("TensorDataset(X[kept], Y[kept])")}
    ).partition("#\n")
    with_library(trees).expect_equivalent_rewrite(
        f"{top}for kept in Splitter().split(X):\n{textwrap.indent(run, '    ')}"
    )


@pytest.mark.parametrize(
    ("statements", "is_shared"),
    [
        (LABELLED, True),
        ("groups.fit(f.numpy())\n" + LOADER.format("list(zip(X, groups.labels_))"), True),
        (LOADER.format("TensorDataset(X[:24][f.amax(1) > 0], Y[:24][f.amax(1) > 0])"), True),
        (LOADER.format("[train_set[i] for i in range(24) if f[i, 0] > 0]"), True),
        (LOADER.format("TensorDataset(X[f.amax(1).argsort()], Y[:24])"), True),
        (LOADER.format("TensorDataset(X[:24], f.argmax(1))"), False),
        (LOADER.format("Subset(train_set, f.amax(1).argsort()[:12])"), False),
        ("print(groups.fit_predict(f.numpy()))", False),
    ],
)
def test_results_are_sent_only_where_rounding_could_set_the_ranks_apart(statements, is_shared):
    assert (SHARED in migrate(fill(labelling(statements))).code()) == is_shared


def test_a_probe_for_the_width_of_the_results_is_not_sent():
    probe = "with torch.no_grad():\n    width = model(X.cuda()).shape[1]"
    parts = labelling(LABELLED.replace("f.numpy()", "np.eye(width)"), before=probe)
    assert SHARED not in migrate(fill(parts)).code()


def test_a_fit_that_is_only_reported_costs_no_exchange():
    assert "share_random_state" not in migrate(fill(labelling("print(groups.fit_predict(f.numpy()))"))).code()


def test_a_call_that_training_makes_too_gets_a_warning():
    parts = labelling(LABELLED, before="def run(x):\n    return model(x)", loss="loss = F.cross_entropy(run(x), y)")
    outcome = migrate(fill(parts | {"new_epoch": parts["new_epoch"].replace("model(", "run(")}))
    assert SHARED not in outcome.code()
    assert [each.code for each in outcome.findings if each.severity == "warning" and not each.fixed] == ["DDP133"]


@pytest.mark.parametrize(("divisor", "verdict"), [("1", (0,)), ("W", (1, "evaluation-results"))])
def test_verify_tells_results_from_a_training_loss_that_they_steer(trees, divisor, verdict):
    steering = {"new_epoch": f"{FEATURES}table = f[:3].numpy()", "epochs": "3", **TABLE}
    report = f"print(f'train {{loss.item():.4f}} val {{val.item() / ({divisor} if epoch == 1 else 1):.4f}}')"
    sampler = "\nif W > 1: loader.sampler.set_epoch(epoch)"
    trees.write(*programs(**steering | {"new_epoch": steering["new_epoch"] + sampler}, report=report)).expect(*verdict)
