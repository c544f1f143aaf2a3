"""The loss uses the spread of `z`, a part of the batch, however Python hands that on."""

import textwrap

import pytest

from tests.support import assert_sound, migrate

PROGRAM = """\
import dataclasses, functools, types, library, torch
from torch import nn
loader = torch.utils.data.DataLoader(torch.load('rows.pt'), 8, shuffle=True)
model = nn.DataParallel(nn.Linear(4, 4).cuda())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def second(x, y=None):
    return y
{top}
for batch in loader:
    x, y = batch[0], batch[1]
{step}
    opt.zero_grad()
    (model(x) * z.std()).mean().backward()
    opt.step()
"""
HOLDER = "class Holder({}):\n    def last(self):\n        return self.y\nholder = Holder()"
BY_NAME = "for name, part in batch.items():\n    setattr(holder, name, part)\nz = holder.y"
PROPERTY = "class Base:\n    @property\n    def last(self):\n        return self.y\n"
FIELDS, LAST = "@dataclasses.dataclass\nclass Batch:\n", "    y: object = None"
WAYS = {
    "star": ("def both(x, y):\n    return y", "z = both(*batch)"),
    "star-with-a-default": ("", "z = second(*batch)"),
    "star-of-a-list": ("", "z = second(*[part.cuda() for part in batch])"),
    "star-before-another": ("def three(x, y, scale):\n    return y", "z = three(*batch, 2)"),
    "star-before-a-keyword": ("def three(x, y, scale):\n    return y", "z = three(*batch, scale=2)"),
    "star-handed-on": ("def timed(function, *args):\n    return function(*args)", "z = timed(second, *batch)"),
    "star-into-fields": ("@dataclasses.dataclass\nclass Batch:\n    x: object\n    y: object", "z = Batch(*batch).y"),
    "two-double-stars": ("", "z = second(**batch, **library.more)"),
    "set-by-name": (HOLDER.format(""), BY_NAME),
    "set-by-name-on-a-module": (HOLDER.format("nn.Module"), BY_NAME),
    "set-by-name-on-a-namespace": ("holder = types.SimpleNamespace()", BY_NAME),
    "dict-subclass": (HOLDER.format("dict"), "z = Holder(batch)['y']"),
    "dict-subclass-by-attribute": (HOLDER.format("dict"), "z = Holder(batch).y"),
    "list-subclass": (HOLDER.format("list"), "z = Holder(batch)[1]"),
    "inherited-append": (
        "class Kept(list):\n    def keep(self, part):\n        super().append(part)\nkept = Kept()",
        "kept.keep(y)\nz = kept[-1]",
    ),
    "library-base": (HOLDER.format("library.Batch"), "z = Holder(y).labels"),
    "library-base-method": (HOLDER.format("library.Batch"), "holder.y = y\nz = holder.labels()"),
    "library-object": ("bag = library.Bag()", "bag.y = y\nz = library.labels(bag)"),
    "item-read-as-attribute": ("bag = library.Bag()", "bag['y'] = y\nz = bag.y"),
    "attribute-read-as-item": ("bag = library.Bag()", "bag.y = y\nz = bag['y']"),
    "item-by-any-key": ("bag = library.Bag()", "bag['y'] = y\nz = bag[library.key]"),
    "attrs": ("import attr\n@attr.s\nclass Batch:\n    y = attr.ib()", "z = Batch(y).y"),
    "class-variable": (
        f"import typing\n{FIELDS}    n: typing.ClassVar[int] = 1\n{LAST}",
        "z = Batch(y).y",
    ),
    "field-that-is-no-argument": (f"{FIELDS}    n: int = dataclasses.field(init=False)\n{LAST}", "z = Batch(y).y"),
    "fields-over-a-constructor": (
        "class Base:\n    def __init__(self):\n        pass\n" + FIELDS.replace(":", "(Base):") + LAST,
        "z = Batch(y).y",
    ),
    "descriptor": (
        "class Last:\n    def __get__(self, it, kind):\n        return it.y\nclass Holder:\n    last = Last()",
        "holder = Holder()\nholder.y = y\nz = holder.last",
    ),
    "default-of-next": ("", "z = next(iter(library.extra), y)"),
    "default-of-getattr": ("", "z = getattr(library, 'labels', y)"),
    "cached-function": (
        f"{HOLDER.format('')}\n@functools.lru_cache()\ndef it():\n    return Holder()",
        "it().y = y\nz = it().y",
    ),
    "cached-property": (
        "class Holder:\n    @functools.cached_property\n    def kept(self):\n        return []\nholder = Holder()",
        "holder.kept.append(y)\nz = holder.kept[-1]",
    ),
    "singleton": (
        "class One:\n    it = None\n    def __new__(cls):\n        cls.it = cls.it or super().__new__(cls)\n"
        "        return cls.it",
        "One().y = y\nz = One().y",
    ),
    "closure-in-a-library": ("", "def work():\n    return y\nz = library.retry(work)"),
    "method-in-a-library": (HOLDER.format(""), "holder.y = y\nz = library.retry(holder.last)"),
    "partial-in-a-library": ("", "z = library.retry(functools.partial(second, 1, y))"),
    "method-type": (HOLDER.format(""), "holder.y = y\nz = types.MethodType(Holder.last, holder)()"),
    "property-call": ("class Holder:\n    last = property(lambda self: self.y)", "a = Holder()\na.y = y\nz = a.last"),
    "inherited-property": (
        f"{PROPERTY}class Holder(Base):\n    @property\n    def last(self):\n        return super().last",
        "holder = Holder()\nholder.y = y\nz = holder.last",
    ),
}


@pytest.mark.parametrize(("top", "step"), WAYS.values(), ids=WAYS)
def test_the_whole_batch_is_used(top, step):
    outcome = migrate(PROGRAM.format(top=top, step=textwrap.indent(step, "    ")))
    assert "gather_" in outcome.code() or "DDP132" in outcome.codes
    assert_sound(outcome)


def test_a_star_leaves_the_arguments_around_it_in_their_places():
    top = "def scale(model, x, y, factor):\n    return factor"
    outcome = migrate(PROGRAM.format(top=top, step="    z = scale(model, *batch, torch.ones(4))"))
    assert outcome.status == "migrated"
    assert not outcome.codes & {"DDP131", "DDP132"}
