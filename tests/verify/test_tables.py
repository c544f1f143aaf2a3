"""A loop has filled a table, and the batch says which entry the loss takes."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

NUMBERS = "[math.log(2 + at) for at in range(len(X))]"
KEY = "int(y.sum())"
LOOKUPS = {
    "a-list": (NUMBERS, f"table[{KEY}]"),
    "a-dict": ("{at: 1 + at for at in range(len(X))}", f"table[{KEY}]"),
    "for-each-sample": (NUMBERS, "sum(table[each] for each in y.tolist()) * 12"),
    "pairs": ("[(at, at + 1) for at in range(len(X))]", f"table[{KEY}][1]"),
    "constants": ("[1 if at % 2 else 3 for at in range(len(X))]", f"table[{KEY}]"),
    "a-slice": (NUMBERS, f"sum(table[: {KEY} + 1])"),
    "a-range": (NUMBERS, f"sum(table[at] for at in range({KEY} + 1))"),
    "popped": (NUMBERS, f"table.pop({KEY})"),
    "functions": ("[lambda at=at: at + 1 for at in range(len(X))]", f"table[{KEY}]()"),
    "cut-by-itertools": (NUMBERS, f"sum(itertools.islice(table, {KEY} + 1))"),
    "an-entry-removed": (f"{NUMBERS} * 9", f"(table.remove(math.log(2 + {KEY})) or sum(table[:19]))"),
    "repeated": ("[1]", f"sum(table * ({KEY} + 1))"),
    "by-recursion": ("0\ndef depth(n):\n    return 1 if n <= 0 else 1 + depth(n - 1)", f"depth({KEY})"),
    "by-position": (NUMBERS, "sum(table[at] for at, _ in enumerate(y))"),
    "caught": (
        "{0: 1}\ndef find(at):\n    try:\n        return table[at]\n    except KeyError:\n        return 2",
        f"find({KEY} % 2)",
    ),
    "advanced": ("itertools.count(1)", f"(sum(0 * next(table) for _ in range({KEY})) + next(table))"),
    "advanced-by-itertools": (f"iter({NUMBERS} * 9)", "sum(itertools.islice(table, len(y)))"),
    "popped-for-each-sample": (f"{NUMBERS} * 9", "sum(table.pop() for _ in y)"),
    "a-search": ("[at * 2 for at in range(len(X))]", f"(1 + ({KEY} in table))"),
}


def program(table, divisor):
    loss = f"loss = F.cross_entropy(model(x), y) / {divisor}"
    return fill(OLD | {"start": "import itertools", "save": "", "before": f"table = {table}", "loss": loss})


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(program(*LOOKUPS[name]))


WINDOWS = {
    "a-tensor": "table[at : at + len(y)]",
    "with-a-limit": "table[at : min(at + x.size(0), 24)]",
    "a-list": "torch.tensor(numbers[at : at + len(y)]).cuda()",
    "from-the-start": "table[:size]",
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_as_long_as_the_batch_meets_all_of_it(trees, name):
    parts = {
        "loader": "size = 12\nloader = DataLoader(train_set, size)",
        "before": f"numbers = {NUMBERS}\ntable = torch.tensor(numbers).cuda()",
        "new_epoch": "at = 0",
        "loss": f"loss = (F.cross_entropy(model(x), y, reduction='none') * {WINDOWS[name]}).mean()\nat += len(y)",
    }
    trees.expect_equivalent_rewrite(fill(OLD | {"start": "", "save": ""} | parts))


def test_a_layer_that_each_step_draws_is_the_same_for_all_samples(trees):
    trees.expect_equivalent_rewrite(program("0", "nn.Linear(6, 1).cuda()(x).exp().mean()"))


@pytest.mark.parametrize("divisor", ["table[epoch]", "sum(table[:epoch + 1])", "sum(table[:2])", "table.pop()"])
def test_a_key_that_all_ranks_have_costs_nothing(divisor):
    outcome = migrate(program(NUMBERS, divisor))
    assert f"loss = F.cross_entropy(model(x), y) / {divisor}\n" in outcome.code()
    assert "DDP132" not in outcome.codes
