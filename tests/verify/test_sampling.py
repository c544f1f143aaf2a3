"""Samplers, shards and datasets."""

import pytest

from tests.verify.scripts import JOIN, NEW, OLD, programs, row

GROUPS = """
    class Groups:
        def __len__(self):
            return 6
        def __iter__(self):
            return iter(torch.arange(24).view(6, 4)[torch.randperm(6)].tolist())
    class Share:
        def __init__(self, batches):
            self.batches = batches
        def __len__(self):
            return len(self.batches)
        def __iter__(self):
            box = [list(self.batches)]
            dist.broadcast_object_list(box, 0)
            for batch in box[0]:
                yield torch.tensor(batch).chunk(W)[R].tolist()
"""
BY_GROUP = "loader = DataLoader(train_set, batch_sampler=Groups())"
SHARED_GROUPS = {"loader": BY_GROUP.replace("Groups()", "Share(Groups())")}
BY_EPOCH = "torch.randperm(24, generator=torch.Generator().manual_seed(getattr(self, 'epoch', 0))).view(6, 4)"
TELL = "loader.batch_sampler{}.epoch = epoch"
TOLD = {
    "data": GROUPS.replace("torch.arange(24).view(6, 4)[torch.randperm(6)]", BY_EPOCH),
    "loader": BY_GROUP,
    "new_epoch": TELL.format(""),
}
COPIED = """
    loader = copy.copy(DataLoader(train_set, 12, shuffle=True))
    vars(loader)['batch_sampler'] = Share(loader.batch_sampler)
"""
STREAM = """
    class Stream(IterableDataset):
        def __init__(self, first=0, stride=1):
            self.rows = range(first, 24, stride)
        def __iter__(self):
            return ((X[row], Y[row]) for row in self.rows)
"""
AUGMENTED = """
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return X[index] + torch.randn(6) * random.random() * np.random.rand(), Y[index]
    train_set = Augmented(X[:24])
"""
CHUNKING = """
    class Chunking(DDP):
        def forward(self, x):
            import torch.distributed.nn
            own = super().forward(x.chunk(W)[R])
            return torch.distributed.nn.all_reduce(F.pad(own, (0, 0, R * len(own), (W - 1 - R) * len(own))))
    model = Chunking(net, device_ids=[R])
"""
SLICED = {
    "data": "torch.manual_seed(3)",
    "loader": "",
    "new_epoch": "order = torch.randperm(24)",
    "batches": "((X[rows], Y[rows]) for rows in order.chunk(2))",
}
RANDOM_SPLIT = "rows = np.random.permutation(36)[:24]; train_set = TensorDataset(X[rows], Y[rows])"
SHARDED_VAL = "val_loader = DataLoader(val_set, 6 // W, sampler=DistributedSampler(val_set, shuffle=False))"
SPLIT = "train_set, val_set = random_split(TensorDataset(X, Y), [24, 12])"
IN_ORDER = "loader = DataLoader(train_set, 12 // W, sampler=range(R, 24, W))"
FOLD = "fold = Subset(train_set, range(12 * epoch, 12 * epoch + 12))\n"
SHUFFLED_FOLD = {"new_epoch": FOLD + "loader = DataLoader(fold, 12, shuffle=True)"}
WEIGHTS = "WeightedRandomSampler({}, 48 // W)"
WEIGHTED = f"loader = DataLoader(train_set, 12 // W, sampler={WEIGHTS.format('[20] * 4 + [1] * 20')})"
UNWRAPPED = OLD["evaluate"].replace("model(", "net(")
REWEIGH = "if epoch == 1: loader.sampler.weights = loader.sampler.weights.flip(0)"


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        row(
            "a batch sampler, sliced",
            data=GROUPS,
            loader=BY_GROUP,
            new=SHARED_GROUPS,
        ),
        row(
            "a batch sampler, lost",
            "sampler",
            data=GROUPS,
            old={"loader": BY_GROUP},
            new={"loader": "loader = DataLoader(train_set, 2, sampler=DistributedSampler(train_set))"},
        ),
        row(
            "a batch sampler that is told the epoch",
            **TOLD,
            new={**SHARED_GROUPS, "new_epoch": TELL.format(".batches")},
        ),
        row(
            "a batch sampler that is not told",
            "fixed-order",
            **TOLD,
            new={**SHARED_GROUPS, "new_epoch": TELL.format("")},
        ),
        row(
            "three batches that change places",
            data=GROUPS.replace("6", "3").replace(", 4)", ", 8)"),
            epochs="12",
            loader=BY_GROUP,
            new=SHARED_GROUPS,
        ),
        row(
            "a new loader for each fold",
            loader="",
            old=SHUFFLED_FOLD,
            new={"new_epoch": FOLD + "loader = DataLoader(fold, 6, sampler=DistributedSampler(fold))"},
        ),
        row(
            "folds that are no longer shuffled",
            "fixed-order",
            loader="",
            old=SHUFFLED_FOLD,
            new={"new_epoch": FOLD + "loader = DataLoader(fold, 6, sampler=range(R, 12, W))"},
        ),
        row(
            "a shuffled subset for each epoch",
            new={
                "new_epoch": "rows = torch.randperm(24, generator=torch.Generator().manual_seed(epoch))[R::W]\n"
                "loader = DataLoader(Subset(train_set, rows.tolist()), 12 // W)"
            },
        ),
        row(
            "evaluation on the last rank",
            net="net[1] = nn.Tanh()",
            new={"evaluate": f"val = loss.detach()\nif R == W - 1:\n    {UNWRAPPED}\ndist.broadcast(val, W - 1)"},
        ),
        row("a copied loader with rank 0's order", data=GROUPS, new={"loader": COPIED}),
        row("shuffling added", "shuffled", old={"loader": "loader = DataLoader(train_set, 12)"}),
        row(
            "shuffling added to a split",
            "shuffled",
            data=SPLIT[:-1] + ", g)",
            old={"loader": "loader = DataLoader(train_set, 12)"},
        ),
        row(
            "another random split, unshuffled, with evaluation sharded",
            data=SPLIT,
            loader=IN_ORDER,
            new={
                "data": SPLIT[:-1] + ", g)",
                "val_loader": SHARDED_VAL,
                "evaluate": OLD["evaluate"] + "\ndist.all_reduce(val)",
            },
        ),
        row(
            "shuffling lost",
            "fixed-order",
            new={"loader": "loader = DataLoader(train_set, 6, sampler=DistributedSampler(train_set, shuffle=False))"},
        ),
        row(
            "a sampler seeded by rank",
            "overlap",
            new={"loader": "loader = DataLoader(train_set, 6, sampler=DistributedSampler(train_set, seed=9 * R))"},
        ),
        row(
            "other samples, as many",
            "sampler",
            data="both = TensorDataset(X, Y)",
            old={"loader": "loader = DataLoader(both, 12, sampler=SubsetRandomSampler(range(24)))"},
            new={"data": "train_set = Subset(TensorDataset(X, Y), range(12, 36))"},
        ),
        row(
            "a sampler turned into a Subset",
            data="both = TensorDataset(X, Y)",
            old={"loader": "loader = DataLoader(both, 12, sampler=SubsetRandomSampler(range(24)))"},
            new={"data": "train_set = Subset(TensorDataset(X, Y), range(24))"},
        ),
        row(
            "weights made even",
            "sampler",
            old={"loader": f"loader = DataLoader(train_set, 12, sampler={WEIGHTS.format('[20] * 4 + [1] * 20')})"},
            new={"loader": f"loader = DataLoader(train_set, 6, sampler={WEIGHTS.format('[1] * 24')})"},
        ),
        row("weights that change", loader=WEIGHTED, epochs="3", new_epoch=REWEIGH),
        row("weights that no longer change", "sampler", loader=WEIGHTED, epochs="3", old={"new_epoch": REWEIGH}),
        row(
            "each rank holds its own slice of the data",
            new={"loader": "loader = DataLoader(TensorDataset(X[R:24:W], Y[R:24:W]), 6, shuffle=True)"},
        ),
        row("a split under a shared seed", data=RANDOM_SPLIT, new={"start": JOIN + "np.random.seed(5)"}),
        row("a split that differs by rank", "data-by-rank", data=RANDOM_SPLIT),
        row("other preprocessing", "other-data", new={"data": "train_set = TensorDataset(2 * X[:24], Y[:24])"}),
        row("augmentation", data=AUGMENTED),
        row("augmentation under one seed", "same-augmentation", data=AUGMENTED, before="torch.manual_seed(1)"),
        row("a stream, sharded", data=STREAM, loader="loader = DataLoader(Stream(R, W), 12 // W)"),
        row(
            "a stream that every rank reads whole", "not-split", data=STREAM, loader="loader = DataLoader(Stream(), 12)"
        ),
        row(
            "a stream with a wrapper that chunks",
            data=STREAM,
            loader="loader = DataLoader(Stream(), 12)",
            new={"wrap": CHUNKING},
        ),
        row(
            "hand-sliced batches and shared noise",
            **SLICED,
            new={"wrap": CHUNKING},
            loss="loss = F.cross_entropy(model(x + torch.randn_like(x)), y, ignore_index=0)",
        ),
        row("hand-sliced batches, not split", "not-split", **SLICED),
        row(
            "evaluation sharded and reduced",
            new={"val_loader": SHARDED_VAL, "evaluate": OLD["evaluate"] + "\ndist.all_reduce(val)"},
        ),
        row(
            "evaluation reduced by the group's own method",
            new={"val_loader": SHARDED_VAL, "evaluate": OLD["evaluate"] + "\ndist.group.WORLD.allreduce([val]).wait()"},
        ),
        row(
            "evaluation sharded and only printed",
            "evaluation-sharded evaluation-results",
            new={"val_loader": SHARDED_VAL},
        ),
        row(
            "evaluation counted twice and only printed",
            "evaluation-results",
            new={"evaluate": OLD["evaluate"] + "\ndist.all_reduce(val)"},
        ),
        row(
            "evaluation on rank 0 alone",
            new={"evaluate": "val = loss\nif R == 0: " + OLD["evaluate"].replace("model(", "net(")},
        ),
        row("evaluation dropped", "evaluation-missing", new={"evaluate": "val = loss"}),
    ],
)
def test_verdict(trees, sources, wanted):
    trees.write(*sources).expect(*wanted)


PADDED = """
    def pad(rows):
        return nn.utils.rnn.pad_sequence([x for x, _ in rows], batch_first=True), torch.stack([y for _, y in rows])
    class Pool(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, self.training).sum(1)
    train_set = [(X[: row + 1], Y[row]) for row in range(24)]
"""


@pytest.mark.parametrize(("factor", "exit_code"), [(1, 0), (2, 3)])
def test_dropout_on_batches_that_each_rank_pads_for_itself(trees, factor, exit_code):
    """A difference may come from where the padding is, so it is not held against NEW."""
    old, new = (each["loader"].removesuffix(")") + ", collate_fn=pad)" for each in (OLD, NEW))
    both = {"data": PADDED, "net": "net = nn.Sequential(Pool(), nn.Linear(6, 3))", "evaluate": "val = loss"}
    changed = {"loader": new, "backward": f"(loss * {factor}).backward()"}
    trees.write(*programs({"loader": old}, changed, report="", **both)).expect(exit_code)


def test_an_evaluation_that_draws_with_replacement_keeps_its_repeats(trees):
    drawn = "val_loader = DataLoader(val_set, 6, sampler=RandomSampler(val_set, True, 24))"
    trees.write(*programs(val_loader=drawn)).expect(0)


UNREPEATABLE = """
    class Rows(Dataset):
        def __init__(self):
            self.seen, self.order, self.own = 0, list(range(24)), np.random.RandomState(0)
        def __len__(self):
            return 24
        def __getitem__(self, index):
            {}
            return X[self.order[index]] * factor, Y[self.order[index]]
    train_set = Rows()
"""


@pytest.mark.parametrize(
    "change",
    ["self.seen += 1; factor = 1 + self.seen / 100", "factor = 1; index or self.order.append(self.order.pop(0))"],
    ids=["count", "order"],
)
def test_a_dataset_that_changes_as_it_loads_is_no_pass(trees, change):
    trees.write(*programs(data=UNREPEATABLE.format(change))).expect(3, "stateful-dataset")


def test_the_verdict_says_when_old_got_new_samples(trees):
    verdict = trees.write(*programs(data=UNREPEATABLE.format("factor = 1 + self.own.rand()"))).expect(0)
    assert "random-data" in {each.check for each in verdict.findings}


def test_shards_that_overlapped_in_old_are_a_note(trees):
    split = "train_set, _ = random_split(TensorDataset(X, Y), [24, 12], torch.Generator().manual_seed({}))"
    old, new = (programs(data=split.format(seed), epochs="4")[1] for seed in ("R", "0"))
    assert "OLD's shards overlap" in str(trees.write(old, new).expect(0).findings)


IN_BATCHES = """
class Rows(Dataset):
    def __len__(self):
        return 24
    {}
    def __getitems__(self, at):
        return list(zip({}, Y[at]))
train_set = Rows()
"""
SINGLY = "def __getitem__(self, at): return X[at], Y[at]"
CENTRED = "X[at] - X[at].mean(0)"


@pytest.mark.parametrize(
    ("singly", "rows", "exit_code"),
    [("", "X[at]", 0), (SINGLY, "X[at] + torch.randn(len(at), 6)", 0), (SINGLY, CENTRED, 1), ("", CENTRED, 1)],
)
def test_a_dataset_that_loads_a_batch_at_once(trees, singly, rows, exit_code):
    trees.write(*programs(data=IN_BATCHES.format(singly, rows), net="net = nn.Linear(6, 3)")).expect(exit_code)


@pytest.mark.parametrize(
    "part", ["train_set", "Subset(train_set, range(24))", "random_split(train_set, [24, 0], g)[0]"]
)
def test_the_rewrite_keeps_such_a_batch_whole(trees, part):
    trees.expect_equivalent_rewrite(programs(data=f"{IN_BATCHES.format(SINGLY, CENTRED)}train_set = {part}")[0])
