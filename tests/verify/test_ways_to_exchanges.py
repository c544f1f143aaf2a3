"""An exchange that the rewrite adds is reached by all ranks or by none. Their clocks are a minute apart here."""

import pytest

from tests.verify.scripts import OLD, fill

DUE = "time.time() % 120 < 60"
TOTAL = "print(loss.item() * len(x) / len(train_set))"
AFTER_THE_STEP = {
    "a-report": f"if {DUE}:\n    {TOTAL}",
    "a-second-term": f"if {DUE} and loss.item() > 99:\n    break",
    "a-second-term-with-no-call": f"if {DUE} and loss > 99:\n    break",
    "an-inner-test": f"if {DUE}:\n    if loss.item() > 99:\n        torch.save(1, 'late.pt')",
    "a-copy-of-the-wrapper": f"if {DUE}:\n    copy.deepcopy(model)(x)",
    "a-draw": f"if random.random() < 0.5:\n    {TOTAL}",
    "a-loss": f"if loss.item() > 1.1:\n    {TOTAL}",
    "a-jump": f"if not {DUE}:\n    continue\n{TOTAL}",
    "a-value-that-may-be-none": f"mark = None\nif {DUE}:\n    mark = 1\nif mark is not None:\n    {TOTAL}",
    "a-loop-of-chance": f"rounds = 0\nwhile rounds < random.randint(0, 2):\n    rounds += 1\n    {TOTAL}",
    "a-loop-over-the-classes": "for label in y.unique():\n    print((y == label).sum().item() / len(train_set))",
}


@pytest.mark.parametrize("name", AFTER_THE_STEP)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | {"step": f"opt.step()\n{AFTER_THE_STEP[name]}"}))


def test_a_look_at_the_training_loader_is_no_evaluation(trees):
    trees.expect_equivalent_rewrite(fill(OLD | {"save": f"if {DUE}:\n    shown, _ = next(iter(loader))"}))
