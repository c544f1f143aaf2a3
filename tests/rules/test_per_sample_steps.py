"""Usual ways to move or prepare a batch that keep its samples apart, beside ones that look alike and do not."""

import textwrap

import pytest

from tests.rules.support import script
from tests.support import assert_sound, migrate

TOP = """\
import einops
from collections.abc import Mapping, Sequence
from torchvision import transforms as T
class Records(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return {"x": data[index][0], "y": data[index][1]}
"""
PAIR, RECORD = "x, y = to(batch)", "\nx, y = batch['x'], batch['y']"


def moving(test, rebuilt="[to(each) for each in value]", leaf="value.cuda()"):
    return f"def to(value):\n    if {test}:\n        return {rebuilt}\n    return {leaf}"


def by_key(stored, keys="batch.keys()"):
    return f"for key in {keys}:\n    batch[key] = {stored}{RECORD}"


def prepared(code):
    return f"x, y = batch\nx = {code}"


APART = {
    "keys": ("", by_key("batch[key].cuda()")),
    "listed-keys": ("", by_key("batch[key].cuda()", "list(batch.keys())")),
    "union": (moving("isinstance(value, tuple | list)"), PAIR),
    "type-in": (moving("type(value) in (tuple, list)"), PAIR),
    "type-equal": (moving("type(value) == list"), PAIR),
    "own-sequence": (moving("isinstance(value, Sequence)", "type(value)(to(each) for each in value)"), PAIR),
    "own-mapping": (
        moving("isinstance(value, Mapping)", "type(value)({key: to(each) for key, each in value.items()})"),
        f"batch = to(batch){RECORD}",
    ),
    "normalize": ("plain = T.Normalize([0.5], [0.5])", prepared("plain(x)")),
    "compose": ("plain = T.Compose([T.Resize(16), T.CenterCrop(12)])", prepared("plain(x)")),
    "functional": ("", prepared("T.functional.resize(T.functional.hflip(x), 16)")),
    "rearrange": ("", prepared("einops.rearrange(x, 'b (t c) -> b c t', t=2)")),
    "reduce": ("", prepared("einops.reduce(x, 'b t c -> b c', 'mean')")),
    "repeat": ("", prepared("einops.repeat(x, 'b c -> b c n', n=3)")),
}
TOGETHER = {
    "keys-flipped": ("", by_key("batch[key].flip(0)")),
    "keys-transposed": ("", by_key("batch[key].t()")),
    "items-transposed": ("", f"for key, each in batch.items():\n    batch[key] = each.t(){RECORD}"),
    "leaf-flipped": (moving("type(value) in (tuple, list)", leaf="value.flip(0)"), PAIR),
    "one-draw": ("crop = T.RandomCrop(12)", prepared("crop(x)")),
    "one-draw-among-others": ("crop = T.Compose([T.Resize(16), T.RandomCrop(12)])", prepared("crop(x)")),
    "own-statistics": ("", prepared("T.functional.normalize(x, x.amin(0), x.amax(0))")),
    "axis-moved": ("", prepared("einops.rearrange(x, 'b t c -> t b c')")),
    "axis-split": ("", prepared("einops.rearrange(x, '(b n) c -> b (n c)', n=2)")),
    "axis-sized": ("", prepared("einops.rearrange(x, 'b t c -> b c t', b=8)")),
    "axis-reduced": ("", prepared("x - einops.reduce(x, 'b c -> c', 'max')")),
    "all-pairs": ("", prepared("x - einops.rearrange(x, 'b c -> b 1 c')")),
    "unknown-pattern": ("", prepared("einops.rearrange(x, sys.argv[1])")),
}


def migrated(top, step):
    dataset = "Records()" if RECORD in step else "data"
    source = script(top=TOP + top, loader=f"loader = DataLoader({dataset}, batch_size=8, shuffle=True)")
    loop = "for x, y in loader:\n        x, y = x.cuda(), y.cuda()"
    outcome = migrate(source.replace(loop, f"for batch in loader:\n{textwrap.indent(step, ' ' * 8)}"))
    assert outcome.status == "migrated"
    assert_sound(outcome)
    return outcome


@pytest.mark.parametrize(("top", "step"), APART.values(), ids=APART)
def test_each_rank_keeps_to_its_own_samples(top, step):
    assert not migrated(top, step).codes & {"DDP131", "DDP132"}


@pytest.mark.parametrize(("top", "step"), TOGETHER.values(), ids=TOGETHER)
def test_the_whole_batch_is_used(top, step):
    assert "DDP132" in migrated(top, step).codes


def test_a_dict_that_is_rebuilt_from_pairs_is_not_taken_for_a_list():
    top = moving("isinstance(value, dict)", "type(value)((key, each) for key, each in value.items())", "value")
    end = "if not to(json.load(sys.stdin))['quiet']:\n    torch.save(1, 'one.pt')"
    assert "is_main_process()" in migrate(script(top=top, end=end)).code()
