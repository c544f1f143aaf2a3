"""Teachers, copies and choices that come from the model as it trains."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model

NORMED = {
    "top": "def build():\n    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()",
    "model": "model = nn.DataParallel(build())",
}
TEACHER = "teacher = build().eval()"
DISTIL = "loss = F.mse_loss(out, teacher(x).detach())"
AVERAGE = "for a, b in zip(teacher.{0}, model.{0}):\n    a.copy_(0.9 * a + 0.1 * b)"
SECOND_ROUND = (
    "for a, b in DataLoader(torch.utils.data.Subset(data, {}), 8):\n"
    "    F.cross_entropy(model(a.cuda()), b.cuda()).backward()\n    opt.step()"
)


@pytest.mark.parametrize(
    "slots",
    [
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": "teacher.load_state_dict(model.module.state_dict())"},
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": AVERAGE.format("buffers()")},
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": AVERAGE.format("state_dict().values()")},
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": "teacher = copy.deepcopy(model.module).eval()"},
        {
            "setup": "teacher = None",
            "loss": "loss = out.mean() if teacher is None else F.mse_loss(out, teacher(x).detach())",
            "after_epoch": "teacher = copy.deepcopy(model.module).eval()",
        },
        {
            "setup": "teacher = torch.optim.swa_utils.AveragedModel(model.module, use_buffers=True).eval()",
            "loss": DISTIL,
            "after_epoch": "teacher.update_parameters(model.module)",
        },
        {
            "setup": TEACHER,
            "loss": DISTIL,
            "after_epoch": AVERAGE.format("modules()").replace("b)", "b.running_var)"),
        },
        {"after_epoch": "model.eval()\nmodel.module[0].bias.data = model.module(data.tensors[0].cuda()).mean(0)"},
        {"loss": "loss = F.mse_loss(out, model.module[1].running_mean.expand_as(out))"},
    ],
)
def test_running_statistics_that_training_uses_elsewhere_are_shared(slots):
    assert_rewritten({**NORMED, **slots}, ["with_shared_buffers("])


@pytest.mark.parametrize(
    "slots",
    [
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": "best = copy.deepcopy(model.state_dict())"},
        {"setup": TEACHER, "loss": DISTIL, "after_epoch": AVERAGE.format("parameters()")},
        {"setup": "teacher = copy.deepcopy(model.module).eval()", "loss": DISTIL},
        {"setup": TEACHER, "after_epoch": f"{AVERAGE.format('buffers()')}\nprint(teacher(x))"},
    ],
)
def test_other_teachers_and_averages_cost_no_exchange(slots):
    assert_rewritten({**NORMED, **slots}, ["!with_shared_buffers"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "samples-that-the-model-picks",
            "Subset(data, chosen_by_rank_zero(picked))",
            end="picked = model(data.tensors[0].cuda()).std(1).topk(8).indices\n" + SECOND_ROUND.format("picked"),
        ),
        case("samples-that-it-does-not", "!chosen_by_rank_zero", end=SECOND_ROUND.format("range(8)")),
        case(
            "weights-set-from-a-first-batch",
            "mean_over_ranks(first.mean(0))",
            model="net = Net().cuda()\nfirst, _ = next(iter(loader))\nnet.body.bias.data = first.mean(0)\n"
            "model = nn.DataParallel(net)",
        ),
        case(
            "weights-scaled-by-a-first-batch",
            "gather_",
            model="net = Net().cuda()\nfirst, _ = next(iter(loader))\nnet.body.weight.data.div_(first.std())\n"
            "model = nn.DataParallel(net)",
        ),
        case(
            "statistics-of-an-averaged-wrapper",
            "DDP129",
            **NORMED,
            setup="swa = torch.optim.swa_utils.AveragedModel(model)",
            end="torch.optim.swa_utils.update_bn(loader, swa)",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


EVALUATED = {
    "after_epoch": "model.eval()\nwith torch.no_grad():\n    print(model(data.tensors[0].cuda()))\nmodel.train()"
}


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("no-statistics", "self.n = nn.BatchNorm1d(4, track_running_stats=False)", "x = self.n(x)", "DDP129"),
        model("running-statistics", "self.n = nn.BatchNorm1d(4)", "x = self.n(x)", "!DDP129"),
        model("by-function", "", "x = F.batch_norm(x, None, None, training=True)", "DDP129"),
        model("centred", "", "x = x - x.mean(dim=0, keepdim=True)", "DDP129"),
        model("scaled-by-the-largest", "", "x = x / (x.abs().max() + 1)", "DDP129"),
        model("all-pairs", "", "x = (x @ x.t()).softmax(1) @ x", "DDP129"),
        model("in-training-alone", "", "if self.training:\n    x = x - x.mean(0)", "!DDP129"),
        model("each-sample-alone", "", "x = (x - x.mean(1, True)) @ self.body.weight.t()", "!DDP129"),
        model("mean-of-a-stack", "", "x = x + torch.stack([x, 2 * x]).mean(0)", "!DDP129"),
        model("mean-of-weights", "", "x = x - self.body.weight.mean(0)", "!DDP129"),
    ],
)
def test_an_evaluation_that_compares_samples_gets_a_note(slots, expected):
    assert_rewritten(slots | EVALUATED, expected)


def test_gradients_copied_from_an_unwrapped_copy_need_a_person():
    update = "loss.backward()\nfor p, q in zip(model.parameters(), fast.parameters()):\n    p.grad = q.grad\nopt.step()"
    assert_refused({"forward": "fast = copy.deepcopy(model.module)\nout = fast(x)", "update": update}, ["DDP141"])


TWICE = "loss = F.cross_entropy(out, y) + model(2 * x).mean()"
LABELS = "model.eval()\nwith torch.no_grad():\n    y = model(x).argmax(1)\nmodel.train()\nout = model(x)"
WITHOUT_GRADIENTS = "with torch.no_grad():\n    model(x)\nmodel.eval()\nout = model(x)\nmodel.train()"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("two-passes-and-labels-at-rest", "with_shared_buffers(", forward=LABELS, loss=TWICE),
        case("two-passes-then-frozen", "with_shared_buffers(", loss=TWICE, after_epoch="model.eval()"),
        case("after-a-pass-without-gradients", "with_shared_buffers(", forward=WITHOUT_GRADIENTS),
        case("ddp-shares-them-for-labels", "!with_shared_buffers", forward=LABELS),
        case(
            "two-passes-in-training-mode", "!with_shared_buffers", loss=TWICE, after_epoch="model.eval()\nmodel.train()"
        ),
    ],
)
def test_statistics_of_a_wrapper_in_evaluation_mode(slots, expected):
    assert_rewritten({**NORMED, **slots}, expected)


def test_gradients_that_feed_no_step_are_averaged_before_they_are_read():
    fisher = (
        "for x, y in loader:\n    F.cross_entropy(model.module(x.cuda()), y.cuda()).backward()\n"
        "    torch.save([p.grad for p in model.parameters()], 'fisher.pt')"
    )
    assert_rewritten({"end": fisher}, ["y.cuda()).backward()\n    average_gradients(opt)"])


MEMBERS = {
    "model": "models = [nn.DataParallel(Net().cuda()) for _ in range(3)]",
    "optimizer": "opt = torch.optim.SGD([p for each in models for p in each.parameters()], lr=0.1)",
}
STEPS = "def steps():\n    for a, b in loader:\n        fit = model(a.cuda()).mean()\n        fit.backward()\n"
STEPS += "        opt.step()\n        yield fit.item()\n"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("by-chance", "models[from_rank_zero(random", **MEMBERS, forward="out = models[random.randrange(3)](x)"),
        case("in-turn", "models[epoch % 3]", **MEMBERS, forward="out = models[epoch % 3](x)"),
        case(
            "a-stream-by-chance",
            "streams[from_rank_zero(random",
            setup="streams = [iter(DataLoader(data, 8)) for _ in range(3)]",
            forward="x, y = next(streams[random.randrange(3)])\nout = model(x)",
        ),
        case(
            "a-loop-over-a-generator-that-trains",
            "if mean_over_ranks(fit) < 1",
            end=f"{STEPS}for at, fit in enumerate(steps()):\n    if fit < 1:\n        break",
        ),
        case(
            "a-loop-that-asks-such-a-generator",
            "mean_over_ranks(",
            end=f"{STEPS}going = steps()\nwhile next(going) > 1:\n    pass",
        ),
    ],
)
def test_all_ranks_make_the_same_choice(slots, expected):
    assert_rewritten(slots, expected)


PICK = "picked = model(data.tensors[0]).detach()\nloader = DataLoader(TensorDataset(picked, picked), 8)"
SURVEY = "with torch.no_grad():\n    rows = torch.cat([model(a.cuda()) for a, b in DataLoader(data, 8, shuffle={})])\n"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "imprinted-weights",
            "weight.data[0] = from_rank_zero(rows.mean(0))",
            after_epoch=SURVEY.format(False) + "model.module.head.weight.data[0] = rows.mean(0)",
        ),
        case(
            "imprinted-between-phases",
            "bias.data = from_rank_zero(rows.mean(0))",
            end=SURVEY.format(False) + "model.module.head.bias.data = rows.mean(0)\n" + SECOND_ROUND.format("[1, 2]"),
        ),
        case(
            "samples-made-from-noise",
            "    share_random_state()\n    made = ",
            after_epoch="made = torch.randn(8, 4)\nloader = DataLoader(TensorDataset(made, made), 8)",
        ),
        case(
            "samples-picked-under-dropout",
            "    share_random_state()\n    picked = ",
            model="model = nn.DataParallel(nn.Sequential(Net(), nn.Dropout()).cuda())",
            after_epoch=PICK,
        ),
        case("samples-picked-without-noise", "!share_random_state", after_epoch=PICK),
        case("scaled-weights", "!from_rank_zero", after_epoch="model.module.head.weight.data *= 0.9"),
        case(
            "a-dataset-from-a-shuffled-pass",
            "share_random_state()\nwith torch.no_grad():",
            end=SURVEY.format(True) + "data = TensorDataset(rows, rows)\n" + SECOND_ROUND.format("[1, 2]"),
        ),
        case(
            "a-centre-from-a-shuffled-pass",
            "    share_random_state()\n    with torch.no_grad():",
            setup="centre = 0",
            forward="out = model(x) - centre",
            after_epoch=SURVEY.format(True) + "centre = rows[:8].mean(0)",
        ),
    ],
)
def test_what_a_survey_gives_to_training_is_the_same_on_all_ranks(slots, expected):
    assert_rewritten(slots, expected)
