import textwrap

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model, script
from tests.support import migrate

HEAD = {
    "optimizer": "head = nn.Linear(4, 4).cuda()\nopt = torch.optim.SGD([*model.parameters(), *head.parameters()], 1)",
    "forward": "out = head(model(x))",
}
CLIPPED = "opt.zero_grad()\nloss.backward()\nnn.utils.clip_grad_norm_(head.parameters(), 1)\nopt.step()"
TWINS = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        return self.layer(x)
class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
    def forward(self, x):
        return self.block(x)
class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Tower()
        self.second = Tower()
"""
NEXT_LINE = "\n" + " " * 8


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("all-inside-the-wrapper", "!average_gradients"),
        case("cast-after-the-wrap", "Replica(", setup="model.double()"),
        case(
            "penalty-in-another-model's-backward",
            "model = Replica(",
            setup="other = nn.DataParallel(Net().cuda())\nopt.add_param_group({'params': other.parameters()})",
            update="opt.zero_grad()\n(other(x).mean() + sum(p.pow(2).sum() for p in model.parameters())).backward()\n"
            "loss.backward()\nopt.step()",
        ),
        case("cast-by-to", "Replica(", setup="model.to(torch.float64)"),
        case("moved-after-the-wrap", "!Replica(", setup="model.to('cuda')"),
        case(
            "backward-for-some-weights", "Replica(", update="loss.backward(inputs=[model.module.head.bias])\nopt.step()"
        ),
        case(
            "plain-tensor-that-is-trained",
            "average_gradients(opt",
            setup="scale = torch.ones(1).cuda().requires_grad_()\nopt.add_param_group({'params': [scale]})",
            forward="out = model(x) * scale",
        ),
        case(
            "wrapped-for-each-batch",
            "Replica(model)(x)",
            "average_gradients(opt)",
            model="model = Net().cuda()",
            forward="out = nn.DataParallel(model)(x)",
        ),
        case(
            "one-of-two-weights-is-read-outside-a-model-with-a-spare-layer",
            "model = Replica(",
            "average_gradients(opt)",
            model="net = Net()\nnet.spare = nn.Linear(4, 4)\n"
            "net.a, net.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))\n"
            "model = nn.DataParallel(net.cuda())",
            loss="loss = F.cross_entropy(out, y) + (net.a if sys.argv else net.b).sum()",
        ),
        case(
            "twin-outside-the-wrapper",
            "average_gradients",
            top=TWINS + "twins = Twins().cuda()",
            setup="inner = nn.DataParallel(twins.first)",
            optimizer="opt = torch.optim.SGD([*model.parameters(), *twins.parameters()], 1)",
            forward="out = twins.second(inner(model(x)))",
        ),
        case(
            "optimizer-on-the-inner-model",
            "!average_gradients",
            optimizer="opt = torch.optim.Adam(model.module.parameters())",
        ),
        case(
            "frozen-head-outside",
            "!average_gradients",
            setup="head = nn.Linear(4, 4).cuda()",
            forward="out = head(model(x))",
        ),
        case(
            "accumulation",
            "!average_gradients",
            update="loss.backward()\nif epoch % 2:\n    opt.step()\n    opt.zero_grad()",
        ),
        case(
            "head-outside",
            f"average_gradients(opt, besides=[model]){NEXT_LINE}opt.step()",
            "share_random_state()",
            **HEAD,
        ),
        case("before-clipping", f"besides=[model]){NEXT_LINE}nn.utils.clip_grad_norm_", update=CLIPPED, **HEAD),
        case(
            "parameter-with-its-own-optimizer",
            "average_gradients(second)",
            "!average_gradients(opt",
            setup="scale = torch.ones(1, requires_grad=True)\nsecond = torch.optim.SGD([scale], lr=0.1)",
            loss="loss = F.cross_entropy(out * scale, y)",
            update="loss.backward()\nopt.step()\nsecond.step()",
        ),
        case(
            "group-added-later",
            "average_gradients(opt",
            setup="head = nn.Linear(4, 4).cuda()\nopt.add_param_group({'params': head.parameters()})",
            forward="out = head(model(x))",
        ),
        case("through-module", "average_gradients(opt)", forward="out = model.module(x)"),
        case(
            "through-the-unwrapped-name",
            "average_gradients(opt)",
            model="net = Net().cuda()\nmodel = nn.DataParallel(net)",
            forward="out = net(x)",
        ),
        case(
            "one-forward-two-backwards",
            "average_gradients(opt)",
            update="loss.backward(retain_graph=True)\nout.mean().backward()\nopt.step()",
        ),
        case(
            "unfrozen-later",
            "average_gradients(opt)",
            model="net = Net().cuda()\nnet.body.requires_grad_(False)\nmodel = nn.DataParallel(net)",
            after_epoch="for p in net.parameters():\n    p.requires_grad = True",
        ),
        case(
            "layer-replaced-later",
            "average_gradients(opt)",
            model="model = nn.DataParallel(Net().cuda())\nmodel.module.head = nn.Linear(4, 2).cuda()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def test_gradients_are_averaged_if_any_wrap_that_may_train_does_not_average_them():
    assert_rewritten(
        {
            "model": "net = Net().cuda()\nnet.body.requires_grad_(False)\nmodel = nn.DataParallel(net)",
            "setup": "net.body.requires_grad_(True)\nif len(sys.argv) > 1:\n    model = nn.DataParallel(net)",
        },
        ["model = Replica(net", "model = DistributedDataParallel(net", "average_gradients(opt)"],
    )


def test_an_input_s_gradient_is_not_averaged():
    attack = "x.requires_grad_()\nmodel.module(x).mean().backward()\nout = model(x.detach() + x.grad.sign())"
    assert_rewritten(
        {"forward": attack}, ["average_gradients(opt)\n        opt.step()", "!average_gradients(opt)\n        out"]
    )


def test_a_model_that_unseen_code_runs_is_averaged():
    slots = {
        "setup": "critic = Net().cuda()\njudge = eval(sys.argv[1]).make(critic)\n"
        "other = torch.optim.SGD(judge.weights(), lr=1)",
        "loss": "loss = judge.loss(out)",
        "update": "loss.backward()\nopt.step()\nother.step()",
    }
    assert_rewritten(slots, ["average_gradients(other)"])


def test_a_library_s_scheduler_is_no_optimizer():
    setup = "import zoo\nplan = zoo.warm_up(optimizer=opt)"
    slots = {"setup": setup, "forward": "out = model.module(x)", "after_epoch": "plan.step()"}
    assert_rewritten(slots, ["average_gradients(opt)", "!average_gradients(plan)"])


def test_a_loss_on_the_weights_with_a_backward_pass_of_its_own():
    update = "loss.backward()\n(model.module.head.weight[y] - out.detach()).pow(2).mean().backward()\nopt.step()"
    assert_rewritten({"update": update}, ["Replica(", "average_gradients(opt)"])


CHECKPOINT = "x = torch.utils.checkpoint.checkpoint({}, x, use_reentrant={})"
SHARED, BLOCKS = "self.mid = nn.Linear(4, 4)", "self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(9))"
ONCE, BY_HAND, BY_DDP = CHECKPOINT.format("self.mid", True), "Replica(", "!Replica("


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("sparse", "self.table = nn.Embedding(4, 4, sparse=True)", "x = self.table(x.long())", BY_HAND),
        model("dense", "self.table = nn.Embedding(4, 4, sparse=False)", "x = self.table(x.long())", BY_DDP),
        model("once", SHARED, ONCE, BY_DDP),
        model("twice", SHARED, f"{ONCE}\n{ONCE}", BY_HAND),
        model("inside-and-outside", SHARED, f"{ONCE}\nx = self.mid(x)", BY_HAND),
        model("in-a-loop", SHARED, f"for _ in range(9):\n    {ONCE}", BY_HAND),
        model("two-forward-passes", SHARED, ONCE, BY_HAND, forward="out = model(x) + model(-x)"),
        model("each-block", BLOCKS, f"for block in self.blocks:\n    {CHECKPOINT.format('block', True)}", BY_DDP),
        model("not-re-entrant", SHARED, CHECKPOINT.format("self.mid", False) + "\nx = self.mid(x)", BY_DDP),
    ],
)
def test_gradients_that_ddp_would_refuse_are_averaged_by_hand(slots, expected):
    assert_rewritten(slots, expected)


NORMED = "def normed(layer):\n    nn.utils.weight_norm(layer)\nmodel.apply(normed)"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model.module.head.weight = nn.Parameter(torch.ones(4, 4))", BY_HAND),
        ("model.module.head.weight = model.module.body.weight", BY_HAND),
        ("model.module.register_parameter('scale', nn.Parameter(torch.ones(4)))", BY_HAND),
        ("setattr(model.module, sys.argv[1], nn.Linear(4, 4))", BY_HAND),
        ("model.module.body = None", BY_HAND),
        ("model.module.head.bias.data = torch.cat([model.module.head.bias.data] * 2)", BY_HAND),
        ("model.module.head.bias.detach_()", BY_HAND),
        ("model.load_state_dict(torch.load('a'), assign=True)", BY_HAND),
        ("model.type(torch.DoubleTensor)", BY_HAND),
        ("nn.utils.parametrizations.orthogonal(model.module.head)", BY_HAND),
        ("torch.ao.quantization.prepare_qat(model.module, inplace=True)", BY_HAND),
        (NORMED, BY_HAND),
        ("model.load_state_dict(torch.load('a'), assign=False)", BY_DDP),
        ("model.module.head.bias.data = torch.ones(4)", BY_DDP),
        ("model.module.note = None", BY_DDP),
        ("for weight in model.parameters():\n    weight.grad.detach_()", BY_DDP),
        ("other = Net()\nother.head.weight = model.module.head.weight", BY_DDP),
    ],
)
def test_weights_that_are_replaced_after_the_wrap_are_averaged_by_hand(change, expected):
    assert_rewritten({"setup": change}, [expected])


BALANCED = "loss = F.cross_entropy(out, y{})\nloss = loss / torch.autograd.grad(loss, {}, retain_graph=True)[0].norm()"
OUTSIDE = {"setup": "shift = torch.zeros(4, requires_grad=True)", "forward": "out = model(x) + shift"}


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("for-a-weight", "mean_of_gradients(", "!DDP131", loss=BALANCED.format("", "model.module.head.weight")),
        case("for-all-weights", "mean_of_gradients(", loss=BALANCED.format("", "list(model.parameters())")),
        case(
            "of-a-sum", "grad(loss * get_world_size(),", loss=BALANCED.format(", reduction='sum'", "model.parameters()")
        ),
        case("for-the-samples", "!mean_of_gradients(", loss=BALANCED.format("", "x")),
        case("no-optimizer", "DDP132", update="loss.backward()\nopt.step()\nshift.data -= shift.grad", **OUTSIDE),
    ],
)
def test_gradients_that_the_script_takes_itself_are_those_of_the_whole_batch(slots, expected):
    assert_rewritten(slots, expected)


LISTED = "weights = list(model.parameters())\n{}\nopt = torch.optim.SGD(weights, 1)"
GROUPED = "opt = torch.optim.SGD(model.parameters(), 1)\n{}"


@pytest.mark.parametrize(
    "optimizer",
    [
        LISTED.format("weights.extend(head.parameters())"),
        LISTED.format("weights.append(head.weight)"),
        LISTED.format("more = list(model.buffers())\nmore.extend(head.parameters())\nweights.extend(more)"),
        LISTED.format("def add(to, layer):\n    to += list(layer.parameters())\nadd(weights, head)"),
        "named = dict(model.named_parameters())\nnamed.update(head.named_parameters())\n"
        "opt = torch.optim.SGD(named.values(), 1)",
        LISTED.format("weights = weights[1:]\nweights.extend(head.parameters())"),
        LISTED.format("box = nn.Module()\nbox.add_module('head', head)\nweights += box.parameters()"),
        GROUPED.format("opt.param_groups[0]['params'].extend(head.parameters())"),
        GROUPED.format("opt.param_groups.append({'params': list(head.parameters())})"),
    ],
)
def test_weights_that_join_a_list_later_are_averaged(optimizer):
    slots = {"optimizer": "head = nn.Linear(4, 4).cuda()\n" + optimizer, "forward": "out = head(model(x))"}
    assert_rewritten(slots, ["average_gradients(opt"])


def test_a_list_of_the_models_own_weights_needs_no_averaging():
    optimizer = LISTED.format("weights.extend(model.module.head.parameters())")
    assert_rewritten({"optimizer": optimizer}, ["!average_gradients"])


@pytest.mark.parametrize("made", ["torch.ones(4).detach()", "torch.zeros_like(torch.ones(4))"])
def test_a_learnt_input_is_averaged(made):
    optimizer = f"prompt = {made}.requires_grad_()\nopt = torch.optim.SGD([*model.parameters(), prompt], 1)"
    assert_rewritten({"optimizer": optimizer, "forward": "out = model(x + prompt)"}, ["average_gradients(opt"])


@pytest.mark.parametrize("made", ["torch.zeros_like(x).requires_grad_()", "torch.zeros_like(x, requires_grad=True)"])
def test_an_optimizer_of_the_samples_keeps_whole_batches(made):
    attack = f"delta = {made}\ninner = torch.optim.SGD([delta], 1)\nF.cross_entropy(model(x + delta), y).backward()\n"
    assert_rewritten({"forward": attack + "inner.step()\nout = model(x + delta.detach())"}, ["DDP132"])


ATTACK = """\
def attack(model, x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    inner = torch.optim.SGD([delta], 1)
    for _ in range(2):
        inner.zero_grad()
        F.cross_entropy(model(x + delta), y, reduction='sum').backward()
        delta.grad.div_(delta.grad.norm())
        inner.step()
    return x + delta.detach()
"""


def test_the_gradient_of_an_attack_is_not_one_that_must_be_averaged_first():
    slots = {
        "top": ATTACK,
        "setup": "head = nn.Linear(4, 4).cuda()\nopt.add_param_group({'params': head.parameters()})",
        "forward": "out = head(model(attack(model, attack(model, x, y), y)))",
        "update": "opt.zero_grad()\nloss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 1)\nopt.step()",
    }
    assert_rewritten(slots, ["DDP132", "loss.backward()\n        average_gradients(opt", "!average_gradients(inner"])


def test_gradients_that_a_walk_over_the_weights_changes_are_averaged_before_it():
    slots = {
        "setup": "head = nn.Linear(4, 4).cuda()\nother = torch.optim.SGD(head.parameters(), lr=0.1)",
        "forward": "out = head(model(x))",
        "update": "loss.backward()\nopt.step()\nfor p in head.parameters():\n    p.grad.clamp_(-1, 1)\nother.step()",
    }
    assert_rewritten(slots, ["loss.backward()\n        average_gradients(other)"])


A_HEAD = "head = nn.Linear(4, 4).cuda()\n"


@pytest.mark.parametrize(
    ("before", "weights", "expected"),
    [
        ("", "list(set(model.parameters()) | set(head.parameters()))", "| OrderedSet(head.parameters())"),
        ("", "[*set(head.parameters()).difference([head.bias])]", "OrderedSet(head.parameters()).difference("),
        ("found = set()\nfound.update(head.parameters())\n", "list(found)", "found = OrderedSet()"),
        ("", "list(set(model.parameters()))", "!OrderedSet"),  # DDP has an order of its own
    ],
)
def test_weights_from_a_set_are_averaged_in_one_order(before, weights, expected):
    optimizer = f"{A_HEAD}{before}opt = torch.optim.SGD({weights}, lr=0.1)"
    assert_rewritten({"forward": "out = head(model(x))", "optimizer": optimizer}, [expected, "!from_rank_zero"])


def test_a_set_of_weights_that_we_cannot_order():
    optimizer = f"{A_HEAD}opt = torch.optim.SGD(list({{each for each in head.parameters()}}), lr=0.1)"
    assert_refused({"forward": "out = head(model(x))", "optimizer": optimizer}, ["DDP141"])


SCALED_BACKWARD = "with amp.scale_loss(loss, opt) as scaled:\n    scaled.backward()"
LIBRARY_CLIPS = [
    ("", "zoo.clip(model.parameters())"),
    ("", "zoo.clip(opt)"),
    ("clipper = zoo.Clipper()", "norm = clipper(model)"),
    ("clipper = zoo.Clipper(model)", "clipper.clip()"),
]


@pytest.mark.parametrize(("setup", "clip"), LIBRARY_CLIPS)
def test_gradients_are_averaged_before_a_library_clips_them(setup, clip):
    loss, update = "loss = F.cross_entropy(out + model.module(x), y)", f"loss.backward()\n{clip}\nopt.step()"
    slots = {"top": "import zoo", "setup": setup, "loss": loss, "update": update}
    assert_rewritten(slots, [f"average_gradients(opt)\n        {clip}"])


@pytest.mark.parametrize(("setup", "clip"), LIBRARY_CLIPS)
def test_gradients_are_unscaled_before_a_library_clips_them(setup, clip):
    slots = {
        "top": "import zoo\nfrom apex import amp",
        "model": "model = Net().cuda()",
        "setup": f"model, opt = amp.initialize(model, opt, opt_level='O1')\n{setup}",
        "update": f"opt.zero_grad()\n{SCALED_BACKWARD}\n{clip}\nopt.step()",
    }
    assert_rewritten(slots, [f"unscale_(opt)\n        {clip}"])


def test_the_optimizer_of_a_library_reads_no_gradients_early():
    slots = {
        "top": "import zoo\nfrom apex import amp",
        "model": "model = Net().cuda()",
        "optimizer": "opt = zoo.AdamW(model.parameters())\nplan = zoo.Schedule(opt)",
        "setup": "model, opt = amp.initialize(model, opt, opt_level='O1')",
        "update": f"opt.zero_grad()\n{SCALED_BACKWARD}\nplan.step()\nopt.step()",
    }
    assert_rewritten(slots, ["scaler.step(opt)", "!unscale_"])


def test_a_repeated_checkpoint_in_a_model_that_each_fold_builds():
    slots = model("", SHARED, f"for _ in range(9):\n    {ONCE}").values[0]
    classes, start, rest = script(**slots).partition("data = ")
    assert BY_HAND in migrate(f"{classes}for fold in sys.argv:\n{textwrap.indent(start + rest, '    ')}").code()


WITH_HEAD = {**HEAD, "optimizer": "head = nn.Linear(4, 4).cuda()\nopt = torch.optim.SGD(model.parameters(), 1)"}
PARTS = "class Parts:\n    pass\nparts = Parts()\n"
GROUP = "opt.param_groups[0]['params']"


@pytest.mark.parametrize(
    "more",
    [
        "[*globals()[sys.argv[1]].parameters()]",
        "[*eval(sys.argv[1]).parameters()]",
        "[each for name in sys.argv for each in getattr(parts, name).parameters()]",
        "[each for part in vars(parts).values() for each in part.parameters()]",
    ],
)
def test_a_head_that_is_looked_up_by_name_is_averaged(more):
    optimizer = f"{PARTS}head = parts.head = nn.Linear(4, 4)\nopt = torch.optim.SGD([*model.parameters()] + {more}, 1)"
    assert_rewritten({**WITH_HEAD, "optimizer": optimizer}, ["average_gradients(opt"])


def test_a_head_that_is_stored_into_a_group_is_averaged():
    assert_rewritten({**WITH_HEAD, "setup": f"{GROUP} = {GROUP} + [*head.parameters()]"}, ["average_gradients(opt"])


@pytest.mark.parametrize(
    "step",
    [
        "for each in vars(parts).values():\n    each.step()",
        "getattr(parts, sys.argv[1]).step()",
        "torch.optim.SGD.step(parts.second)",
        "library.Lookahead(parts.second).step()",
    ],
)
def test_a_step_that_may_be_of_unaveraged_weights_needs_a_person(step):
    setup = f"import library\n{PARTS}parts.second = torch.optim.SGD(head.parameters(), lr=0.1)"
    assert_refused({**WITH_HEAD, "setup": setup, "update": f"loss.backward()\nopt.step()\n{step}"}, ["DDP190"])


def test_a_library_that_wraps_the_optimizer_steps_it():
    slots = {**WITH_HEAD, "setup": "import library\nopt.add_param_group({'params': head.parameters()})"}
    slots["setup"] += "\nopt = library.Lookahead(opt)"
    assert_rewritten(slots, ["average_gradients(opt, besides=[model])", "DDP192"])


def test_a_scheduler_is_not_taken_for_the_optimizer_that_only_a_scaler_steps():
    made = "opt = zoo.AdamW([*model.parameters(), *head.parameters()])\nplan = zoo.Schedule(opt)"
    slots = {
        **HEAD,
        "top": "import zoo\nscaler = torch.cuda.amp.GradScaler()",
        "optimizer": f"head = nn.Linear(4, 4).cuda()\n{made}",
        "update": "model.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()\nplan.step()",
    }
    assert_rewritten(slots, ["average_gradients(opt, besides=[model])\n        scaler.step(opt)", "!AMP222"])
