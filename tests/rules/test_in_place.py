"""A tensor that is changed in place is found under any name, through any view, and after earlier changes."""

import textwrap

import pytest

from tests.rules.support import assert_rewritten, case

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
        "for p in random.sample(list(model.parameters()), 1):\n    p.data.mul_(0.5)",
        "random.choice([model.module.body, model.module.head]).weight.data.mul_(0.5)",
        "for u, _ in DataLoader(data, 8, shuffle=True):\n    model.module.body.bias.data.lerp_(u.cuda().mean(0), 0.5)",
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
        ("centre = np.random.rand(4)\ndef blend(old, new):\n    old += new", f"blend(centre, {MEAN})"),
        ("centre = np.zeros(4)", f"np.add(centre, {MEAN}, centre)"),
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


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("if loss.item() > 1:\n    bump(centre)", "mean_over_ranks(loss.item()) > 1"),
        ("if random.random() > 0.5:\n    bump(centre)", "from_rank_zero("),
        ("for label in y:\n    bump(centre)", "DDP132"),
        ("bump(centre, torch.rand(4))", "from_rank_zero(torch.rand(4))"),
        ("centre.view(2, 2).bernoulli_(0.5)", "DDP132"),
        ("bump(centre)", "!DDP13"),
    ],
)
def test_all_ranks_change_a_shared_tensor_alike(change, expected):
    top = "centre = torch.zeros(4)\ndef bump(tensor, by=1):\n    tensor.add_(by)"
    slots = {"top": top, "loss": "loss = F.cross_entropy(out - centre, y)", "update": STEP + change}
    assert_rewritten(slots, [expected])


@pytest.mark.parametrize(
    ("setup", "read", "change"),
    [
        ("c = nn.Parameter(torch.zeros(4), requires_grad=False)", "c", f"c.data.mul_(0.5).add_({MEAN})"),
        ("held = Net()\nheld.register_buffer('c', torch.zeros(4))", "held.c", f"held.register_buffer('c', {MEAN})"),
        ("held = Net()\nheld.register_buffer('c', torch.zeros(4))", "held.c", f"held._buffers['c'].add_({MEAN})"),
        ("held = {'c': 0}", "held['c']", f"held.update(c={MEAN})"),
        ("teacher = copy.deepcopy(model.module)", "teacher(x)", f"teacher.head.bias.data.add_({MEAN})"),
        ("w = torch.ones(4)\nrate = nn.MultiMarginLoss(weight=w)", "rate(w, w)", f"w.add_({MEAN})"),
        ("lr = torch.tensor(0.1)\nopt = torch.optim.SGD(model.parameters(), lr=lr)", "0", f"lr.copy_({MEAN}[0])"),
    ],
)
def test_what_keeps_a_tensor_sees_its_changes(setup, read, change):
    slots = {"setup": setup, "loss": f"loss = F.cross_entropy(out - {read}, y)", "update": STEP + change}
    assert_rewritten(slots, ["DDP13"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "masks-are-drawn-again",
            "DDP132",
            setup="masks = {name: torch.ones_like(p) for name, p in model.named_parameters()}",
            update=STEP + "for name, p in model.named_parameters():\n    p.data.mul_(masks[name])",
            after_epoch="for name in masks:\n    masks[name] = torch.rand_like(masks[name]) > 0.5",
        ),
        case(
            "a-teacher-is-copied-after-some-batches",
            "DDP132",
            setup="teacher = copy.deepcopy(model.module)",
            loss="loss = F.mse_loss(out, teacher(x).detach())",
            update=STEP + "if x.mean() > 0:\n    teacher = copy.deepcopy(model.module)",
        ),
        case(
            "one-perturbation-for-all-samples",
            "DDP132",
            setup="delta = torch.zeros(4)",
            forward="shift = delta.detach().requires_grad_()\nout = model(x + shift)",
            update=STEP + "delta = delta + shift.grad",
        ),
    ],
)
def test_the_loop_keeps_whole_batches(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("batch /= 2\nbatch -= batch.mean()", "mean_over_ranks(batch.mean())"),
        ("if batch.mean() > 0:\n    batch.neg_()", "mean_over_ranks(batch.mean())"),
        ("if random.random() > 0.5:\n    batch.neg_()", "from_rank_zero(random.random())"),
        ("for at, row in enumerate(batch):\n    row.add_(at)", "DDP132"),
        ("array = batch.numpy()\narray -= array.mean(0)", "mean_over_ranks(array.mean(0))"),
        ("batch /= 2\nbatch -= 1", "!DDP13"),
    ],
)
def test_a_function_changes_the_batch_in_place(body, expected):
    top = "def prepare(batch):\n" + textwrap.indent(body, "    ")
    assert_rewritten({"top": top, "forward": "prepare(x)\nout = model(x)"}, [expected])


@pytest.mark.parametrize("body", ["value.sqrt_()", "value **= 0.5", "value.mul_(len(y))"])
def test_a_function_changes_the_loss_in_place(body):
    slots = {"top": f"def finish(value, y):\n    {body}", "loss": "loss = out.pow(2).mean()\nfinish(loss, y)"}
    assert_rewritten(slots, ["DDP13", "!mean_over_ranks(value)"])


@pytest.mark.parametrize("alias", ["table.data", "np.asarray(table)", "table[:1]"])
def test_an_earlier_view_shows_a_later_figure(alias):
    update = STEP + "table[0] = loss.item()\nopt.param_groups[0]['lr'] = float(shown[0])"
    assert_rewritten({"setup": f"table = torch.zeros(4)\nshown = {alias}", "update": update}, ["mean_over_ranks("])


@pytest.mark.parametrize("store", ["terms['l1'] = out.abs().sum()", "terms.update(l1=out.abs().sum())"])
def test_a_term_in_a_librarys_dict_is_the_whole_batchs(store):
    loss = f"terms = json.loads(sys.argv[1]).copy()\n{store}\nloss = out.mean() + sum(terms.values())"
    assert_rewritten({"loss": loss}, ["DDP13"])


def test_a_figure_that_joins_a_state_dict_is_the_whole_batchs():
    end = "saved = model.state_dict()\nsaved['loss'] = loss.item()\ntorch.save(saved, 'a.pt')"
    assert_rewritten({"end": end}, ["mean_over_ranks(loss.item())"])


def test_a_figure_that_is_loaded_with_a_state_dict_is_the_whole_batchs():
    setup = "first, _ = next(iter(loader))\nsaved = model.state_dict()\nsaved['module.body.bias'] = first.mean(0)\n"
    assert_rewritten({"setup": setup + "model.load_state_dict(saved)"}, ["mean_over_ranks(first.mean(0))"])


def test_all_ranks_count_the_training_data_in_one_order():
    setup = "counts = np.zeros(4)\nfor _, labels in loader:\n    np.add.at(counts, labels.numpy()[:1], 1)"
    slots = {"setup": setup, "loss": "loss = F.cross_entropy(out * torch.tensor(counts), y)"}
    assert_rewritten(slots, ["DDP150"])
