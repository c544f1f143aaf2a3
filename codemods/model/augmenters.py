"""Augmentation libraries that keep generators of their own. Seeding torch, NumPy and `random` apart misses those."""

from __future__ import annotations

from codemods.index.values import Const, Function, Op, Value, all_origins, inputs, options
from codemods.model.data import Data, dataset_origins
from codemods.model.launch import depends_on_rank
from codemods.model.program import Program
from codemods.model.shaping import AUGMENTERS, augmenter_seed
from codemods.model.unfollowed import calls_from

_IMGAUG_SEEDS = ("imgaug.seed", "imgaug.imgaug.seed", "imgaug.random.seed")


def augmenters_alike(program: Program, is_numpy_alike: bool) -> list[Op]:
    """The calls that give the training data's augmentation one start on all ranks."""
    made = program.trace.named(*(f"{prefix}*" for prefix in AUGMENTERS))
    seeded = [op for op in made if _may_be_common(augmenter_seed(op))]
    found = [*seeded, *_of_monai(program)]
    evaluating = _only_for_evaluation(program) if found else set()
    alike = [*(op for op in found if op not in evaluating), *_of_imgaug(program, is_numpy_alike)]
    return alike if alike and _splits_loading(program) else []


def _splits_loading(program: Program) -> bool:
    """If not, every rank loads all of each batch, and must get the same."""
    data = program.derive(Data)
    return not all(map(data.is_iterable, data.training_loaders))


def _may_be_common(seed: Value | None) -> bool:
    numbers = (each for each in options(seed) if not (type(each) is Const and each.value is None))
    return any(not depends_on_rank(each) for each in numbers)


def _last_seed_is_common(seeds: list[Op]) -> bool:
    return bool(seeds) and _may_be_common(next(iter(inputs(seeds[-1])), None))


def _of_monai(program: Program) -> list[Op]:
    """A `Compose` takes the seed that `set_determinism` last got."""
    seeds = program.trace.named("monai.utils.set_determinism", "monai.utils.misc.set_determinism")
    pipelines = program.trace.named("monai.transforms.Compose", "monai.transforms.compose.Compose")
    random = (op for op in pipelines if any(map(_is_random_transform, all_origins([op]))))
    return [op for op in random if _last_seed_is_common([each for each in seeds if each.time < op.time])]


def _is_random_transform(value: Value) -> bool:
    return type(value) is Op and value.name.startswith("monai.") and ".Rand" in value.name


def _of_imgaug(program: Program, is_numpy_alike: bool) -> list[Op]:
    """It has one generator. With no seed, that takes one from NumPy when the first augmenter is made."""
    if seeds := program.trace.named(*_IMGAUG_SEEDS):
        found = seeds[-1:] if _last_seed_is_common(seeds) else []
    else:
        found = program.trace.named("imgaug.augmenters.*")[:1] if is_numpy_alike else []
    return found if found and not _workers_seed_imgaug(program) else []


def _workers_seed_imgaug(program: Program) -> bool:
    given = (options(loader.argument("worker_init_fn")) for loader in program.derive(Data).training_loaders)
    starts = (each for functions in given for each in functions if type(each) is Function)
    return any(call.name in _IMGAUG_SEEDS for each in starts for call in calls_from(each))


def _only_for_evaluation(program: Program) -> set[Value]:
    datasets = [each for loader in program.loaders for each in options(loader.argument("dataset"))]
    return dataset_origins(datasets) - dataset_origins(program.derive(Data).training_datasets)
