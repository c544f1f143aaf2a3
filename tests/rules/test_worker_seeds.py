"""A script's own seeds for its loader workers, which every rank numbers from 0."""

import pytest

from tests.rules.support import script
from tests.rules.test_distributed import distributed
from tests.support import migrate
from tests.two_branches import loader, two_branches

CODE = """
import functools, os, random, time
import numpy as np
class Noisy(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.ones(4) * random.random(), 1
def seed_all(settings):
    random.seed(settings.seed)
    torch.backends.cudnn.deterministic = True
def by_number(number, offset=0):
    np.random.seed(7 + number + offset)
def recipe(number):
    seed = torch.initial_seed() % 2**32
    random.seed(seed)
settings = argparse.ArgumentParser().parse_args()
ranked = argparse.ArgumentParser().parse_args()
rank = ranked.rank = int(os.environ.get("RANK", 0))
def seeded(number):
    generator = torch.Generator()
    generator.manual_seed(number)
    return generator
"""
ALIKE = [
    "worker_init_fn=by_number",
    "worker_init_fn=np.random.seed",
    "worker_init_fn=lambda number: random.seed(ranked.seed + number)",
    "worker_init_fn=lambda _: seed_all(settings)",
    "worker_init_fn=functools.partial(by_number, offset=settings.seed)",
    "worker_init_fn=recipe, generator=seeded(0)",
    "generator=torch.Generator().manual_seed(settings.seed)",
    "generator=torch.Generator()",
]
APART = [
    "worker_init_fn=recipe",
    "worker_init_fn=None",
    "worker_init_fn=lambda _: np.random.seed()",
    "worker_init_fn=lambda number: random.seed(time.time() + number)",
    "worker_init_fn=lambda number: random.seed(8 * rank + number)",
    "worker_init_fn=lambda number: random.seed(8 * ranked.rank + number)",
    "worker_init_fn=lambda number: random.seed(8 * torch.distributed.get_rank() + number)",
    "worker_init_fn=lambda _: seed_all(ranked)",
    "worker_init_fn=functools.partial(by_number, offset=8 * rank)",
    "worker_init_fn=recipe, generator=seeded(rank)",
    "worker_init_fn=lambda number: random.seed(8 * rank + number), generator=seeded(0)",
    "generator=seeded(int(time.time()))",
]
ROWS = [*((each, True) for each in ALIKE), *((each, False) for each in APART)]


def warned(source):
    return [each.code for each in migrate(source).findings if "its workers" in each.message]


def on_ranks(options, data="Noisy()"):
    made = f"sampler = DistributedSampler({data})\nloader = DataLoader({data}, 8, sampler=sampler, {options})"
    return distributed(top=CODE, loader=made)


@pytest.mark.parametrize(("options", "is_alike"), ROWS)
def test_in_a_script_that_uses_ddp(options, is_alike):
    assert warned(on_ranks(f"num_workers=2, {options}")) == ["DDP306"] * is_alike


@pytest.mark.parametrize(("options", "is_alike"), [ROWS[0], ROWS[-1]])
def test_in_the_ddp_branch_of_a_script(options, is_alike):
    made = loader().replace("sampler=sampler", f"sampler=sampler, num_workers=2, {options}")
    assert warned(two_branches(loader=f"{CODE}train_set = Noisy()\n{made}")) == ["DDP151"] * is_alike


@pytest.mark.parametrize(("options", "data"), [("num_workers=0", "Noisy()"), ("num_workers=2", "data")])
def test_no_worker_or_no_augmentation(options, data):
    assert not warned(on_ranks(f"{options}, {ALIKE[0]}", data))


@pytest.mark.parametrize("options", ALIKE)
def test_our_own_migration_parts_them(options):
    outcome = migrate(script(top=CODE, loader=f"loader = DataLoader(Noisy(), 8, num_workers=2, {options})"))
    assert "shard(" in outcome.code()
    assert not warned(outcome.before) + warned(outcome.after)


def test_a_function_that_is_assigned_later_is_parted_too():
    made = "loader = DataLoader(Noisy(), 8, num_workers=2)\nloader.worker_init_fn = by_number"
    assert "in shard(loader):" in migrate(script(top=CODE, loader=made)).code()
