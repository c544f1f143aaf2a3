"""Code that runs later than it is written: after a `yield`, or in the next round."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

HEAD = "head = nn.Linear(3, 3).cuda()\nopt.add_param_group({'params': head.parameters()})\n"
THROUGH_HEAD = "loss = F.cross_entropy(head(model(x)), y)"
CLIP = "nn.utils.clip_grad_norm_(head.parameters(), 0.01)"
MANAGER = "import contextlib\n@contextlib.contextmanager\ndef managed():\n"
SUMMED = "loss = F.cross_entropy(model(x), y, reduction='sum')"


def after_each_batch(code, **more):
    before = f"last = 9.0\ndef batches():\n    for batch in loader:\n        yield batch\n        {code}"
    return {"before": before, "batches": "batches()", "step": "opt.step()\nlast = loss.item()", **more}


SCRIPTS = {
    "a-generator-sets-the-rate": after_each_batch("opt.param_groups[0]['lr'] = 0.1 * loss.item()"),
    "a-generator-ends-the-pass": after_each_batch("if last < 1.2: return", epochs="5"),
    "a-manager-clips-and-steps": {
        "before": f"{HEAD}{MANAGER}    yield\n    {CLIP}\n    opt.step()",
        "loss": "pass",
        "backward": f"with managed():\n    {THROUGH_HEAD}\n    loss.backward()",
        "step": "pass",
    },
    "gradients-enabled-again": {"loss": f"with torch.no_grad(), torch.enable_grad():\n    {SUMMED}"},
    "gradients-set-on-again": {"loss": f"with torch.no_grad(), torch.set_grad_enabled(True):\n    {SUMMED}"},
    "inference-mode-off": {"loss": f"with torch.inference_mode(not model.training):\n    {SUMMED}"},
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_rewrite_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(fill(OLD | SCRIPTS[name]))


@pytest.mark.parametrize(("first", "last"), [(CLIP, "pass"), ("pass", CLIP)])
def test_a_step_on_the_last_rounds_gradients(trees, first, last):
    loss = f"{first}\nopt.step()\nopt.zero_grad(True)\n{THROUGH_HEAD}"
    old = fill(OLD | {"before": HEAD, "loss": loss, "step": last})
    trees.expect_equivalent_rewrite(old.replace("opt.zero_grad()", "pass"))


def test_a_loss_whose_gradient_we_cannot_see_needs_a_person():
    before = f"{MANAGER}    with torch.enable_grad():\n        yield"
    loss = f"with torch.no_grad():\n    with managed():\n        {SUMMED}"
    assert migrate(fill(OLD | {"before": before, "loss": loss})).blockers == {"DDP190"}
