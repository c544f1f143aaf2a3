"""A loss that only some run turns into a sum is never taken for a mean, however Python says so."""

import pytest

from tests.rules.support import assert_rewritten, case

EACH = "each = F.cross_entropy(out, y, reduction='none')\n"
SETTINGS = "class Settings:\n    how = 'mean'\nsettings = Settings()\n"
REDUCE = "def reduce(each):\n    return each.mean()"
SCALED = "lambda each: function(each) * len(each)"
SUMMING = "class Summing:\n    def reduce(self, each):\n        return each.sum()\n"
MEAN_METHOD = "    def reduce(self, each):\n        return each.mean()\n"


def either(name, setup, how):
    """The reduction is known only at run time."""
    return case(name, "DDP131", setup=setup, loss=f"loss = F.cross_entropy(out, y, {how})")


def summed(name, top, loss):
    return case(name, "DDP13", top=top, loss=EACH + loss)


def decorated(name, top, decorator):
    return summed(name, f"import functools\n{top}\n@{decorator}\n{REDUCE}", "loss = reduce(each)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        either("loop-with-no-round", "how = 'sum'\nfor _ in sys.argv[1:]:\n    how = 'mean'", "reduction=how"),
        either(
            "try-that-is-cut-short",
            "how = 'sum'\ntry:\n    int(sys.argv[1])\n    how = 'mean'\nexcept ValueError:\n    pass",
            "reduction=how",
        ),
        either(
            "else-of-a-search",
            "for word in sys.argv:\n    if word:\n        how = 'sum'\n        break\nelse:\n    how = 'mean'",
            "reduction=how",
        ),
        either("optional-keyword", "given = {}\nif sys.argv[1:]:\n    given['reduction'] = 'sum'", "**given"),
        either("optional-keywords", "given = {'reduction': 'sum'} if sys.argv[1:] else {}", "**given"),
        either("removed-keyword", "given = {'reduction': 'sum'}\ndel given['reduction']", "**given"),
        either(
            "optional-attribute",
            f"{SETTINGS}if sys.argv[1:]:\n    settings.other = 'sum'",
            "reduction=getattr(settings, 'other', 'mean')",
        ),
        summed("copy-of-a-list", "", "a = [each.sum()]\nb = a.copy()\nb[0] = each.mean()\nloss = a[0]"),
        summed("copy-of-a-dict", "", "a = {0: each.sum()}\nb = a.copy()\nb[0] = each.mean()\nloss = a[0]"),
        summed(
            "deep-copy",
            "a = {0: {1: 'sum'}}\nb = copy.deepcopy(a)\nb[0][1] = 'mean'",
            "loss = F.cross_entropy(out, y, reduction=a[0][1])",
        ),
        summed(
            "early-return",
            "class Settings:\n    def __init__(self):\n        self.total = True\n        if sys.argv[1:]:\n"
            "            return\n        self.total = False\nsettings = Settings()",
            "loss = each.sum() if settings.total else each.mean()",
        ),
        summed("deleted-element", "", "a = [each.mean(), each.sum()]\ndel a[0]\nloss = a[0]"),
        decorated("instance", f"class Scaled:\n    def __call__(self, function):\n        return {SCALED}", "Scaled()"),
        decorated("partial", f"def scaled(function, by):\n    return {SCALED}", "functools.partial(scaled, by=1)"),
        decorated("optional", f"def scaled(function):\n    return function if sys.argv[1:] else {SCALED}", "scaled"),
        decorated(
            "class",
            "class Scaled:\n    def __init__(self, function):\n        self.function = function\n"
            "    def __call__(self, each):\n        return self.function(each) * len(each)",
            "Scaled",
        ),
        summed(
            "replaced-class",
            f"{SUMMING}def replace(cls):\n    return Summing\n@replace\nclass Loss:\n{MEAN_METHOD}",
            "loss = Loss().reduce(each)",
        ),
        summed(
            "factory-class",
            f"{SUMMING}class Loss:\n    def __new__(cls):\n        return Summing()\n{MEAN_METHOD}",
            "loss = Loss().reduce(each)",
        ),
        summed(
            "optional-method",
            f"{SUMMING}own = Summing()\nif sys.argv[1:]:\n    own.reduce = torch.mean",
            "loss = own.reduce(each)",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)
