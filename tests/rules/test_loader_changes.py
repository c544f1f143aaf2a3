"""What a script does with a loader, or its dataset, besides walking it in a `for`."""

import pytest

from tests.rules.support import assert_rewritten, case

PLAIN = "loader = DataLoader(data, batch_size=8, shuffle=True)"
PREFETCH = "from prefetch_generator import BackgroundGenerator"
BUCKETS = """\
class Buckets(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(self.batches)
"""
CENTRE = "def centre(samples):\n    x, y = torch.utils.data.default_collate(samples)\n    return x - x.mean(0), y\n"
EVALUATE = "with torch.no_grad():\n    for a, b in {}:\n        print(model(a.cuda()))"
TRAIN = "def train(n):\n    for x, y in loader:\n        model(x.cuda()).mean().backward()\n        opt.step()\n"


def rows(length):
    return (
        "SIZE = 32\nclass Rows(torch.utils.data.Dataset):\n    def __init__(self, inner):\n"
        "        self.inner, self.names, self.listed, self.flip = inner, os.listdir(), [1, 2], False\n"
        "    @property\n    def size(self):\n        return len(self.names)\n"
        "    def __getitem__(self, index):\n        return self.inner[index]\n"
        f"    def __len__(self):\n        return {length}\n"
        f"inner = data\ndata = Rows(inner)\n{PLAIN}"
    )


def subclass(body):
    return f"class Own(DataLoader):\n{body}\nloader = Own(data, batch_size=8, shuffle=True)"


@pytest.mark.parametrize(
    "slots",
    [
        {"loader": rows("len(self.names)"), "after_epoch": "data.names.extend(os.listdir())"},
        {"loader": rows("len(self.names)"), "after_epoch": "del loader.dataset.names[:8]"},
        {"loader": rows("len(self.names)"), "setup": "data.names = data.names[:16]"},
        {"loader": rows("len(self.listed)"), "after_epoch": "data.listed.pop()"},
        {"loader": rows("self.size"), "after_epoch": "data.names = os.listdir()"},
        {"loader": rows("SIZE"), "after_epoch": "SIZE -= 8"},
        {"loader": rows("len(self.inner)"), "after_epoch": "inner.tensors = torch.load('more.pt')"},
        {"loader": f"data = torch.utils.data.Subset(data, [1])\n{PLAIN}", "after_epoch": "data.indices = [1, 2]"},
        {"loader": f"kept = [1]\ndata = torch.utils.data.Subset(data, kept)\n{PLAIN}", "after_epoch": "kept.append(2)"},
        {"loader": f"data = [data[0]] * 32\n{PLAIN}", "after_epoch": "data.pop()"},
    ],
)
def test_a_dataset_that_changes_its_size_gets_no_sampler_that_asks_once(slots):
    assert_rewritten(slots, ["shard(", "!DistributedSampler"])


@pytest.mark.parametrize(
    "slots",
    [
        {"loader": rows("len(self.names)"), "after_epoch": "data.flip = True"},
        {"loader": rows("len(self.names)"), "after_epoch": "data.listed.append(3)"},
        {"loader": rows("len(self.names)"), "end": "data.names = []"},
        {"after_epoch": "loader.dataset.transform = None"},
    ],
)
def test_other_changes_of_a_dataset_keep_the_plain_sampler(slots):
    assert_rewritten(slots, ["DistributedSampler(data"])


@pytest.mark.parametrize(
    "evaluation",
    [
        EVALUATE.format("copy.copy(loader)"),
        EVALUATE.format("itertools.chain.from_iterable([loader])"),
        EVALUATE.format("filter(None, loader)"),
        EVALUATE.format("loader.__iter__()"),
        "print(sum(itertools.starmap(lambda a, b: len(a), loader)))",
        "inputs, targets = zip(*loader)\nprint(model(torch.cat(inputs)))",
        "batches = list(loader)",
        "print(sum(map(lambda batch: len(batch[0]), loader)))",
    ],
)
def test_any_other_walk_gets_all_the_samples(evaluation):
    assert_rewritten({"top": "import itertools", "end": evaluation}, [PLAIN, "in shard(loader):"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "own-batch-sampler-is-told-the-epoch",
            "in shard(loader):",
            loader=f"{BUCKETS}loader = DataLoader(data, batch_sampler=Buckets())",
            after_epoch="loader.batch_sampler.epoch = epoch",
        ),
        case("batch-sampler-is-read", "in shard(loader):", setup="print(loader.batch_sampler.batch_size)"),
        case("last-batch-dropped-later", "in shard(loader):", setup="loader.batch_sampler.drop_last = True"),
        case(
            "generator-is-seeded",
            "in shard(loader):",
            loader="loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator())",
            after_epoch="loader.generator.manual_seed(epoch)",
        ),
        case("collate-set-later", "in WholeBatches(loader):", top=CENTRE, setup="loader.collate_fn = centre"),
        case("collate-set-in-training", "DDP132", "in loader:", top=CENTRE, after_epoch="loader.collate_fn = centre"),
        case(
            "collate-set-by-a-subclass",
            "in WholeBatches(loader):",
            top=CENTRE,
            loader=subclass(
                "    def __init__(self, *args, **kwargs):\n"
                "        super().__init__(*args, **kwargs)\n        self.collate_fn = centre"
            ),
        ),
        case(
            "subclass-that-has-begun-its-walk",
            "DDP132",
            "in loader:",
            loader=subclass(
                "    def __init__(self, *args, **kwargs):\n        super().__init__(*args, **kwargs)\n"
                "        self.batches = super().__iter__()\n    def __iter__(self):\n        yield from self.batches"
            ),
        ),
        case(
            "subclass-whose-setting-changes",
            "DDP132",
            "in loader:",
            loader=subclass("    def __iter__(self):\n        return (x * self.gain for x in super().__iter__())"),
            after_epoch="loader.gain = epoch",
        ),
        case(
            "subclass-that-prefetches",
            "in shard(loader):",
            "!DDP132",
            top=PREFETCH,
            loader=subclass("    def __iter__(self):\n        return BackgroundGenerator(super().__iter__())"),
        ),
        case(
            "no-gather-in-a-thread",
            "in BackgroundGenerator(loader):",
            "DDP132",
            top=f"{PREFETCH}\n{CENTRE}",
            loader="loader = DataLoader(data, 8, collate_fn=centre)",
            walk="BackgroundGenerator(loader)",
        ),
        case(
            "no-broadcast-in-a-thread",
            "!shard",
            "DDP132",
            top=PREFETCH,
            loader=f"{BUCKETS}loader = DataLoader(data, batch_sampler=Buckets())",
            walk="BackgroundGenerator(loader)",
        ),
        case("batches-sorted-by-their-samples", "DDP132", walk="sorted(loader, key=lambda batch: batch[0].norm())"),
        case("one-look-is-sharded-too", "loader = shard(", setup="print(next(iter(loader)))"),
        case(
            "outputs-kept-for-each-batch",
            "DDP132",
            setup="teacher = Net()\nsoft = [teacher(a).detach() for a, b in loader]",
            walk="loader",
            loss="loss = F.mse_loss(out, soft[epoch])",
        ),
        case(
            "a-mean-of-what-was-kept",
            "!DDP132",
            setup="mean = torch.cat([a for a, b in loader]).mean(0)",
            forward="out = model(x - mean)",
        ),
        case(
            "a-table-split-by-the-batch-size",
            "gather_equal(out, y)",
            setup="weights = iter(torch.load('weights.pt').split(8))",
            loss="loss = (F.cross_entropy(out, y, reduction='none') * next(weights)).mean()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("epochs", "expected"),
    [
        (f"{TRAIN}list(map(train, range(3)))", "second.sampler.set_epoch(n)"),
        (f"{TRAIN}    if n:\n        train(n - 1)\ntrain(3)", "second = shard("),
    ],
)
def test_epochs_without_a_loop_are_shuffled_anew(epochs, expected):
    end = f"second = DataLoader(data, 8, shuffle=True)\n{epochs.replace('in loader', 'in second')}"
    assert_rewritten({"end": end}, [expected])
