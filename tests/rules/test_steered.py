"""A test of one rank's samples steers more than the variables that are assigned under it."""

import pytest

from tests.rules.support import assert_rewritten, case

LOSS, EXTRA, SOME = "F.cross_entropy(out, y)", "out.pow(2).mean()", "(y == 0).any()"
GATHERED, PLAIN = "DDP131", "!DDP13"
METER = "class Meter:\n    def {}(self, *name):\n        return self.last\nmeter = Meter()"


def loss(name, text, *expected, **slots):
    return case(name, *expected, loss=text, **slots)


def optional_term(name, test, *expected):
    return loss(name, f"terms = [{LOSS}]\nif {test}:\n    terms.append({EXTRA})\nloss = sum(terms)", *expected)


def metered(method, reading):
    slots = {"top": METER.format(method), "after_epoch": f"opt.param_groups[0]['lr'] = {reading}"}
    return loss(method, f"loss = {LOSS}\nmeter.last = loss.item()", "DDP132", **slots)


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
