"""Augmentation libraries whose generators `seed_ranks_apart` does not reach."""

import pytest

from tests.rules.support import script
from tests.support import migrate

TOP = """\
import albumentations as A, imgaug, monai
from imgaug import augmenters as iaa
from monai.utils import set_determinism
class Pictures(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform
    def __getitem__(self, index):
        return self.transform(data[index][0]), data[index][1]
def start_worker(number):
    imgaug.seed(torch.initial_seed() % 2**31)
"""
RANK = "int(os.environ.get('RANK', 0))"
SEEDED, FLIP = "A.Compose([A.HorizontalFlip()], seed=7)", "iaa.Sequential([iaa.Fliplr(0.5)])"
MONAI = "monai.transforms.Compose([monai.transforms.RandFlip()])"


def warned_lines(before, transform, more="", loader_class="DataLoader", **slots):
    loader = f"{before}\nloader = {loader_class}(Pictures({transform}), batch_size=8{more})"
    source = script(top=TOP, loader=loader, **slots)
    outcome = migrate(source)
    assert outcome.status == "migrated", outcome.findings
    warnings = [each for each in outcome.findings if each.code == "DDP151" and not each.fixed]
    return [source.splitlines()[each.line - 1] for each in warnings]


@pytest.mark.parametrize(
    ("before", "transform", "named"),
    [
        ("", SEEDED, "A.Compose"),
        ("", "A.Compose([A.HorizontalFlip()], seed=7 if sys.argv[1:] else None)", "A.Compose"),
        ("", "iaa.Fliplr(0.5, random_state=7)", "iaa.Fliplr"),
        ("imgaug.seed(7)", FLIP, "imgaug.seed"),
        ("np.random.seed(7)", FLIP, "iaa.Fliplr"),
        ("part = np.random.permutation(32)", FLIP, "iaa.Fliplr"),
        ("set_determinism(seed=7)", MONAI, "Compose"),
    ],
)
def test_one_start_on_all_ranks_gets_a_warning(before, transform, named):
    (line,) = warned_lines(before, transform)
    assert named in line


@pytest.mark.parametrize(
    ("before", "transform"),
    [
        ("np.random.seed(7)", "A.Compose([A.HorizontalFlip()])"),
        ("", "A.Compose([A.HorizontalFlip()], seed=None)"),
        ("", f"A.Compose([A.HorizontalFlip()], seed=7 + {RANK})"),
        ("", FLIP),
        (f"np.random.seed(7)\nimgaug.seed(7 + {RANK})", FLIP),
        ("np.random.seed(7)", MONAI),
        ("set_determinism(7)", "monai.transforms.Compose([monai.transforms.ScaleIntensity()])"),
        ("set_determinism(7)\nset_determinism(None)", MONAI),
    ],
)
def test_ranks_that_do_not_draw_alike_get_none(before, transform):
    assert warned_lines(before, transform) == []


def test_workers_that_seed_imgaug_part_the_ranks():
    assert warned_lines("imgaug.seed(7)", FLIP, ", num_workers=2, worker_init_fn=start_worker") == []


def test_ranks_that_each_load_the_whole_batch_need_one_seed():
    assert warned_lines("", SEEDED, loader_class="monai.data.DataLoader") == []


def test_a_seed_for_evaluation_is_right():
    evaluation = f"with torch.no_grad():\n    for x, y in DataLoader(Pictures({SEEDED}), 8):\n        print(model(x))"
    assert warned_lines("", "A.Compose([A.HorizontalFlip()])", end=evaluation) == []
