"""What one step or epoch leaves behind, the next one reads. A loop's body is followed only once."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case

CENTRE = "out.detach().mean(0)"
ZEROS = "torch.zeros(4).cuda()"
TO_SUM = "criterion.reduction = 'sum'"
RECORD = "from collections import namedtuple\nRecord = namedtuple('Record', 'mean')\n"
HOLDER = "class Holder:\n    def __init__(self, centre=None):\n        self.given = centre\n"


def kept(name, setup, read, store, when="True", first=""):
    """The loss pulls each output towards the mean of the batch before."""
    loss = f"loss = F.cross_entropy(out, y)\nif {when}:\n    loss = loss + (out - {read}).pow(2).mean()\n{store}"
    return case(name, "DDP13", setup=setup, loss=f"{first}\n{loss}")


def stored(name, first, read, store):
    """By a function that has another name for the container."""
    setup = f"last = {first}\ndef put(holder, key, value):\n    {store}"
    return kept(name, setup, read, f"put(last, 'mean', {CENTRE})")


def switched(name, expected, **slots):
    return case(name, expected, top="criterion = nn.CrossEntropyLoss()", loss="loss = criterion(out, y)", **slots)


def counted(name, count):
    return case(name, "DDP13", loss=f"loss = F.cross_entropy(out, y)\ncount = 1\n{count}\nloss = loss * count")


def replaced(name, first, second):
    loss = "loss = criterion(out, y)"
    return case(name, "DDP132", setup=f"criterion = {first}", loss=loss, after_epoch=f"criterion = {second}")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        kept("variable-with-no-first-value", "", "last", f"last = {CENTRE}", when="epoch"),
        kept("data-of-a-tensor", f"last = {ZEROS}", "last.data", f"last = {CENTRE}"),
        kept("new-attribute", f"{HOLDER}last = Holder()", "last.mean", f"last.mean = {CENTRE}", when="epoch"),
        kept(
            "attribute-made-if-absent",
            f"{HOLDER}last = Holder()",
            "last.mean",
            f"last.mean = {CENTRE}",
            first=f"if not hasattr(last, 'mean'):\n    last.mean = {ZEROS}",
        ),
        kept("new-instance", f"{HOLDER}last = Holder(0)", "last.given", f"last = Holder({CENTRE})"),
        kept("new-tuple", "last = (0, 0)", "last[0]", f"last = ({CENTRE}, 1)"),
        kept("new-key", "last = {}", "last.get('mean', 0)", f"last['mean'] = {CENTRE}"),
        kept("key-in-a-variable", "key, last = 'mean', {'mean': 0}", "last[key]", f"last[key] = {CENTRE}"),
        kept("update", "last = {'mean': 0}", "last['mean']", f"last.update(mean={CENTRE})"),
        kept("empty-list", "last = []", "torch.stack(last).mean(0)", f"last.append({CENTRE})", when="last"),
        kept("element", f"last = [{ZEROS}]", "last[0]", f"last[0] = {CENTRE}"),
        kept("stack", f"last = [{ZEROS}]", "last.pop()", f"last.append({CENTRE})"),
        kept("walk", "last = []", "sum(each for each in last)", f"last.append({CENTRE})"),
        kept("slice", "last = [0]", "sum(last[-3:])", f"last.append({CENTRE})"),
        kept("copy", "last = [0]", "list(last)[-1]", f"last.append({CENTRE})"),
        kept("zip", "last = [0]", "sum(a * b for a, b in zip(last, [2]))", f"last[0] = {CENTRE}"),
        kept("values", "last = {'mean': 0}", "sum(last.values())", f"last['mean'] = {CENTRE}"),
        kept("values-of-new-keys", "last = {}", "sum(last.values())", f"last['mean'] = {CENTRE}"),
        kept("keywords", "last = {'mean': 0}", "(lambda mean: mean)(**last)", f"last['mean'] = {CENTRE}"),
        kept("instance-in-a-list", f"{HOLDER}last = [Holder(0)]", "last[-1].given", f"last.append(Holder({CENTRE}))"),
        kept("replaced-field", f"{RECORD}last = Record(0)", "last.mean", f"last = last._replace(mean={CENTRE})"),
        kept("assignment-expression", "last = 0", "last", f"print(last := {CENTRE})"),
        kept("vars", "last = argparse.Namespace(mean=0)", "last.mean", f"vars(last).update(mean={CENTRE})"),
        kept("globals", "last = 0", "last", f"globals()['last'] = {CENTRE}"),
        kept("reversed-at-times", "last = [0, 1]", "last[0]", "if loss.item() > 1:\n    last.reverse()"),
        case(
            "largest-of-a-list",
            "seen.append(mean_over_ranks(loss.item()))",
            "max(seen)",
            setup="seen = [1.0]",
            loss="loss = F.cross_entropy(out, y) / max(seen)\nseen.append(loss.item())",
        ),
        switched("at-the-end-of-an-epoch", "DDP132", after_epoch=TO_SUM),
        switched("by-an-option", "DDP132", setup=f"if sys.argv[1:]:\n    {TO_SUM}"),
        switched("for-good", "loss * get_world_size()", setup=TO_SUM),
        stored("appended-elsewhere", "[0]", "last[-1]", "holder.append(value)"),
        stored("assigned-elsewhere", "[0]", "last[0]", "holder[0] = value"),
        stored("key-assigned-elsewhere", "{'mean': 0}", "last['mean']", "holder[key] = value"),
        stored("key-added-elsewhere", "{}", "last.get('mean', 0)", "holder[key] = value"),
        stored("attribute-set-elsewhere", "argparse.Namespace(mean=0)", "last.mean", "setattr(holder, key, value)"),
        case(
            "figures-that-are-only-printed",
            "!_over_ranks",
            "!DDP132",
            setup="recent = []",
            loss="loss = F.cross_entropy(out, y)\nprint(*recent[-3:])\nrecent.append(loss.item())",
        ),
        counted("loop-over-samples", "for _ in y:\n    count += 1"),
        counted("loop-over-their-number", "for _ in range(len(y)):\n    count += 1"),
        counted("comprehension", "count = sum(1 for each in y if each)"),
        counted("while", "while count < loss.item():\n    count += 1"),
        counted("search", "for count in range(1, 9):\n    if count > loss.item():\n        break"),
        replaced("criterion", "nn.CrossEntropyLoss()", "nn.CrossEntropyLoss(reduction='sum')"),
        replaced("function", "F.cross_entropy", "lambda out, y: (out @ out.t()).mean()"),
        case(
            "steps-are-counted-alike",
            "!DDP13",
            setup="count = 1",
            loss="count += 1\nloss = F.cross_entropy(out, y) / count",
        ),
        case(
            "teacher-is-drawn-anew",
            "DDP132",
            setup="teacher = Net().cuda()",
            loss="loss = F.mse_loss(out, teacher(x).detach())",
            after_epoch="teacher = Net().cuda()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


def test_a_wrapper_that_replaces_the_trained_one_is_refused():
    assert_refused({"after_epoch": "model = nn.DataParallel(model.module)"}, ["DDP190"])
