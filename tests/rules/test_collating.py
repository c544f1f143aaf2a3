"""Only a collate function that treats each sample alone may be given one rank's samples."""

import textwrap

import pytest

from tests.rules.support import assert_rewritten, script
from tests.support import migrate

STACKED = "x, y = torch.utils.data.default_collate(batch)\n"
COLUMNS = "x, y = zip(*batch)\nx, y = {}, torch.stack(y)"
LISTED = "\nx, y = torch.stack([a for a, _ in batch]), torch.stack([b for _, b in batch])"


def collating(body):
    function = f"def join(batch):\n{textwrap.indent(body, '    ')}\n    return x, y"
    return {"top": f"import zoo\n{function}", "loader": "loader = DataLoader(data, 8, True, collate_fn=join)"}


@pytest.mark.parametrize(
    "body",
    [
        f"{STACKED}x = x.view(-1, 2, 2).permute(0, 2, 1).flatten(1).float() / 255",
        f"batch = [(zoo.prepare(a), b) for a, b in batch]{LISTED}",
        f"batch = [(batch[at][0] * 2, batch[at][1]) for at in range(len(batch))]{LISTED}",
        "assert isinstance(batch[0], tuple) and len(batch) > 0\nx, y = map(torch.stack, zip(*batch))",
        "x, y = torch.empty(len(batch), 4), torch.empty(len(batch))\n"
        "for at, b in enumerate(batch):\n    x[at], y[at] = b",
        COLUMNS.format("torch.stack(x).to(x[0].dtype) / 255"),
        "x, y = {key: torch.stack([each[key] for each in batch]) for key in batch[0]}.values()",
    ],
)
def test_each_sample_alone(body):
    assert_rewritten(collating(body), ["!DDP132"])


@pytest.mark.parametrize(
    "body",
    [
        f"{STACKED}x, y = zoo.mixup(x, y)",
        f"{STACKED}y = torch.unique(y, return_inverse=True)[1]",
        f"{STACKED}x = x / len(batch)",
        f"{STACKED}x[0] = 0",
        f"{STACKED}x, y = x[y > 0], y[y > 0]",
        f"{STACKED}x, y = x.repeat(2, 1), y.repeat(2)",
        f"batch = [(a + c, b) for a, b in batch for c, _ in batch]{LISTED}",
        f"batch = [(a + batch[at - 1][0], b) for at, (a, b) in enumerate(batch)]{LISTED}",
        f"last = 0\nfor at, (a, b) in enumerate(batch):\n    batch[at] = a + last, b\n    last = a{LISTED}",
        f"batch.pop(){LISTED}",
        f"{STACKED}x = x - x[0]",
        COLUMNS.format("torch.stack(x) / len(y)"),
        COLUMNS.format("torch.stack(x[::-1])"),
        COLUMNS.format("torch.stack([each - x[0] for each in x])"),
        COLUMNS.format("torch.stack([each * at for at, each in enumerate(x)])"),
        "first = [a for a, _ in batch][0]\n" + COLUMNS.format("torch.stack(x) - first"),
    ],
)
def test_anything_else_takes_the_whole_batch(body):
    assert_rewritten(collating(body), ["DDP132"])


STREAM = "class Stream(torch.utils.data.IterableDataset):\n    def __iter__(self):\n        {}\n        yield from data"
STREAMED = "loader = DataLoader(Stream(), 8, worker_init_fn=lambda _: {})"
MIXED = STACKED + "x = x + x[{}.permutation(len(x))]"


@pytest.mark.parametrize(
    ("slots", "is_reported"),
    [
        (collating(MIXED.format("np.random.default_rng()")), True),
        (collating(MIXED.format("np.random")), False),
        ({"top": STREAM.format("random.seed(time.time())"), "loader": STREAMED.format(0)}, True),
        ({"top": STREAM.format("pass"), "loader": STREAMED.format("np.random.seed(None)")}, True),
        ({"top": STREAM.format("pass"), "loader": STREAMED.format("np.random.seed(torch.initial_seed() % 9)")}, False),
        ({"loader": STREAMED.format("np.random.seed()").replace("Stream()", "data")}, False),
    ],
)
def test_a_fresh_seed_where_all_ranks_make_one_batch(slots, is_reported):
    left = [each.code for each in migrate(script(**slots)).findings if each.severity == "warning" and not each.fixed]
    assert ("DDP150" in left) == is_reported
