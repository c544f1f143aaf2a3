"""Programs that already use DDP, whose ranks pick, order or name things each their own way."""

import pytest

from tests.rules.support import case
from tests.rules.test_distributed import PLAIN, SAMPLED, assert_warnings

RANKS = "rank, ranks = dist.get_rank(), int(os.environ['WORLD_SIZE'])\n"
ROWS = "rows = [line.split() for line in open('list.txt')]\n"
LISTED = """\
class Listed(torch.utils.data.Dataset):
    def __init__(self):
        self.files, self.colours = os.listdir('data'), open('colours.txt').readlines()
        {}
    def __getitem__(self, at):
        return np.load(self.files[at]), 0
data = Listed()
"""
STREAM = """\
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for line in open('list.txt'):
            {}yield torch.ones(4), int(line)
loader = DataLoader(Stream(), 8)
"""
STAMP = "folder = os.path.join('runs', time.strftime('{}'))\n"
SAVE = "if dist.get_rank() == 0:\n    torch.save(net.state_dict(), os.path.join(folder, 'best.pt'))"
LOAD = "dist.barrier()\nnet.load_state_dict(torch.load(os.path.join(folder, 'best.pt'), 'cpu'))"
SENT = "box = [folder]\ndist.broadcast_object_list(box)\nfolder = box[0]"


def picked(name, indices, *expected, before="", loader=SAMPLED, **slots):
    return case(name, *expected, loader=f"{RANKS}{before}\ndata = Subset(data, {indices})\n{loader}", **slots)


def listed(name, change, *expected, **slots):
    top = "import pandas, sklearn.utils\n" + slots.pop("top", "")
    return case(name, *expected, top=top, loader=LISTED.format(change) + SAMPLED, **slots)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        listed("shuffled", "random.shuffle(self.files)", "DDP307"),
        listed("shuffled-alike", "random.shuffle(self.files)", top="random.seed(0)"),
        listed("shuffled-by-rank", "random.shuffle(self.files)", "DDP307", top="random.seed(dist.get_rank())"),
        listed("shuffled-by-another-library", "np.random.shuffle(self.files)", "DDP307", top="random.seed(0)"),
        listed("shuffled-and-sorted", "random.shuffle(self.files); self.files.sort()"),
        listed("shuffled-and-sent", "random.shuffle(self.files); dist.broadcast_object_list(self.files)"),
        listed("shuffled-beside-the-samples", "random.shuffle(self.colours)"),
        listed("shuffled-by-its-own-seed", "random.Random(0).shuffle(self.files)"),
        listed("shuffled-with-no-seed", "random.Random().shuffle(self.files)", "DDP307", top="random.seed(0)"),
        listed("shuffled-by-sklearn", "self.files = sklearn.utils.shuffle(self.files)", "DDP307"),
        listed("shuffled-in-each-epoch", "pass", "DDP307", after_epoch="random.shuffle(data.files)"),
        listed("shuffled-after-training", "pass", end="random.shuffle(data.files)"),
        listed("table-shuffled", "self.files = pandas.read_csv('a').sample(frac=1)", "DDP307"),
        listed("table-sampled", "self.files = pandas.read_csv('a').sample(frac=0.8)", "DDP304"),
        listed("table-sampled-alike", "self.files = pandas.read_csv('a').sample(frac=0.8, random_state=0)"),
        picked("copy-of-a-shuffled-list", "[int(a) for a, _ in rows]", "DDP307", before=f"{ROWS}random.shuffle(rows)"),
        picked("cut-of-a-shuffled-list", "rows[: len(rows) // 2]", "DDP304", before=f"{ROWS}random.shuffle(rows)"),
        picked("cut-before-the-shuffle", "kept", before=f"{ROWS}kept = rows[: len(rows) // 2]\nrandom.shuffle(rows)"),
        picked("own-generator", "np.random.default_rng().permutation(32)[:8]", "DDP304"),
        picked("own-generator-by-rank", "np.random.RandomState(rank).choice(32, 8)", "DDP304"),
        picked("own-generator-seeded", "random.Random(0).sample(range(32), 8)"),
        picked("own-generator-seeded-later", "rng.sample(range(32), 8)", before="rng = random.Random()\nrng.seed(0)"),
        picked("mask", "np.where(np.random.rand(32) < 0.8)[0]", "DDP304"),
        picked(
            "folds",
            "next(KFold(shuffle=True).split(data))[0]",
            "DDP304",
            top="from sklearn.model_selection import KFold",
        ),
        picked("folds-in-order", "next(KFold().split(data))[0]", top="from sklearn.model_selection import KFold"),
        case("made-up-labels", loader=f"data = TensorDataset(torch.randn(32, 4), torch.rand(32) < 0.5)\n{SAMPLED}"),
        picked("sharded-twice", "range(32)[rank::ranks]", "DDP307"),
        picked("sharded-by-a-slice", "[int(a) for a, _ in rows[rank::ranks]]", before=ROWS, loader=PLAIN, epoch=""),
        picked("sharded-by-a-test", "[at for at in range(32) if at % ranks == rank]", loader=PLAIN, epoch=""),
        case(
            "sharded-on-disk",
            loader=f"{RANKS}data = TensorDataset(*torch.load(f'{{rank}}.pt', 'cpu'))\n{PLAIN}",
            epoch="",
        ),
        case("stream", "DDP302", loader=STREAM.format(""), epoch=""),
        case("stream-by-chance", loader=STREAM.format("if random.random() < 0.5: "), epoch=""),
        case("stream-by-rank", loader=STREAM.format("if int(line) % 2 == dist.get_rank(): "), epoch=""),
        case("stamped", "DDP349", setup=STAMP.format("%H%M%S"), after_epoch=SAVE, end=LOAD),
        case("stamped-with-the-day", setup=STAMP.format("%Y-%m-%d"), after_epoch=SAVE, end=LOAD),
        case("stamped-and-sent", setup=STAMP.format("%H%M%S") + SENT, after_epoch=SAVE, end=LOAD),
        case("stamped-and-never-read", setup=STAMP.format("%H%M%S"), after_epoch=SAVE),
    ],
)
def test_warnings(slots, expected):
    assert_warnings(slots, expected)
