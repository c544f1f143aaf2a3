import pytest

from tests.rules.support import assert_rewritten, case, model, script
from tests.support import migrate

NOISY = "out = model(x + torch.randn_like(x))"
LOADER = "\nloader = DataLoader(part, batch_size=8, shuffle=True)"
TORCH_SPLIT = "part, rest = torch.utils.data.random_split(data, [24, 8])" + LOADER
WRAPPED = "model = nn.DataParallel({}.cuda())"


def subset(rows):
    return f"{rows}\npart = torch.utils.data.Subset(data, rows[:24]){LOADER}"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("no-seed-and-no-split", "!share_random_state", "!seed_ranks_apart", forward=NOISY),
        case(
            "seed-from-the-clock-before-all-else",
            "init_distributed()\nshare_random_state()\nnp.random.seed(",
            top="np.random.seed(int(time.time()))",
            loader=subset("rows = np.random.permutation(32)"),
        ),
        case("seeded-split", "!share_random_state", top="torch.manual_seed(0)", loader=TORCH_SPLIT),
        case(
            "one-seed",
            "torch.manual_seed(0)",
            "seed_ranks_apart()\nfor epoch",
            top="torch.manual_seed(0)",
            forward=NOISY,
        ),
        case(
            "seeded-again-in-each-epoch",
            "range(3):\n    seed_ranks_apart()",
            after_epoch="torch.manual_seed(epoch)",
            forward=NOISY,
        ),
        case("unseeded-split", "share_random_state()", "seed_ranks_apart()", loader=TORCH_SPLIT, forward=NOISY),
        *(
            case(f"split-that-sizes-{name}", "share_random_state()", loader=TORCH_SPLIT, model=WRAPPED.format(built))
            for name, built in {
                "a-layer": "nn.Linear(part[0][0].numel(), len(part.dataset.classes))",
                "a-parameter": "nn.ParameterList([nn.Parameter(torch.zeros(len(part)))])",
            }.items()
        ),
        case("random-width", "share_random_state()", model=WRAPPED.format("nn.Linear(4, random.choice([4, 8]))")),
        case(
            "samples-drawn-by-the-weights",
            "share_random_state()",
            setup="rows = model.module.head.bias.exp().multinomial(2)\nloader = DataLoader(data, 8, sampler=rows)",
        ),
        case(
            "noise-in-the-shape-of-a-weight",
            "share_random_state()",
            setup="noise = torch.zeros_like(model.module.head.bias).normal_()",
            loss="loss = F.cross_entropy(out + noise, y)",
        ),
        model("first-values", "w = torch.randn(4)\nself.w = nn.Parameter(w)", "x = x * self.w", "!share_random_state"),
        model(
            "first-values-that-are-kept",
            "self.start = torch.randn(4)\nself.w = nn.Parameter(self.start.clone())",
            "x = x * (self.w - self.start)",
            "share_random_state()",
        ),
        case("python-shuffle", "share_random_state()", loader=subset("rows = list(range(32))\nrandom.shuffle(rows)")),
        case(
            "only-torch-is-seeded",
            "share_random_state()",
            top="torch.manual_seed(0)",
            loader=subset("rows = np.random.permutation(32)"),
        ),
        case(
            "seed-from-the-clock",
            "DDP150",
            top="torch.manual_seed(int(time.time()))",
            loader=TORCH_SPLIT,
        ),
        case(
            "unseeded-generator",
            "from_rank_zero(np.random.default_rng())",
            loader=subset("rows = np.random.default_rng().permutation(32)"),
        ),
        case(
            "scikit-learn-split",
            "share_random_state()",
            top="from sklearn.model_selection import train_test_split",
            loader=subset("rows, _ = train_test_split(range(32))"),
        ),
        case(
            "fixed-projection-outside-the-wrapper",
            "share_random_state()",
            setup="projection = torch.randn(4, 4).cuda()",
            forward="out = model(x) @ projection",
        ),
        case(
            "noise-from-a-seeded-generator-of-its-own",
            "WholeBatches(loader)",
            setup="noise = torch.Generator().manual_seed(0)",
            forward="out = model(x + torch.randn(x.shape, generator=noise).cuda())",
        ),
        case("layer-drawn-anew-in-training", "DDP150", after_epoch="model.module.head.reset_parameters()"),
        case(
            "noise-on-weights",
            "DDP150",
            after_epoch="for p in model.parameters():\n    p.data.add_(torch.randn_like(p))",
        ),
        case(
            "noise-on-gradients",
            "DDP150",
            update="loss.backward()\nfor p in model.parameters():\n    p.grad += torch.randn_like(p)\nopt.step()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("list({'a', 'b'})", "from_rank_zero(list({'a', 'b'}))"),
        ("list({1, 2})", "!from_rank_zero"),
        ("tuple(set(sys.argv) - {'a'})", "from_rank_zero(tuple("),
        ("list(frozenset(sys.argv).union('a'))", "from_rank_zero(list("),
        ("list(json.loads(sys.argv[1]).keys() & sys.argv)", "from_rank_zero(list("),
        ("dict.fromkeys(set(sys.argv))", "fromkeys(from_rank_zero(list("),
        ("list(filter(len, set(sys.argv)))", "filter(len, from_rank_zero(list("),
        ("list(set.union(set(sys.argv), 'a'))", "from_rank_zero(list(set.union("),
        ("list(copy.deepcopy(set(sys.argv)))", "from_rank_zero(list(copy.deepcopy("),
        ("np.fromiter(set(sys.argv), object)", "fromiter(from_rank_zero(list("),
        ("''.join(set(sys.argv))", "''.join(from_rank_zero(list(set(sys.argv))))"),
        ("sorted(set(sys.argv), key=len)", "sorted(from_rank_zero(list(set(sys.argv))), key=len)"),
        ("[]\nwords.extend(set(sys.argv))", "words.extend(from_rank_zero(list(set(sys.argv))))"),
    ],
)
def test_the_order_of_any_set_is_rank_zeros(words, expected):
    assert_rewritten({"top": f"words = {words}"}, [expected])


def test_a_set_that_is_listed_and_then_sorted_needs_no_agreement():
    assert_rewritten({"top": "words = sorted(list(set(sys.argv)))"}, ["!from_rank_zero"])
    assert_rewritten({"top": "asked = any(word in sys.argv for word in {'a', 'b'})"}, ["!from_rank_zero"])


def test_neighbouring_seeds_from_the_system_share_one_exchange():
    outcome = migrate(script(setup="np.random.seed(None)\nrandom.seed(None)\nnoise = np.random.rand(4)"))
    assert "np.random.seed(None)\nrandom.seed(None)\nshare_random_state()\n" in outcome.code()


@pytest.mark.parametrize(
    "split",
    [
        "rows = sorted(range(32), key=lambda row: random.random())",
        "rows = list(range(32))\nrows.sort(key=lambda row: random.random())",
    ],
)
def test_a_split_by_a_random_key_is_shared(split):
    assert_rewritten({"loader": subset(split)}, ["DDP150"])


@pytest.mark.parametrize(("where", "expected"), [("setup", "DDP150"), ("after_epoch", "DDP132")])
def test_a_random_projection_is_the_same_on_all_ranks(where, expected):
    slots = {"top": "basis = torch.eye(4)", "loss": "loss = F.cross_entropy(out @ basis, y)"}
    assert_rewritten(slots | {where: "nn.init.orthogonal_(basis)"}, [expected])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("model.module.head.weight.data.copy_(nn.Linear(4, 4).weight.data)", "DDP132"),
        ("fresh = Net()\nfor p, q in zip(model.parameters(), fresh.parameters()):\n    p.data.lerp_(q, 0.5)", "DDP132"),
        ("fresh = copy.deepcopy(model)\nfresh.module.head.reset_parameters()", "DDP132"),
        ("judge = Net()\njudge.head.bias.data.normal_()\njudge.load_state_dict(Net().state_dict())", "!DDP132"),
        ("judge = zoo.inception()\njudge.load_state_dict(zoo.download(random.random()))", "!DDP132"),
    ],
)
def test_the_weights_of_a_new_model_are_random_where_training_takes_them(code, expected):
    assert_rewritten({"top": "import zoo", "after_epoch": code}, [expected])


@pytest.mark.parametrize(
    ("call", "is_drawn"),
    [
        ("train_test_split(0.1)['train']", True),
        ("shuffle().select(range(9))", True),
        ("train_test_split(0.1, seed=1)['train']", False),
        ("shuffle(1).select(range(9))", False),
    ],
)
def test_a_library_table_that_splits_itself_by_chance(call, is_drawn):
    top = "import datasets\nclass Own:\n    def __init__(self, rows):\n        self.rows = rows"
    slots = {"top": top, "loader": f"loader = DataLoader(Own(datasets.load_dataset('a').{call}), 8)"}
    assert_rewritten(slots, ["!" * (not is_drawn) + "share_random_state()"])


@pytest.mark.parametrize(
    "part", ["corpus.split()[0]", "corpus.split().train", "torch.utils.data.Subset(corpus.Rows(), [1])"]
)
def test_a_part_of_what_a_library_gives_may_be_drawn(part):
    assert_rewritten({"top": "import corpus", "loader": f"loader = DataLoader({part}, 8)"}, ["share_random_state()"])


@pytest.mark.parametrize(
    ("picked", "is_reported"),
    [
        ("[at for at in range(32) if hash(str(at)) % 2]", True),
        ("list(multiprocessing.Pool().imap_unordered(abs, range(32)))", True),
        ("random.SystemRandom().sample(range(32), 9)", True),
        ("list(multiprocessing.Pool().imap(abs, range(32)))", False),
    ],
)
def test_samples_that_no_seed_makes_the_same_are_left_to_a_person(picked, is_reported):
    loader = f"loader = DataLoader(torch.utils.data.Subset(data, {picked}), 8)"
    outcome = migrate(script(top="import multiprocessing", loader=loader))
    assert any(each.code == "DDP150" and not each.fixed for each in outcome.findings) == is_reported


def with_seed_option(default, rows):
    parser = f"parser = argparse.ArgumentParser()\nparser.add_argument('--seed', type=int{default})\n"
    return {"top": f"import sklearn\n{parser}seed = parser.parse_args().seed", "loader": subset(rows)}


@pytest.mark.parametrize(
    ("rows", "edit"),
    [
        ("np.random.seed(seed)\nrows = np.random.permutation(32)", "np.random.seed(seed)\nshare_random_state()"),
        ("rows = np.random.default_rng(seed).permutation(32)", "from_rank_zero(np.random.default_rng(seed))"),
        ("rows = np.random.RandomState(seed=seed).permutation(32)", "from_rank_zero(np.random.RandomState("),
        ("rows = sklearn.utils.shuffle(range(32), random_state=seed)", "share_random_state()\n"),
    ],
)
def test_a_seed_that_may_be_none_is_no_seed(rows, edit):
    assert_rewritten(with_seed_option("", rows), [edit])
    assert_rewritten(with_seed_option(", default=1", rows), ["!DDP150"])


@pytest.mark.parametrize(
    "rows", ["sklearn.cluster.KMeans(2).fit_predict(np.ones((32, 2)))", "scipy.stats.randint.rvs(0, 32, size=32)"]
)
def test_a_library_that_draws_from_numpy(rows):
    assert_rewritten({"top": "import scipy, sklearn", "loader": subset(f"rows = {rows}")}, ["share_random_state()"])


@pytest.mark.parametrize(("seeding", "is_named"), [("seed()", True), ("manual_seed(1)", False)])
def test_a_generator_of_torch_that_the_system_seeds(seeding, is_named):
    rows = f"own = torch.Generator()\nown.{seeding}\nrows = torch.randperm(32, generator=own)"
    outcome = migrate(script(loader=subset(rows)))
    assert ("DDP150" in outcome.codes) == is_named


@pytest.mark.parametrize("seeding", ["zoo.seed_everything(0)", "zoo.utils.set_random_seed(0)"])
def test_a_library_that_may_seed_is_not_relied_on(seeding):
    slots = {"top": f"import zoo\n{seeding}", "forward": NOISY}
    assert_rewritten(slots, ["seed_ranks_apart()\nfor epoch"])
    assert_rewritten({**slots, "loader": TORCH_SPLIT}, ["share_random_state()"])


BY_TORCH = "part = torch.utils.data.random_split(data, [24, 8])[0]"
BY_NUMPY = "part = torch.utils.data.Subset(data, np.random.permutation(24))"
DRAWN_FIELD = """
import dataclasses
@dataclasses.dataclass
class Settings:
    seed: int = dataclasses.field(default_factory={})
np.random.seed(Settings().seed)
"""


@pytest.mark.parametrize(
    "split",
    [
        f"try:\n    torch.manual_seed(int(sys.argv[1]))\nexcept IndexError:\n    pass\n{BY_TORCH}",
        f"for seed in sys.argv[1:]:\n    torch.manual_seed(0)\n{BY_TORCH}",
        f"with torch.random.fork_rng():\n    torch.manual_seed(0)\n{BY_TORCH}",
        f"state = np.random.get_state()\nnp.random.seed(0)\nnp.random.set_state(state)\n{BY_NUMPY}",
        f"np.random.seed(torch.initial_seed() % 2**32)\n{BY_NUMPY}",
        DRAWN_FIELD.format("lambda: random.randrange(99)") + BY_NUMPY,
        DRAWN_FIELD.format("os.getpid") + BY_NUMPY,
        "part = torch.utils.data.Subset(data, list(filter(lambda at: random.random() < 0.8, range(32))))",
    ],
)
def test_a_split_whose_seed_may_not_hold_is_shared(split):
    assert_rewritten({"loader": f"{split}\nloader = DataLoader(part, 8)"}, ["share_random_state()"])


def test_a_seed_holds_inside_its_own_try():
    split = f"try:\n    torch.manual_seed(0)\n    {BY_TORCH}\nfinally:\n    print(1)"
    assert_rewritten({"loader": f"{split}\nloader = DataLoader(part, 8)"}, ["!share_random_state()"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("numpy", "self.own = np.random.RandomState(0)", "x = x + torch.tensor(self.own.randn(*x.shape))", True),
        model("torch", "self.own = torch.Generator()", "x = x + torch.randn(x.shape, generator=self.own)", True),
        model("for-weights", "self.v = torch.randn(4, generator=torch.Generator())", "x = x + self.v", False),
    ],
)
def test_a_generator_that_the_replicas_shared(slots, expected):
    findings = migrate(script(**slots)).findings
    assert (any(each.code == "DDP151" and not each.fixed for each in findings),) == expected


def taking(indices, before=""):
    return {"loader": f"{before}\nloader = DataLoader(torch.utils.data.Subset(data, {indices}), batch_size=8)"}


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "fold",
            "from_rank_zero(os.getpid())",
            **taking("[at for at in range(32) if at % 4 != k]", "k = os.getpid()"),
        ),
        case(
            "seed-for-a-library",
            "random_state=int(from_rank_zero(time.time()))",
            top="from sklearn.utils import resample",
            **taking("resample(range(32), random_state=int(time.time()))"),
        ),
        case(
            "bits",
            "from_rank_zero(np.random.PCG64())",
            **taking("np.random.Generator(np.random.PCG64()).permutation(9)"),
        ),
        case(
            "generator-is-sent-whole",
            "from_rank_zero(np.random.RandomState(os.getpid()))",
            **taking("np.random.RandomState(os.getpid()).permutation(9)"),
        ),
        case(
            "seed-of-one-machine",
            "share_random_state()",
            top="torch.manual_seed(0)",
            **taking("np.random.permutation(9)", "np.random.seed(int(os.environ['SLURM_PROCID']))"),
        ),
        case(
            "batch-size",
            "from_rank_zero(torch.cuda.mem_get_info())",
            loader="loader = DataLoader(data, batch_size=8 if torch.cuda.mem_get_info()[0] > 1e9 else 4)",
        ),
        case(
            "rate",
            "from_rank_zero(time.time())",
            optimizer="opt = torch.optim.SGD(model.parameters(), time.time() % 1)",
        ),
        case("host", "!from_rank_zero", top="import socket", **taking("np.load(socket.gethostname())")),
        case("timer", "!from_rank_zero", top="start = time.time()", end="print(time.time() - start)"),
    ],
)
def test_what_a_process_reads_of_itself_in_set_up(slots, expected):
    assert_rewritten(slots, expected)


def test_an_own_generator_that_is_seeded_again_by_the_system():
    findings = migrate(script(**taking("own.permutation(9)", "own = np.random.RandomState(0)\nown.seed()"))).findings
    assert [each for each in findings if each.code == "DDP150" and not each.fixed]


NOISY = """\
class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.own = np.random.RandomState({})
        {}
    def __getitem__(self, index):
        return data[index][0] + self.own.rand(), data[index][1]
"""


@pytest.mark.parametrize(
    ("seed", "more", "is_sent", "is_alike"),
    [("0", "pass", False, True), ("", "pass", False, False), ("", "self.order = self.own.permutation(9)", True, True)],
)
def test_a_dataset_that_augments_with_its_own_generator(seed, more, is_sent, is_alike):
    outcome = migrate(script(top=NOISY.format(seed, more), loader="loader = DataLoader(Noisy(), batch_size=8)"))
    assert ("from_rank_zero" in outcome.code()) == is_sent
    assert any(each.code == "DDP151" and not each.fixed for each in outcome.findings) == is_alike


REOPENING = """\
class Table:
    def __init__(self):
        self.opened, self.file = 0, open('rows')
    def row(self, index):
        if self.opened != {0}:
            self.opened, self.file = {0}, open('rows')
        return self.file.readline()
table = Table()
"""


@pytest.mark.parametrize(("reading", "is_reported"), [("os.getpid()", False), ("time.time() // 60", True)])
def test_no_exchange_is_put_where_a_worker_may_come(reading, is_reported):
    outcome = migrate(script(top=REOPENING.format(reading), **taking("range(len(table.row(0)))")))
    assert "from_rank_zero" not in outcome.code()
    assert any(each.code == "DDP150" and not each.fixed for each in outcome.findings) == is_reported


def test_a_seed_for_an_evaluation_in_the_step_leaves_the_batches_sharded():
    top = "def preview():\n    torch.manual_seed(0)\n    print(torch.randn(4))"
    assert_rewritten(
        {"top": top, "update": "loss.backward()\nopt.step()\npreview()"}, ["!DDP132", "seed_ranks_apart()"]
    )
