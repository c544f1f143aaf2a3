"""A tensor that is changed in place is found under any name, through any view, and after earlier changes."""

import pytest

from tests.rules.support import assert_rewritten

STEP = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
EACH = "for p in model.parameters():\n    "
NOISE = "torch.randn_like(p)"
MEAN = "out.detach().mean(0)"


@pytest.mark.parametrize(
    "change",
    [
        EACH + f"p.data.mul_(0.9)\n    p.data.add_({NOISE})",
        EACH + f"p.data.mul_(0.9).add_({NOISE})",
        EACH + f"p.data *= 0.9\n    p.data += {NOISE}",
        EACH + f"p.detach().view(-1).add_({NOISE}.view(-1))",
        EACH + f"torch.add(p.data, {NOISE}, out=p.data)",
        f"for p in list(model.parameters()):\n    p.data.add_({NOISE})",
        f"for p in list(model.module.head.parameters()) + []:\n    p.data.add_({NOISE})",
        f"for p in filter(lambda each: each.requires_grad, model.parameters()):\n    p.data.add_({NOISE})",
        f"for name, p in model.state_dict().items():\n    p.add_({NOISE})",
        f"for group in opt.param_groups:\n    for p in group['params']:\n        p.data.add_({NOISE})",
        f"for p, state in opt.state.items():\n    state['momentum_buffer'].add_({NOISE})",
        f"p = model.get_parameter('module.head.bias')\np.data.add_({NOISE})",
        f"weights = [p.data for p in model.parameters()]\ntorch._foreach_add_(weights, [{NOISE} for p in weights])",
        "nn.utils.vector_to_parameters(torch.randn(40), model.parameters())",
        f"model.load_state_dict({{name: p + {NOISE} for name, p in model.state_dict().items()}})",
        "model.module.load_state_dict(Net().state_dict())",
    ],
)
def test_noise_on_the_weights_is_the_same_on_all_ranks(change):
    assert_rewritten({"update": STEP + change}, ["DDP132", "share_random_state()"])


def test_a_layer_that_starts_afresh_between_two_stages_is_the_same_on_all_ranks():
    again = "for x, y in loader:\n    loss = F.cross_entropy(model(x.cuda()), y.cuda())\n    "
    slots = {
        "top": "torch.manual_seed(0)",
        "forward": "out = model(x + torch.randn_like(x))",
        "end": "model.module.head.reset_parameters()\n" + again + STEP.strip().replace("\n", "\n    "),
    }
    assert_rewritten(slots, ["share_random_state()\nmodel.module.head.reset_parameters()"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (EACH + "p.data.mul_(0.9).add_(loss.item())", ".add_(mean_over_ranks(loss.item()))"),
        ("for p in list(model.parameters()):\n    p.grad.div_(1 + loss.item())", "mean_over_ranks("),
        ("if loss.item() > 1:\n    for p in list(model.parameters()):\n        p.grad = None", "mean_over_ranks("),
        ("for b in model.buffers():\n    b.mul_(0.5).add_(x.mean(0))", ".add_(mean_over_ranks(x.mean(0)))"),
    ],
)
def test_weights_are_changed_by_the_whole_batchs_figures(change, expected):
    assert_rewritten({"update": STEP + change}, [expected])


def test_weights_are_kept_at_the_same_step_on_all_ranks():
    slots = {
        "setup": "kept = copy.deepcopy(model.state_dict())",
        "update": STEP + "if loss.item() < 1:\n    kept = copy.deepcopy(model.state_dict())",
        "end": "model.load_state_dict(kept)",
    }
    assert_rewritten(slots, ["mean_over_ranks(loss.item())"])


@pytest.mark.parametrize(
    ("top", "change"),
    [
        ("", f"centre.view(1, 4).copy_({MEAN})"),
        ("", f"centre.detach().copy_({MEAN})"),
        ("", f"centre.T[0] = {MEAN}"),
        ("", f"centre.numpy()[:] = {MEAN}"),
        ("", f"for row in centre:\n    row.add_({MEAN})"),
        ("flat = centre.view(4)", f"flat.copy_({MEAN})"),
        ("table = np.zeros((1, 4))\ncentre = torch.from_numpy(table)", f"table[:] = {MEAN}"),
        ("def blend(old, new):\n    old.mul_(0.5)\n    old.add_(new)", f"blend(centre, {MEAN})"),
        ("def blend(old, new):\n    old.mul_(0.5).add_(new)", f"blend(centre, {MEAN})"),
        ("def blend(old, new):\n    old *= 0.5\n    old += new", f"blend(centre, {MEAN})"),
    ],
)
def test_a_running_centre_is_the_whole_batchs(top, change):
    slots = {"top": f"centre = torch.zeros(1, 4)\n{top}", "loss": "loss = F.cross_entropy(out - centre, y)"}
    averaged = "new" if change.startswith("blend") else MEAN
    assert_rewritten(slots | {"update": STEP + change}, [f"mean_over_ranks({averaged})"])


@pytest.mark.parametrize(
    "slots",
    [
        {"setup": "weights = list(model.module.head.parameters())\nweights += list(model.module.body.parameters())"},
        {"setup": "saved = model.state_dict()\nfor name in list(saved):\n    saved[name] = saved[name] * 2"},
        {"update": STEP + "for group in opt.param_groups:\n    group['lr'] *= 0.9"},
        {
            "setup": "mean = copy.deepcopy(model.module)",
            "update": STEP + "for old, p in zip(mean.state_dict().values(), model.state_dict().values()):\n"
            "    old.mul_(0.9).add_(p, alpha=0.1)",
        },
    ],
)
def test_changes_that_all_ranks_make_alike_cost_nothing(slots):
    assert_rewritten(slots, ["!DDP13", "!DDP150"])
