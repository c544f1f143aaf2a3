import textwrap

import pytest

from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

FACTORY = "def batches(rows, shuffle):\n    return DataLoader(rows, batch_size=8, shuffle=shuffle)"
EVALUATION = "with torch.no_grad():\n    for a, b in held_out:\n        print(model(a.cuda()))"
ENDLESS = "def endless(source):\n    while True:\n        yield from source"
PICKED = "pool = [1, 2]\nloader = DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler(pool))"
RANK_ZERO_DRAWS = "ShardedBatchSampler.rank_zero_draws = True"


def loader(arguments):
    return f"loader = DataLoader(data, {arguments})"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("batches-of-one", "DDP132", "!per_rank", "!shard", loader=loader("shuffle=True")),
        case("rebuilt-after-each-epoch", "shard(DataLoader(data, 16))", "!set_epoch", after_epoch=loader("16")),
        case("resized-after-each-epoch", "in shard(loader)", after_epoch="loader.batch_sampler.batch_size = 16"),
        case(
            "dataset-that-grows",
            "!DistributedSampler",
            loader="class Rows(TensorDataset):\n    size = 8\n    def __len__(self):\n        return self.size\n"
            f"data = Rows(*data.tensors)\n{loader('batch_size=8, shuffle=True')}",
            after_epoch="data.size += 8",
        ),
        case(
            "labels-that-training-changes",
            "DDP13",
            loader=f"labels = torch.ones(32)\ndata = TensorDataset(torch.ones(32, 4), labels)\n{loader('8')}",
            forward="out = model(x)\nlabels[y] = out.argmax(1)",
        ),
        case(
            "evaluation-stays-whole",
            "held_out = DataLoader(data, batch_size=16)",
            "for a, b in held_out:",
            "DDP125",
            setup="held_out = DataLoader(data, batch_size=16)",
            after_epoch=EVALUATION,
        ),
        case(
            "shuffled",
            "batch_size=per_rank(8)",
            "DistributedSampler(data, seed=shared_seed())",
            "loader.sampler.set_epoch(epoch)",
            "!shuffle=True",
            "DDP122",
        ),
        case("in-order", "shard(DataLoader(", "!DistributedSampler", loader=loader("batch_size=8")),
        case(
            "in-order-with-batchnorm",
            "shard(",
            loader=loader("batch_size=8"),
            model="model = nn.DataParallel(nn.BatchNorm1d(4).cuda())",
        ),
        case(
            "drop-last-on-both",
            "seed=shared_seed(), drop_last=True)",
            "!DDP122",
            loader=loader("batch_size=8, shuffle=True, drop_last=True"),
        ),
        case(
            "computed-shuffle",
            "shard(DataLoader(data, batch_size=8, shuffle=sys.argv[1] == 'mix'))",
            loader=loader("batch_size=8, shuffle=sys.argv[1] == 'mix'"),
        ),
        case("workers", "num_workers=workers_per_rank(8)", loader=loader("batch_size=8, shuffle=True, num_workers=8")),
        case(
            "inline-dataset-is-made-once",
            "train_set = torch.utils.data.Subset(data, range(16))",
            "DistributedSampler(train_set",
            loader="loader = DataLoader(torch.utils.data.Subset(data, range(16)), batch_size=8, shuffle=True)",
        ),
        case(
            "own-sampler-is-kept",
            "shard(DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler([1, 2])))",
            loader=loader("8, sampler=torch.utils.data.SubsetRandomSampler([1, 2])"),
        ),
        case("a-steady-sampler", "shard(", "!rank_zero_draws", loader=PICKED),
        case("a-sampler-that-is-set", RANK_ZERO_DRAWS, loader=PICKED, after_epoch="loader.sampler.indices = [epoch]"),
        case("a-pool-that-grows", RANK_ZERO_DRAWS, loader=PICKED, after_epoch="pool.append(epoch)"),
        case("a-seed-for-each-epoch", RANK_ZERO_DRAWS, loader=PICKED, after_epoch="torch.manual_seed(epoch)"),
        case("a-restored-state", RANK_ZERO_DRAWS, loader=PICKED, setup="torch.set_rng_state(torch.load('rng.pt'))"),
        case(
            "two-loaders-have-orders-of-their-own",
            "!DistributedSampler",
            "other = shard(",
            setup="other = DataLoader(data, batch_size=8, shuffle=True)",
            walk="zip(loader, other)",
            forward="out = model(x[0]) + model(y[0])",
            loss="loss = out.mean()",
        ),
        case("batch-sampler", "shard(", "!per_rank", loader=loader("batch_sampler=[[0, 1], [2, 3]]")),
        case("unpacked-keywords", "shard(", loader=loader("**json.loads(sys.argv[1])")),
        case(
            "the-option-keeps-its-meaning",
            "size = int(sys.argv[1])",
            "lr=0.1 * size / 256",
            "per_rank(size)",
            top="size = int(sys.argv[1])",
            loader=loader("batch_size=size, shuffle=True"),
            optimizer="opt = torch.optim.SGD(model.parameters(), lr=0.1 * size / 256)",
        ),
        case(
            "times-the-gpu-count",
            "DDP123",
            "!device_count",
            loader=loader("batch_size=4 * torch.cuda.device_count(), shuffle=True"),
        ),
        case(
            "factory-for-both",
            "for x, y in shard(loader)",
            "for a, b in held_out:",
            "return DataLoader(rows, batch_size=8, shuffle=shuffle)",
            top=FACTORY,
            loader="loader, held_out = batches(data, True), batches(data, False)",
            after_epoch=EVALUATION,
        ),
        case("endless-generator", "shard(", top=ENDLESS, setup="stream = endless(loader)", walk="stream"),
        case(
            "made-anew-in-each-epoch",
            "shard(",
            loader="",
            walk="DataLoader(data, batch_size=8, shuffle=True)",
        ),
        case(
            "iterable-dataset",
            "WholeBatchDDP(",
            "!DistributedSampler",
            top="class Stream(torch.utils.data.IterableDataset):\n    def __iter__(self):\n        yield from data",
            loader="loader = DataLoader(Stream(), batch_size=8)",
        ),
        case(
            "batches-sliced-by-hand",
            "WholeBatchDDP(",
            loader="loader = [data[i:i + 8] for i in range(0, 32, 8)]",
        ),
        case("one-bar-for-all-epochs", "shard(", top="from tqdm import tqdm", setup="bar = tqdm(loader)", walk="bar"),
        case("walked-by-a-library", "in shard(loader)", end="torch.optim.swa_utils.update_bn(loader, model)"),
        case(
            "gathered-rows-keep-their-order",
            "!DistributedSampler",
            loader=loader("batch_size=8"),
            loss="loss = F.mse_loss(out, x) + (out[1:] - out[:-1]).abs().mean()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def test_a_loop_that_another_script_runs_on_batches_made_by_hand():
    fit = "import torch\ndef fit(net, batches):\n    net = torch.nn.DataParallel(net)\n"
    fit += "    opt = torch.optim.SGD(net.parameters(), lr=1)\n    for x in batches:\n"
    fit += "        net(x).mean().backward()\n        opt.step()\n"
    start = "import torch\nfrom shared import fit\nfit(torch.nn.Linear(4, 4).cuda(), {})\n"
    loaded, made = "torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4)", "torch.ones(2, 4, 4)"
    outcome = migrate({"shared.py": fit, "a.py": start.format(loaded), "b.py": start.format(made)})
    assert set(outcome.statuses.values()) == {"migrated"}
    assert "WholeBatches" not in outcome.code("shared.py")


def test_a_search_that_builds_a_model_in_each_round_is_no_training_loop():
    model = "net = Net()\nnn.init.normal_(net.head.weight)\nmodel = nn.DataParallel(net.cuda())"
    body = textwrap.indent(script(model=model), "    ")
    outcome = migrate(f"import sys\ndef run():\n{body}\nrun()\nfor trial in sys.argv:\n    run()\n")
    assert (outcome.status, "DDP132" in outcome.codes) == ("migrated", False)


@pytest.mark.parametrize(
    ("use", "evaluation", "expected"),
    [
        ("if learn is not None:\n            learn(loss)", "None", "shard(loader) if learn is not None else loader"),
        ("learn(loss)", "print", "WholeBatchDDP("),
    ],
)
def test_one_function_that_trains_and_evaluates_with_loaders_from_one_line(use, evaluation, expected):
    start = script(loader="loaders = [DataLoader(part, 8) for part in (data, data)]").partition("for epoch")[0]
    step = "def step(loss):\n    loss.backward()\n    opt.step()\n"
    run = f"def run(loader, learn):\n    for x, y in loader:\n        loss = model(x.cuda()).mean()\n        {use}\n"
    outcome = migrate(f"{start}{step}{run}run(loaders[0], step)\nrun(loaders[1], {evaluation})\n")
    assert outcome.status == "migrated"
    assert expected in outcome.code()


@pytest.mark.parametrize(
    ("draw", "after_step", "is_lazy"),
    [
        ("for _ in range(9):\n            self.at += 1\n            yield self.at", "", True),
        ("for _ in range(9):\n            yield self.scores.argmax()", "own.scores[0] = 0", True),
        ("for at in range(9):\n            yield at", "", False),
        ("self.at += 1\n        return iter(range(self.at, 9))", "", False),
    ],
)
def test_a_sampler_that_changes_within_a_pass_is_not_drawn_ahead(draw, after_step, is_lazy):
    slots = {
        "top": f"class Own:\n    at, scores = 0, torch.ones(9)\n    def __iter__(self):\n        {draw}",
        "loader": "own = Own()\nown.scores = torch.ones(9)\nloader = DataLoader(data, 8, sampler=own)",
        "loss": f"loss = F.cross_entropy(out, y)\n{after_step}",
    }
    assert_rewritten(slots, ["!" * (not is_lazy) + "ShardedBatchSampler.ahead = 1"])


KEEPERS = """
import itertools
def move(sampler):
    sampler.at += 1
    return sampler.at
def forever():
    while True:
        yield from range(32)
class Base:
    at = 0
    def advance(self):
        self.at += 1
        return self.at
    def two_below(self):
        return self.advance()
    def look(self):
        return self.at
    def __iter__(self):
        while True:
            yield self.advance()
"""


@pytest.mark.parametrize(
    ("kept", "draw", "keeps_its_place"),
    [
        ("0", "yield self.advance()", True),
        ("0", "yield self.two_below()", True),
        ("0", "yield Base.advance(self)", True),
        ("0", "yield type(self).advance(self)", True),
        ("0", "yield from super().__iter__()", True),
        ("0", "return super().__iter__()", True),
        ("0", "yield move(self)", True),
        ("0", "global at; at += 1; yield at", True),
        ("Base()", "yield self.kept.advance()", True),
        ("Base()", "return iter(self.kept)", True),
        ("[Base(), Base()]", "yield from self.kept[0]", True),
        ("forever()", "return itertools.islice(self.kept, 32)", True),
        ("itertools.cycle(range(32))", "yield from self.kept", True),
        ("itertools.count()", "yield next(self.kept)", True),
        ("list(range(32))", "left = self.kept; yield left.pop()", True),
        ("list(range(32))", "yield self.kept[0]; del self.kept[0]", True),
        ("list(range(32))", "left = self.kept[:]; yield left.pop()", False),
        ("list(range(32))", "left = iter(self.kept); yield next(left)", False),
        ("0", "yield self.look()", False),
        ("0", "yield from forever()", False),
        ("0", "return iter(range(self.advance(), 32))", False),
    ],
)
def test_a_sampler_keeps_its_place_through_other_code(kept, draw, keeps_its_place):
    own = f"class Own(Base):\n    def __init__(self):\n        self.kept = {kept}\n"
    own += f"    def __iter__(self):\n        {draw}"
    slots = {"top": KEEPERS + own, "loader": "loader = DataLoader(data, 8, sampler=Own())"}
    assert_rewritten(slots, ["!" * (not keeps_its_place) + "ShardedBatchSampler.ahead = 1"])


@pytest.mark.parametrize(
    "given", ["8, sampler=forever()", "batch_sampler=torch.utils.data.BatchSampler(forever(), 8, 0)"]
)
def test_a_generator_is_not_drawn_ahead(given):
    assert_rewritten({"top": KEEPERS, "loader": loader(given)}, ["ShardedBatchSampler.ahead = 1"])


def test_the_length_of_an_optional_progress_bar_counts_batches():
    bar = "bar = tqdm(loader) if len(sys.argv) > 1 else loader\nopt.param_groups[0]['lr'] = 1 / len(bar)"
    outcome = migrate(script(top="from tqdm import tqdm", after_epoch=bar))
    assert "['lr'] = 1 / len(bar)\n" in outcome.code() + "\n"
    assert "DDP132" not in outcome.codes


@pytest.mark.parametrize(("runs", "form"), [(1, "DistributedSampler("), (2, "shard(DataLoader(")])
def test_a_second_run_does_not_repeat_the_orders_of_the_first(runs, form):
    top, data, rest = script().partition("data = TensorDataset")
    source = f"{top}def run():\n{textwrap.indent(data + rest, '    ')}\n" + "run()\n" * runs
    assert form in migrate(source).code()


def test_scripts_that_share_a_loader_agree_on_its_form():
    shared = f"from torch.utils.data import DataLoader\n{FACTORY}\n"
    counted = script(top="from common import batches", loader="loader = batches(data, True)")
    endless = counted.replace("for epoch in range(3)", "while time.time()")
    outcome = migrate({"common.py": shared, "counted.py": counted, "endless.py": endless})
    assert set(outcome.statuses.values()) == {"migrated"}
    assert b"return shard(DataLoader(" in outcome.after["common.py"]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("feeds.Pipeline(data)", "DDP192"),
        ("torch.load('batches.pt')", "DDP192"),
        ("[data[:16], data[16:]]", "DDP192"),
        ("DataLoader(data, 4)", "!DDP192"),
        ("tqdm.tqdm(DataLoader(data, 4))", "!DDP192"),
        ("[]", "!DDP192"),
        ("None", "!DDP192"),
    ],
)
def test_what_an_option_puts_in_the_place_of_a_loader(other, expected):
    loader = f"loader = DataLoader(data, 8) if len(sys.argv) > 1 else {other}"
    assert_rewritten({"top": "import feeds, tqdm", "loader": loader, "walk": "tqdm.tqdm(loader)"}, [expected])


NOTING = """
class Rows(TensorDataset):
    def __getitem__(self, at):
        return super().__getitem__(at % self.side)
class Own:
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        {}
        return iter(range(32))
"""


@pytest.mark.parametrize(
    ("draw", "loss", "is_whole"),
    [
        ("self.gain = random.random()", "loss * own.gain", True),
        ("self.gain = random.random()", "loss", False),
        ("self.gain = 2", "loss * own.gain", False),
        ("self.rows.side = random.choice([8, 16])", "loss", True),
        ("self.side = random.choice([8, 16])", "loss", False),
    ],
)
def test_each_rank_walks_a_sampler_whose_draws_are_read(draw, loss, is_whole):
    slots = {
        "top": NOTING.format(draw),
        "loader": "rows = Rows(*data.tensors)\nown = Own(rows)\nloader = DataLoader(rows, 8, sampler=own)",
        "loss": f"loss = F.cross_entropy(out, y)\nloss = {loss}",
    }
    assert_rewritten(slots, ["WholeBatchDDP", "!WholeBatches("] if is_whole else ["shard(", "!WholeBatchDDP"])
