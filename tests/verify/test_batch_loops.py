"""The loop that takes the batches is not always the innermost one around the step."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

WALK = "    for x, y in loader:\n"
BY_NEXT = "    batches = iter(loader)\n    for _ in range(len(loader)):\n        x, y = next(batches)\n"
COUNTED = {
    "before": "import itertools\nnumbers = itertools.count(1)",
    "loss": "weights = torch.tensor([next(numbers) for _ in y]).cuda() / 24\n"
    "loss = (F.cross_entropy(model(x), y, reduction='none') * weights).mean()",
}
PAIRS = {"loss": "out = model(x)\nloss = (out @ out.t()).logsumexp(1).mean()"}
EACH_OPTIMIZER = {"step": "for each in [opt for _ in sys.argv[:1]]:\n    each.step()"}
REPEATED = {"backward": "for _ in sys.argv[:1]:\n    loss.backward()\n    opt.step()", "step": ""}
RESAMPLED = {
    "new_epoch": "loader = DataLoader(Subset(train_set, np.random.permutation(24)[:12]), 4, shuffle=True)",
    "report": "opt.zero_grad()\nopt.step()",
}


def program(*parts):
    return fill(OLD | {"start": "", "save": ""} | {key: text for each in parts for key, text in each.items()})


PROGRAMS = {
    "a-walk-over-the-optimizers": program(COUNTED, EACH_OPTIMIZER),
    "several-steps-on-a-batch": program(COUNTED, REPEATED),
    "several-steps-on-the-next-batch": program(COUNTED, REPEATED).replace(WALK, BY_NEXT),
    "a-step-after-the-pass": program(RESAMPLED),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(PROGRAMS[name])


def test_a_walk_over_the_optimizers_does_not_cost_the_whole_batch_loop():
    assert "out = gather_equal(out)" in migrate(program(PAIRS, EACH_OPTIMIZER)).code()


def test_a_backward_pass_that_we_see_does_not_excuse_one_that_we_miss():
    warm_up = "for x, y in loader:\n    model(x).mean().backward()\n    opt.step()"
    missed = "import operator\noperator.methodcaller('backward')(loss)"
    assert migrate(program({"before": warm_up, "backward": missed})).blockers == {"DDP190"}


def test_a_step_after_the_pass_leaves_the_new_subset_between_passes():
    assert "model.train()\n    share_random_state()\n" in migrate(PROGRAMS["a-step-after-the-pass"]).code()
