"""Steps and reads of gradients that share a statement, and optimizers that a loop steps in turn."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

CLIP = "nn.utils.clip_grad_norm_([*net.parameters(), *head.parameters()], 0.1)"
OWN_CLIP = "nn.utils.clip_grad_norm_(each.param_groups[0]['params'], 0.1)"
HEAD = "head = nn.Linear(3, 3).cuda()\nsecond = torch.optim.SGD(head.parameters(), 0.1)\n"
BOTH = "opt.step()\n    second.step()"
LISTS = {
    "written": "both = [opt, second]",
    "with-an-option-on": "both = [opt]\nif len(sys.argv) < 9:\n    both.append(second)",
    "with-an-option-off": "both = [opt]\nif len(sys.argv) > 9:\n    both.append(second)",
}
IN_TURN = {
    "a-comprehension": "[each.step() for each in both]",
    "a-clip-and-a-comprehension": f"{CLIP}\n[each.step() for each in both]",
    "a-clip-and-a-loop": f"{CLIP}\nfor each in both:\n    each.step()",
    "a-clip-for-each": f"for each in both:\n    {OWN_CLIP}\n    each.step()",
}
TOGETHER = {
    "a-map": "list(map(lambda each: each.step(), both))",
    "a-test": f"if {CLIP} < 50:\n    {BOTH}",
    "an-elif": f"if epoch < 0:\n    pass\nelif torch.isfinite({CLIP}):\n    {BOTH}",
    "an-argument": f"def update(norm):\n    {BOTH}\nupdate({CLIP})",
}


def under_data_parallel(step, listed=LISTS["written"], **more):
    loss = "for each in both:\n    each.zero_grad()\nhead.zero_grad()\nloss = F.cross_entropy(head(model(x)), y)"
    return OLD | {"optimizer": HEAD + listed, "loss": loss, "step": step} | more


def under_apex(step, listed=LISTS["written"], **more):
    wrap = "from apex import amp\namp.initialize([net, head], both, opt_level='O1')\nmodel = net"
    backward = "with amp.scale_loss(loss, both) as scaled:\n    scaled.backward()"
    return under_data_parallel(step, listed, wrap=wrap, backward=backward) | more


@pytest.mark.parametrize("listed", LISTS)
@pytest.mark.parametrize("step", IN_TURN)
def test_each_optimizer_gets_averaged_gradients(trees, step, listed):
    trees.expect_equivalent_rewrite(fill(under_data_parallel(IN_TURN[step], LISTS[listed])))


@pytest.mark.parametrize("listed", ["written", "with-an-option-on"])
@pytest.mark.parametrize("step", IN_TURN)
def test_each_optimizer_gets_unscaled_gradients(trees, step, listed):
    trees.expect_equivalent_rewrite(fill(under_apex(IN_TURN[step], LISTS[listed])))


@pytest.mark.parametrize("under", [under_data_parallel, under_apex])
@pytest.mark.parametrize("step", TOGETHER)
def test_a_step_inside_a_larger_statement(trees, step, under):
    trees.expect_equivalent_rewrite(fill(under(TOGETHER[step])))


def test_an_option_picks_the_function_that_runs_backward(trees):
    scaled = "def back(loss):\n        with amp.scale_loss(loss, both) as scaled:\n            scaled.backward()"
    before = f"if len(sys.argv) < 9:\n    {scaled}\nelse:\n    def back(loss):\n        loss.backward()"
    trees.expect_equivalent_rewrite(fill(under_apex(IN_TURN["a-comprehension"], before=before, backward="back(loss)")))


@pytest.mark.parametrize("listed", ["written", "with-an-option-on"])
def test_a_clip_of_all_weights_between_scaled_steps_needs_a_person(listed):
    step = f"for each in both:\n    {CLIP}\n    each.step()"
    assert migrate(fill(under_apex(step, LISTS[listed]))).blockers == {"AMP211"}


@pytest.mark.parametrize("test", [f"epoch and {CLIP} < 50", "net[0].weight.grad.norm() > 0.4"])
def test_a_test_that_keeps_unscaled_gradients_needs_a_person(test):
    step = f"if {test}:\n    opt.step()\n    opt.zero_grad()"
    parts = under_apex(step, "both = [opt]", loss="loss = F.cross_entropy(model(x), y)")
    assert migrate(fill(parts).replace("opt.zero_grad()", "pass", 1)).blockers == {"AMP211"}


def test_a_backward_pass_and_its_step_in_one_statement_need_a_person():
    assert migrate(fill(under_data_parallel("opt.step()", backward="loss.backward(), second.step()"))).blockers == {
        "DDP141"
    }
