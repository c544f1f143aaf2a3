"""A figure of the batch that reaches the loss by a side door is still the whole batch's."""

import pytest

from tests.rules.support import assert_rewritten, case

STEP = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
WHOLE = "DDP131"
LOSS = "mean_over_ranks("
CENTRE = "centre = torch.zeros(4).cuda()"
METER = "class Meter:\n    total = 1\n"


def weighed(name, setup, change, weight, *expected):
    """Each step ends with `change`, and its loss is multiplied by `weight`."""
    loss = f"loss = F.cross_entropy(out, y) * {weight}"
    return case(name, *expected, top="import collections, heapq, timm", setup=setup, update=STEP + change, loss=loss)


def centred(name, setup, change):
    return case(name, "DDP13", setup=f"{CENTRE}\n{setup}", forward=f"{change}\nout = model(x - centre)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        weighed("deque", "seen = collections.deque([1])", "seen.append(loss.item())", "max(seen)", LOSS),
        weighed("meter-of-a-library", "seen = timm.AverageMeter()", "seen.update(loss.item())", "seen.avg", LOSS),
        weighed("meter-that-is-only-printed", "seen = timm.AverageMeter()", "seen.update(loss.item())", "2", "!DDP13"),
        weighed("counter", "seen = collections.Counter()", "seen.update(y.tolist())", "seen[0]", WHOLE),
        weighed("heap", "seen = [0.0]", "heapq.heappush(seen, loss.item())", "seen[0]", LOSS),
        weighed("list-with-a-first-figure", "seen = [1.0]", "seen.append(loss.item())", "seen[-1]", LOSS),
        weighed("length-for-each-sample", "seen = []", "seen.extend(y.tolist())", "len(seen)", WHOLE),
        weighed("length-for-each-step", "seen = []", "seen.append(loss.item())", "len(seen)", "!" + WHOLE, "!" + LOSS),
        weighed("numpy", "seen = np.ones(4)", "np.add.at(seen, y.cpu().numpy(), 1)", "seen[0]", WHOLE),
        weighed("class-variable", METER, "Meter.total = loss.item()", "Meter.total", LOSS),
        weighed(
            "item-of-a-class",
            METER + "    def __setitem__(self, key, value):\n        self.total = value\nseen = Meter()",
            "seen['loss'] = loss.item()",
            "seen.total",
            LOSS,
        ),
        weighed(
            "property",
            METER + "    @property\n    def last(self):\n        return self.total\n"
            "    @last.setter\n    def last(self, value):\n        self.total = value\nseen = Meter()",
            "seen.last = loss.item()",
            "seen.total",
            LOSS,
        ),
        weighed("method-in-a-variable", "seen = [1.0]\nadd = seen.append", "add(loss.item())", "seen[-1]", LOSS),
        weighed(
            "method-named-at-run-time",
            METER + "    def add(self, value):\n        self.total += value\nseen = Meter()",
            "getattr(seen, sys.argv[1])(loss.item())",
            "seen.total",
            "DDP132",
        ),
        weighed(
            "own-setattr",
            "class Seen:\n    def __setattr__(self, name, new):\n        self.__dict__['last'] = new\nseen = Seen()",
            "seen.total = loss.item()",
            "seen.last",
            "DDP132",
        ),
        weighed(
            "sort-key",
            "seen, factors = {}, [1, 2]",
            "seen[factors[0]] = loss.item()\nfactors.sort(key=lambda each: seen.get(each, 0))",
            "factors[0]",
            "DDP132",
        ),
        weighed("exec", "factor = 1", "exec('factor = loss.item()')", "factor", "DDP132"),
        weighed("match", "factor = 1", "match loss.item():\n    case float(factor):\n        pass", "factor", "DDP13"),
        case(
            "singledispatch",
            "DDP13",
            top="from functools import singledispatch\n@singledispatch\ndef total(v):\n    return v.mean()\n"
            "@total.register(torch.Tensor)\ndef _(v):\n    return v.sum()",
            loss="loss = total(out)",
        ),
        case(
            "itemgetter",
            "!DDP13",
            top="from operator import itemgetter",
            loss="scores, labels = itemgetter('a', 'b')({'a': out, 'b': y})\nloss = F.cross_entropy(scores, labels)",
        ),
        case("running-statistics", WHOLE, setup="norm = nn.BatchNorm1d(4).cuda()", update=STEP + "norm(out.detach())"),
        case("library-statistics", "DDP13", top="import timm\nema = timm.create_model('a')", update=STEP + "ema(x)"),
        centred("out-argument", "", "torch.mean(x, 0, out=centre)"),
        centred("second-name", "alias = centre", "alias.add_(x.mean(0))"),
        centred("in-a-function", "def track(kept, x):\n    kept += x.mean(0)", "track(centre, x)"),
        case("gradient-of-the-output", "DDP132", forward="out = model(x)\nout.retain_grad()"),
        case("sum-or-mean", "DDP13", loss="loss = (torch.sum if sys.argv else torch.mean)(out)"),
        case("search-of-the-batch", "DDP13", forward="if 0 not in y:\n    continue\nout = model(x)"),
        case("key-of-the-batch", "!DDP13", forward="if 'mask' in x:\n    continue\nout = model(x)"),
        case(
            "error-that-ends-the-epoch",
            LOSS,
            top="def check(loss):\n    if loss < 1:\n        raise ValueError",
            update=STEP + "try:\n    check(loss)\nexcept ValueError:\n    break",
        ),
        case("error-that-ends-the-job", "!" + LOSS, update=STEP + "if loss > 9:\n    raise ValueError"),
        case(
            "named-tuple",
            "DistributedDataParallel(",
            "get_world_size()",
            top="import collections\nPair = collections.namedtuple('Pair', 'out, y')",
            loss="loss = F.cross_entropy(*Pair(y=y, out=out), reduction='sum')",
        ),
        case(
            "typed-named-tuple",
            "DistributedDataParallel(",
            top="import typing\nclass Pair(typing.NamedTuple):\n    out: object\n    y: object",
            forward="out, y = Pair(model(x), y)",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def test_a_meter_in_a_saved_row_is_averaged_there_and_not_at_each_update():
    meter = "class Meter:\n    avg = 0\n    def update(self, value):\n        self.avg = value / 2\nseen = Meter()"
    saved = "rows[epoch] = [epoch, seen.avg]\nnp.save('rows', rows)"
    slots = {"setup": f"{meter}\nrows = np.zeros((3, 2))", "update": STEP + "seen.update(loss.item())"}
    assert_rewritten({**slots, "after_epoch": saved}, ["[epoch, mean_over_ranks(seen.avg)]"])
