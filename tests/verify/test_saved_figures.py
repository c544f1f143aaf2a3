"""A figure of the batches that stands in a list or a dict is added up over the ranks once, wherever it is used."""

import pytest

from tests.verify.scripts import OLD, fill

SAVE = "torch.save(state, 'state.pt')"
RATE = "opt.param_groups[0]['lr'] = 0.01 * "
SAVES = {
    "the-best-is-the-last": f"if right > best:\n    best = right\n    state = dict(best=best, last=right)\n    {SAVE}",
    "stored-again": f"state = {{'a': right}}\nstate['b'] = right\n{SAVE}",
    "read-back": f"state = {{'a': right}}\n{SAVE}\n{RATE}state['a']",
    "read-back-first": f"state = [epoch, right]\n{RATE}state[1]\n{SAVE}",
    "a-size-in-a-nested-list": f"history.append([seen, epoch + 1])\nstate = np.array(history)\n{SAVE}",
}


@pytest.mark.parametrize("name", SAVES)
def test_the_rewrite_is_equivalent(trees, name):
    parts = {
        "start": "",
        "before": "best, history = 0, []",
        "new_epoch": "right = seen = 0",
        "step": "opt.step()\nright += (y > 0).sum().item()\nseen += len(y)",
        "save": SAVES[name],
    }
    trees.expect_equivalent_rewrite(fill(OLD | parts))
