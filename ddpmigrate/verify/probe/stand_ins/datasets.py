"""torchvision's datasets, filled with noise where their files are missing. The script's transforms still apply."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import zlib
from typing import Any

from ..patching import Hook, around, torch
from ..state import run
from ..streams import numpy

# class name: samples for training and for testing, the shape of one, classes
PACKED = {
    "CIFAR10": (50_000, 10_000, (32, 32, 3), 10),
    "CIFAR100": (50_000, 10_000, (32, 32, 3), 100),
    "MNIST": (60_000, 10_000, (28, 28), 10),
    "SVHN": (73_257, 26_032, (3, 32, 32), 10),
    "STL10": (5_000, 8_000, (3, 96, 96), 10),
}
DISTINCT = 1009  # pictures, which then repeat
FOLDER_LENGTH, FOLDER_SIDE, FOLDER_CLASSES = 1536, 256, 10


def _labels(count: int, classes: int) -> list[int]:
    """Half are 0, so that a barely trained model scores above zero and "best" checkpoints get written."""
    return [0 if number % 2 == 0 else number // 2 % classes for number in range(count)]


def _packed(name: str) -> Hook:
    def init(real: Hook, dataset: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(real).bind(dataset, *args, **kwargs)
        call.arguments["download"] = False
        try:
            real(*call.args, **call.kwargs)
            return
        except (RuntimeError, OSError):
            run.replaced(f"{type(dataset).__name__}, by pictures of noise")
        training = call.arguments.get("train", "train" in call.arguments.get("split", "train"))
        for_training, for_testing, shape, classes = PACKED["CIFAR100" if _is(dataset, "CIFAR100") else name]
        count = for_training if training else for_testing
        noise = numpy.random.RandomState(int(training)).randint(256, size=(DISTINCT, *shape), dtype="uint8")
        pictures, labels = numpy.resize(noise, (count, *shape)), _labels(count, classes)
        if training and not type(dataset).__module__.startswith("torchvision"):
            labels = [number % classes for number in range(count)]  # a long-tailed subclass counts on equal classes
        if name == "MNIST":
            dataset.data, dataset.targets = torch.from_numpy(pictures), torch.tensor(labels)
            return
        dataset.data, dataset.targets, dataset.labels = pictures, labels, numpy.array(labels)
        dataset.classes = [str(number) for number in range(classes)]
        dataset.class_to_idx = {label: int(label) for label in dataset.classes}

    return init


def _is(dataset: Any, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules["torchvision.datasets"], name))


def _noise_picture(path: str) -> Any:
    seed = zlib.crc32(os.path.basename(path).encode())
    coarse = numpy.random.RandomState(seed).randint(256, size=(32, 32, 3), dtype="uint8")
    return importlib.import_module("PIL.Image").fromarray(coarse).resize((FOLDER_SIDE, FOLDER_SIDE))


def _folder(real: Hook, dataset: Any, root: Any, *args: Any, **kwargs: Any) -> None:
    try:
        real(dataset, root, *args, **kwargs)
        return
    except (RuntimeError, OSError):
        run.replaced(f"the folder {os.path.basename(os.path.normpath(root))}, by pictures of noise")
    if not hasattr(dataset, "transform"):
        dataset.transform, dataset.target_transform = kwargs.get("transform"), kwargs.get("target_transform")
    name = os.path.basename(os.path.normpath(root))
    dataset.root, dataset.loader = root, _noise_picture
    dataset.classes = [str(number) for number in range(FOLDER_CLASSES)]
    dataset.class_to_idx = {label: int(label) for label in dataset.classes}
    dataset.targets = _labels(FOLDER_LENGTH, 2)  # every model has at least two classes
    dataset.imgs = dataset.samples = [
        (os.path.join(root, str(label), f"{name}-{number}.png"), label) for number, label in enumerate(dataset.targets)
    ]


def install() -> None:
    datasets = sys.modules.get("torchvision.datasets")
    if datasets is not None:
        for name in PACKED.keys() - {"CIFAR100"}:  # which inherits from CIFAR10
            around(getattr(datasets, name), "__init__")(_packed(name))
        for name in ("DatasetFolder", "ImageNet"):
            around(getattr(datasets, name), "__init__")(_folder)
