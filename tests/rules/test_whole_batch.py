import pytest

from codemods.helpers import catalogue
from tests.properties.programs import Recipe
from tests.properties.shapes import LOSSES
from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

COLLECTIVES = ("!over_ranks", "!gather_", "!whole_batch", "!WholeBatch", "!get_world_size")
TOTAL = {"setup": "total = 0", "update": "opt.zero_grad()\nloss.backward()\nopt.step()\ntotal += loss.item()"}
PAIRS = "loss = (out @ out.t()).logsumexp(1).mean()"
CONTRAST = "def contrast(a, b):\n    return (a @ b.t()).logsumexp(1).mean()\n"
COUNTS = {
    "setup": "hits = 0\nmisses = 0",
    "loss": "loss = out.mean()\nhits += out.sum().item()\nmisses += x.sum().item()",
}
MEANS_OF_SAMPLES = {"mean", "sum-by-size", "batchmean", "focal", "row-norm"}
MOVE_ALL = """\
def move_all(batch):
    if isinstance(batch, (list, tuple)):
        return [move_all(each) for each in batch]
    if isinstance(batch, dict):
        return {key: move_all(each) for key, each in batch.items()}
    return batch.cuda()
"""


def scorer(last):
    top = f"class Scorer(Net):\n    def forward(self, x):\n        return self.head(self.body(x)){last}"
    return {"top": top, "model": "model = nn.DataParallel(Scorer().cuda())"}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_plain_mean_over_samples_is_left_as_it_is(name):
    outcome = migrate(Recipe(loss=name).files())
    assert outcome.status == "migrated"
    assert outcome.codes.isdisjoint({"DDP130", "DDP131", "DDP132"}) == (name in MEANS_OF_SAMPLES)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("a-dataset-named-with-100", *COLLECTIVES, top="print('CIFAR-100')"),
        case(
            "first-outputs-of-an-unseen-model",
            *COLLECTIVES,
            model="import zoo\nmodel = nn.DataParallel(zoo.build().cuda())",
            loss="loss, logits = out[:2]\nloss = loss.mean()",
        ),
        case(
            "progress-bar-is-not-gathered",
            "DDP131",
            "!(bar)",
            top="from tqdm import tqdm",
            setup="bar = tqdm(loader)",
            walk="bar",
            loss="pairs = out @ out.t()\nloss = pairs.logsumexp(1).mean()\nbar.set_postfix(loss=1)",
        ),
        case("printed-total", *COLLECTIVES, after_epoch="print(total / len(loader))", **TOTAL),
        case("penalty-on-weights", *COLLECTIVES, loss="loss = out.mean() + model.module.head.weight.norm()"),
        case("mean-of-replica-losses", *COLLECTIVES, forward="out = model(x)", loss="loss = out.mean()"),
        case("sum", "(loss * get_world_size()).backward()", loss="loss = F.mse_loss(out, x, reduction='sum')"),
        case("old-sum", "(loss * get_world_size()).backward()", loss="loss = F.mse_loss(out, x, size_average=False)"),
        case("mask", "sum_over_ranks((x > 0).sum())", loss="loss = (out * (x > 0)).sum() / (x > 0).sum()"),
        case(
            "weights",
            "whole_batch_class_loss(F.cross_entropy,",
            loss="loss = F.cross_entropy(out, y, weight=torch.rand(4))",
        ),
        case("columns-by-the-batch", "DDP131", loss="loss = out.index_select(1, y).mean()"),
        case("as-many-classes-as-the-batch-has", "DDP131", loss="loss = (out[:, :1] * F.one_hot(y)).mean()"),
        case("field-called-device", "DDP130", loss="loss = out.mean() / x['device'].sum()"),
        case(
            "output-that-may-be-a-tuple",
            *COLLECTIVES,
            loss="loss = sum([each.mean() for each in out]) if isinstance(out, tuple) else out.mean()",
        ),
        case("nested-batch", *COLLECTIVES, top=MOVE_ALL, forward="out = model(move_all(x)['image'])"),
        case(
            "nested-batch-that-is-mixed",
            "DDP132",
            top=MOVE_ALL.replace("cuda()", "flip(0)"),
            forward="out = model(move_all(x))",
        ),
        *(
            case(f"one-score-by-{name}", "DDP131", **scorer(last), loss="loss = out.softmax(-1).pow(2).mean()")
            for name, last in {"sum": ".sum(1)", "index": "[:, 0].sigmoid()", "reshape": ".reshape(-1)"}.items()
        ),
        case("last-two-axes", *COLLECTIVES, loss="loss = out.pow(2).sum((-2, -1)).sqrt().mean()"),
        case("inner-axis", *COLLECTIVES, loss="loss = out.view(-1, 2, 2).softmax(-2).pow(2).mean()"),
        case("own-maximum", *COLLECTIVES, loss="loss = (out - out.max(1, keepdim=True)[0]).exp().mean()"),
        case(
            "asserted-size", "assert x.size(0) * get_world_size() == 8", forward="assert x.size(0) == 8\nout = model(x)"
        ),
        case("asserted-shape", "== (per_rank(8), 4)", forward="assert x.shape == (8, 4)\nout = model(x)"),
        case("other-assertions", *COLLECTIVES, forward="out = model(x)\nassert len(x) == len(y) and out.mean() < 9"),
        case("several-scores", *COLLECTIVES, **scorer("[:, 1:]"), loss="loss = out.softmax(-1).pow(2).mean()"),
        case(
            "step-behind-and",
            "mean_over_ranks(",
            update="loss.backward()\nloss.item() > 1 and opt.step()\nopt.zero_grad()",
        ),
        case("pairs", "DDP131", "gather_equal(", "!gather_batch", loss=PAIRS),
        case(
            "batch-size-in-a-shape",
            "per_rank(size)",
            "!randn(size",
            top="size = 8",
            loader="loader = DataLoader(data, batch_size=size, shuffle=True)",
            loss="loss = F.mse_loss(out, torch.randn(size, 4))",
        ),
        case("mixup", "DDP132", "WholeBatches(loader)", forward="out = model(x + x[torch.randperm(len(x))])"),
        case(
            "plateau",
            "plateau.step(mean_over_ranks(total))",
            optimizer="opt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
            "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)",
            after_epoch="plateau.step(total)",
            **TOTAL,
        ),
        case("early-stop", "mean_over_ranks(total) < 1", after_epoch="if total < 1:\n    break", **TOTAL),
        case("skip", "DDP130", loss="loss = F.cross_entropy(out, y)\nif loss.item() > 9:\n    continue"),
        case(
            "time-limit",
            "DDP133",
            "if decided_by_rank_zero(time.time()",
            setup="start = time.time()",
            after_epoch="if time.time() - start > 3600:\n    break",
        ),
        case(
            "count-over-the-dataset-length",
            "sum_over_ranks(hits)",
            setup="hits = 0",
            loss="loss = F.cross_entropy(out, y)\nhits += (out.argmax(1) == y).sum().item()",
            end="torch.save({'accuracy': hits / len(data)}, 'result.pt')",
        ),
        case(
            "totals-share-an-exchange",
            "all_hits, all_misses = gather_totals(hits, misses)\na = all_hits / len(data)\nb = all_misses / len(data)",
            end="a = hits / len(data)\nb = misses / len(data)\ntorch.save([a, b], 'result.pt')",
            **COUNTS,
        ),
        case(
            "a-total-that-changes-in-between",
            "!gather_totals",
            end="a = hits / len(data)\nmisses *= 2\nb = misses / len(data)\ntorch.save([a, b], 'result.pt')",
            **COUNTS,
        ),
        case(
            "sampler-weights-follow-the-losses",
            "DDP13",
            loader="hard = torch.utils.data.WeightedRandomSampler(torch.ones(32), 32)\n"
            "loader = DataLoader(data, 8, sampler=hard)",
            loss="loss = out.mean()\nhard.weights[y.cpu()] = out[:, 0].detach().abs().cpu()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def model_that_returns(expression):
    return {
        "top": f"{CONTRAST}class Odd(Net):\n    def forward(self, x):\n        h = self.head(self.body(x))\n"
        f"        return {expression}",
        "model": "model = nn.DataParallel(Odd().cuda())",
        "loss": "loss = contrast(out, out)",
    }


CHEAP, GENERAL = ("gather_equal(", "!gather_batch"), ("gather_batch(", "!gather_equal")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("one-exchange", "contrast(*gather_equal(out, x))"),
        case("scaled-beside-a-term-of-its-own", *CHEAP, loss="loss = (contrast(out, x) + F.mse_loss(out, x)) / 2"),
        case("last-batch-dropped", *CHEAP, "shard(", loader="loader = DataLoader(data, 8, True, drop_last=True)"),
        case("reshaped", *CHEAP, **model_that_returns("F.normalize(h.view(h.size(0), -1)[:, :2], dim=1)")),
        case("uneven-last-batch", *GENERAL, "shard(", loader="loader = DataLoader(data, 8, True)"),
        case("used-by-each-sample", *GENERAL, loss="loss = F.mse_loss(out * contrast(out, x), x)"),
        case("times-a-weight-of-the-rank", "!gather_equal", loss="loss = (contrast(out, x) * x).mean()"),
        case("after-a-sum-with-samples", *GENERAL, loss="loss = (contrast(out, x) + out).exp().mean()"),
        case("unseen-loss", *GENERAL, top="from lib import contrast"),
        case("rows-found-in-the-model", *GENERAL, **model_that_returns("h[h[:, 0].nonzero()[:, 0]]")),
        case("rows-counted-in-the-model", *GENERAL, **model_that_returns("h[: (x > 0).sum()]")),
        case("rows-drawn-in-the-model", *GENERAL, **model_that_returns("h[: random.randint(1, 4)]")),
        case("rows-by-a-branch", *GENERAL, **model_that_returns("h[:1] if x.sum() > 0 else h")),
    ],
)
def test_a_gather_exchanges_shapes_and_gradients_unless_they_are_sure_to_be_equal(slots, expected):
    assert_rewritten({"top": CONTRAST, "loss": "loss = contrast(out, x)", **slots}, expected)


def test_a_decision_is_shared_once_in_a_program_that_keeps_its_data_parallel():
    test = "if decided_by_rank_zero(time.time() > 9):\n    break"
    outcome = migrate(script(top=catalogue()["decided_by_rank_zero"].code, after_epoch=test))
    assert outcome.status == "migrated"
    assert "DDP133" not in outcome.codes


PICKED = "out.log_softmax(1).gather(1, y.view(-1, 1))"


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (f"({PICKED} * weights[y]).mean()", "DDP131"),
        (f"({PICKED} * (y > 0).float()).mean()", "DDP131"),
        (f"({PICKED}.view(-1) * weights[y]).mean()", "!DDP13"),
        (f"({PICKED} * weights[y].unsqueeze(1)).mean()", "!DDP13"),
        ("F.cross_entropy(out, y) + out[y].mean()", "DDP131"),
        ("out[y.long()].mean()", "DDP131"),
        ("out[y > 0].mean()", "!DDP131"),
        ("(weights.unsqueeze(1) - out[:, 0]).amin(1).mean()", "DDP131"),
        ("(out - weights[None, :]).pow(2).mean()", "!DDP13"),
        ("(out * y.softmax(-1)).mean()", "DDP138"),
        ("(out * (y - y.mean(dim=-1))).mean()", "DDP138"),
        ("(out.sum(1, keepdim=True) * y).mean()", "DDP138"),
        ("(out * x.softmax(-1)).mean()", "!DDP138"),
        ("(out * (y / y.sum(1, keepdim=True))).mean()", "!DDP138"),
        ("(out * y.softmax(-1) * y[:, 1:]).mean()", "!DDP138"),
    ],
)
def test_a_field_of_the_batch_has_the_shape_that_its_use_shows_or_gets_a_note(loss, expected):
    assert_rewritten({"top": "weights = torch.ones(4)", "loss": f"loss = {loss}"}, [expected])


EXTRA = "class Told(Net):\n    def forward(self, x, told):\n        return self.head(self.body(x))\n"
HOLDER = "class Holder:\n    def __init__(self, y):\n        self.y = y"


@pytest.mark.parametrize(
    ("given", "expected"),
    [("y.tolist()", "DDP132"), ("[y.cpu().numpy()]", "DDP132"), ("Holder(y)", "DDP132"), ("{'y': y}", "!DDP132")],
)
def test_a_model_still_gets_whole_what_data_parallel_did_not_split(given, expected):
    slots = {"top": EXTRA + HOLDER, "model": "model = nn.DataParallel(Told().cuda())"}
    assert_rewritten({**slots, "forward": f"out = model(x, {given})"}, [expected])


@pytest.mark.parametrize(("size", "expected"), [(8, "gather_stacked("), (4, "DDP132")])
def test_joined_batches_are_taken_apart_only_if_they_are_equally_long(size, expected):
    slots = {"setup": f"other = DataLoader(data, batch_size={size})", "walk": "loader"}
    slots["forward"] = "out = model(torch.cat([x, next(iter(other))[0]]))"
    assert_rewritten({**slots, "loss": "loss = (out @ out.t()).mean()"}, [expected])


def test_a_slice_of_a_table_for_each_step_is_as_long_as_the_whole_batch():
    slots = {"setup": "table = torch.ones(32, 4)", "loss": "loss = F.mse_loss(out, table[epoch * 8 : epoch * 8 + 8])"}
    assert_rewritten(slots, ["DDP131"])


@pytest.mark.parametrize(("check", "is_shared"), [("y.ne(0).sum() > 0", True), ("len(y) > 0", False)])
def test_an_assertion_that_a_part_of_the_batch_may_fail(check, is_shared):
    slots = {"loss": f"assert {check}\nloss = F.cross_entropy(out, y)"}
    assert_rewritten(slots, ["!" * (not is_shared) + "assert sum_over_ranks("])


TWO, THREE, TABLE = "torch.cat([out, out * 2])", "torch.cat([out, out * 2, out * 3])", "out.view(len(x), 4)"


@pytest.mark.parametrize(
    ("part", "is_alike_on_each_rank"),
    [
        (f"{TWO}.chunk(2)[1]", True),
        (f"{TWO}.split(len(x))[1]", True),
        (f"{TWO}[len(x) :]", True),
        (f"{THREE}[len(x) :].chunk(2)[0]", True),
        (f"(lambda both: both[: len(both) // 2])({TWO})", True),
        ("torch.stack([out.sum(1), x.sum(1)], -1).sum(1)", True),
        ("out / x.size(-1)", True),
        (f"{THREE}.chunk(2)[0]", False),
        (f"{TWO}.split(len(x) // 2)[1]", False),
        (f"{TWO}[len(x) // 2 :]", False),
        (f"{TWO}[:: len(x)]", False),
        ("torch.cat([out.sum(1), x.sum(1)], -1)[:, None].sum(1)", False),
        (f"{TABLE}[..., :2, :]", False),
        ("out.sum(1)[..., :2]", False),
        (f"{TABLE}.unsqueeze(-3).sum(1)", False),
        (f"out / {TABLE}.size(-2)", False),
        ("out / x.shape[::-1][1]", False),
        ("out / y.size(-1)", False),
        ("out.unfold(0, 2, 1)", False),
        ("out.unfold(1, 2, 1)", True),
        ("out / y.shape[-1]", False),
    ],
)
def test_cuts_and_negative_axes_that_may_cross_samples(part, is_alike_on_each_rank):
    outcome = migrate(script(loss=f"loss = F.cross_entropy(out, y) + ({part}).pow(2).mean()"))
    assert outcome.status == "migrated"
    assert any(code.startswith("DDP13") for code in outcome.codes) != is_alike_on_each_rank


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        ("len(x) // 3", "len(x) * get_world_size() // 3"),
        ("int(len(x) * 0.7)", "int(len(x) * 0.7 * get_world_size())"),
        ("1 + bool((y > 0).sum())", "bool(sum_over_ranks((y > 0).sum()))"),
        ("int((y > 0).sum() * 0.7)", "int(sum_over_ranks((y > 0).sum() * 0.7))"),
    ],
)
def test_a_count_is_rounded_for_the_whole_batch(count, expected):
    assert_rewritten({"loss": f"loss = out.pow(2).sum() / ({count})"}, [expected])
