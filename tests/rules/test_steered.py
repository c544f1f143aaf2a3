"""A test of one rank's samples steers more than the variables that are assigned under it."""

import pytest

from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

LOSS, EXTRA, SOME = "F.cross_entropy(out, y)", "out.pow(2).mean()", "(y == 0).any()"
GATHERED, PLAIN = "DDP131", "!DDP13"
BOTH = f"terms = dict(a={LOSS}, b={EXTRA})"
YIELDING = f"def terms(out, y):\n    yield {LOSS}\n    if {SOME}:\n        yield {EXTRA}"
METER = "class Meter:\n    def {}(self, *name):\n        return self.last\nmeter = Meter()"


def loss(name, text, *expected, **slots):
    return case(name, *expected, loss=text, **slots)


def optional_term(name, test, *expected):
    return loss(name, f"terms = [{LOSS}]\nif {test}:\n    terms.append({EXTRA})\nloss = sum(terms)", *expected)


def metered(method, reading):
    slots = {"top": METER.format(method), "after_epoch": f"opt.param_groups[0]['lr'] = {reading}"}
    return loss(method, f"loss = {LOSS}\nmeter.last = loss.item()", "DDP131", **slots)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        optional_term("by-the-samples", SOME, GATHERED),
        optional_term("by-chance", "random.random() < 0.5", "DDP133"),
        optional_term("by-the-epoch", "epoch > 1", PLAIN),
        loss(
            "key", f"terms = dict(a={LOSS})\nif {SOME}:\n    terms['b'] = {EXTRA}\nloss = sum(terms.values())", GATHERED
        ),
        loss("comprehension", "loss = sum(out[:, c].mean() for c in range(4) if (y == c).any())", GATHERED),
        loss("removed", f"{BOTH}\nif {SOME}:\n    del terms['b']\nloss = sum(terms.values())", GATHERED),
        loss("taken-out", f"{BOTH}\nif {SOME}:\n    terms.pop('b')\nloss = sum(terms.values())", GATHERED),
        loss("generator", "loss = sum(terms(out, y))", GATHERED, top=YIELDING),
        loss("looked-up", f"loss = {LOSS} * {{0: 1, 1: 2}}.get(int(y.sum()), 3)", "DDP130"),
        loss("count", f"loss = {LOSS} / len([c for c in range(4) if (y == c).any()])", GATHERED),
        loss("filter", "loss = out[:, list(filter(lambda c: (y == c).any(), range(4)))].mean()", GATHERED),
        loss("best", "loss = out[:, max(range(4), key=lambda c: (y == c).sum())].mean()", "DDP130"),
        loss("two-lists", "loss = sum(map(lambda a, c: a * out[:, c].sum(), [1, 2], [0, 1]))", "DDP130"),
        loss("only-kept", f"loss = {LOSS}\nif {SOME}:\n    kept.append(epoch)", PLAIN, setup="kept = []"),
        metered("__getattr__", "meter.mean"),
        metered("__float__", "float(meter)"),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


STEP = "opt.zero_grad()\nloss.backward()\n{}\nopt.step()"
DECAY = "decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)"


@pytest.mark.parametrize(
    "change",
    [
        "opt.zero_grad()",
        "nn.utils.clip_grad_norm_(model.parameters(), 1)",
        "model.module.head.bias.grad.mul_(2)",
        "model.module.head.bias.grad = None",
        "model.module.body.weight.requires_grad = False",
        "model.module.temperature = 2",
        "model.eval()",
        "opt = torch.optim.SGD(model.parameters(), lr=0.01)",
        "opt.param_groups[0].update(lr=0.01)",
        "decay.gamma = 0.5",
    ],
)
@pytest.mark.parametrize("test", ["loss > 1", "epoch > 1"])
def test_a_change_of_state_is_decided_by_the_whole_batch(change, test):
    outcome = migrate(script(setup=DECAY, update=STEP.format(f"if {test}:\n    {change}")))
    assert outcome.status == "migrated"
    assert ("DDP130" in outcome.codes) == (test == "loss > 1")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("nn.utils.clip_grad_norm_(model.parameters(), len(x))", "len(x) * get_world_size()"),
        ("nn.utils.clip_grad_value_(model.parameters(), random.random())", "from_rank_zero(random.random())"),
        ("for p in model.parameters():\n    p.grad = p.grad / len(x)", "len(x) * get_world_size()"),
        ("model.module.width = random.choice([1, 2])", "from_rank_zero(random.choice([1, 2]))"),
        ("model.apply(lambda part: setattr(part, 'width', random.random()))", "from_rank_zero(random.random())"),
        ("opt = torch.optim.SGD(model.parameters(), lr=loss.item())", "mean_over_ranks("),
        ("decay.gamma = loss.item()", "mean_over_ranks("),
        ("count = y.sum()\nout.register_hook(lambda gradient: gradient / count)", "DDP132"),
    ],
)
def test_a_change_of_state_takes_the_values_of_the_whole_batch(change, expected):
    assert_rewritten({"setup": DECAY, "update": STEP.format(change)}, [expected])


BAG = "class Bag:\n    def __init__(self, **terms):\n        self.__dict__.update(terms)"
BOX = """\
class Box:
    def __init__(self, term):
        self.term = term
    def __rmul__(self, k):
        return k * self.term"""


@pytest.mark.parametrize(
    "term",
    [
        "sum(vars(Box(total)).values())",
        "sum(Box(total).__dict__.values())",
        "Bag(term=total).term",
        "2 * Box(total)",
        "copy.copy(Box(total)).term",
        "getattr(Box(total), sys.argv[1])",
        "locals()['total']",
        "functools.reduce(lambda a, k: a + total, range(2))",
        "sum(layer.penalty for layer in head.modules())",
    ],
)
def test_code_that_is_not_followed_may_read_the_batch_from_a_holder(term):
    slots = {"top": f"import functools\n{BOX}\n{BAG}", "setup": "head = Net()"}
    slots["loss"] = f"total = head.penalty = out.sum()\nloss = {LOSS} + {term}"
    assert not migrate(script(**slots)).codes.isdisjoint({"DDP130", "DDP131", "DDP132"})


def test_a_holder_with_no_figure_of_the_batch_changes_nothing():
    assert_rewritten({"top": BOX, "loss": f"loss = {LOSS} + 2 * Box(epoch)"}, [PLAIN])


READING = """\
args = argparse.Namespace(k=1)
class Reads(Net):
    def forward(self, x):
        return self.head(self.body(x)) * """


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("args.k = loss.item()", "mean_over_ranks("),
        ("args.k = random.random()", "from_rank_zero(random.random())"),
        ("args.k = epoch", PLAIN),
    ],
)
def test_a_model_reads_the_whole_batchs_figure_from_the_options(change, expected):
    slots = {"top": READING + "args.k", "model": "model = nn.DataParallel(Reads().cuda())"}
    assert_rewritten({**slots, "update": STEP.format(change)}, [expected])


def test_a_model_may_end_in_a_plain_number():
    assert_rewritten({"top": READING + "x.sum().item()", "model": "model = nn.DataParallel(Reads().cuda())"}, [PLAIN])


@pytest.mark.parametrize(
    "remade",
    [
        "loader = DataLoader(data, batch_size=8 if loss > 1 else 16)",
        "loader = DataLoader(torch.utils.data.Subset(data, range(int(loss))), batch_size=8)",
        "if loss > 1:\n    loader = DataLoader(data, batch_size=16)",
    ],
)
def test_every_rank_makes_the_same_new_loader(remade):
    assert_rewritten({"after_epoch": remade}, ["mean_over_ranks("])


@pytest.mark.parametrize("draw", ["mix.normal_()", "np.random.shuffle(mix)", "torch.randn(4, out=mix)"])
def test_a_draw_in_place_that_all_samples_share_comes_from_one_stream(draw):
    assert_rewritten({"setup": "mix = torch.zeros(4)", "forward": f"{draw}\nout = model(x) + mix"}, ["DDP132"])


def test_noise_for_each_sample_is_still_drawn_by_each_rank():
    slots = {"setup": "noise = torch.zeros(8, 4)", "forward": "noise.data.normal_()\nout = model(x) + noise"}
    assert_rewritten(slots, ["!DDP132", "torch.zeros(per_rank(8), 4)"])


@pytest.mark.parametrize(
    ("setup", "after_epoch"),
    [
        ("stopper = lib.EarlyStopping()", "stopper(loss.item(), model)\nif stopper.early_stop:\n    break"),
        ("schedule = lib.Plateau(opt)", "schedule.step_update(epoch, metric=loss.item())"),
        ("", "lib.adjust_rate(opt, loss.item())"),
        ("table = lib.DataFrame()", "table.loc[epoch] = loss.item()\nif table.min() < 0.1:\n    break"),
    ],
)
def test_a_library_that_steers_training_gets_the_loss_of_the_whole_batch(setup, after_epoch):
    outcome = migrate(script(top="import lib", setup=setup, after_epoch=after_epoch))
    assert outcome.status == "migrated"
    assert outcome.codes & {"DDP130", "DDP132"}


def test_a_library_that_only_records_the_loss_changes_nothing():
    assert_rewritten({"top": "import lib", "after_epoch": "lib.plot(epoch, loss.item())"}, ["!DDP130", "!DDP132"])


ACTIONS = "def halve():\n    opt.param_groups[0]['lr'] /= 2\ndef keep():\n    pass"


@pytest.mark.parametrize(
    ("after_epoch", "agreed"),
    [
        ("[halve, keep][random.randrange(2)]()", "from_rank_zero(random.randrange(2))"),
        ("act = halve if random.random() < 0.5 else keep\nact()", "decided_by_rank_zero(random.random() < 0.5)"),
        ("random.random() < 0.5 and halve()", "rank_zero(random.random() < 0.5) and"),
        ("match random.randrange(2):\n    case 0:\n        halve()", "match from_rank_zero("),
        ("[halve() for _ in 'ab' if random.random() < 0.5]", "rank_zero(random.random() < 0.5)"),
        ("for _ in range(random.randrange(3)):\n    halve()", "range(from_rank_zero("),
    ],
)
def test_ranks_agree_on_a_change_that_no_if_statement_decides(after_epoch, agreed):
    assert_rewritten({"setup": ACTIONS, "after_epoch": after_epoch}, [agreed])


@pytest.mark.parametrize("test", ["random.random() < 0.5", "time.time() > 9", "loss.item() < 1"])
@pytest.mark.parametrize(
    "form",
    [
        "best = Box() if TEST else None\nif best is not None:\n    halve()",
        "best = Box() if TEST else 1\nif isinstance(best, Box):\n    halve()",
        "box = Box()\nif TEST:\n    box.due = 1\nif hasattr(box, 'due'):\n    halve()",
        "due = []\nif TEST:\n    due.append(1)\nif len(due) > 0:\n    halve()",
        "due = []\nif TEST:\n    due.append(halve)\nfor job in due:\n    job()",
        "due = {}\nif TEST:\n    due['rate'] = 1\nif 'rate' in due:\n    halve()",
        "due = {}\nif TEST:\n    due['rate'] = 1\nif due.get('rate'):\n    halve()",
        "def due():\n    if TEST:\n        yield 1\nfor _ in due():\n    halve()",
        "for _ in [k for k in range(2) if TEST]:\n    halve()",
        "for _ in [0, 1][: int(TEST)]:\n    halve()",
        "for _ in range(int(TEST)):\n    halve()",
        "Box.yes, Box.no = staticmethod(halve), staticmethod(keep)\ngetattr(Box(), 'yes' if TEST else 'no')()",
        "try:\n    assert TEST\nexcept AssertionError:\n    halve()",
    ],
)
def test_ranks_agree_on_what_decides_through_a_kind_or_a_length(form, test):
    slots = {"setup": f"{ACTIONS}\nclass Box: pass", "after_epoch": form.replace("TEST", test)}
    assert_rewritten(slots, ["mean_over_ranks(" if "loss" in test else "rank_zero("])


def test_a_batch_that_is_dropped_as_none_is_dropped_by_all_ranks():
    setup = "def checked(x):\n    if x.sum() == 0:\n        return None\n    return x"
    forward = "x = checked(x)\nif x is None:\n    continue\nout = model(x)"
    assert_rewritten({"setup": setup, "forward": forward}, ["sum_over_ranks(x.sum()) == 0"])
