"""The --setup file of verify_corpus.py: for each repository with data of its own, a few made-up samples.

It also switches off what needs a package or a file that has no bearing on the training.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image


def unneeded(*names):
    sys.modules.update({name: mock.MagicMock() for name in names})


def picture(path, side, top=256, channels=(3,)):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Image.fromarray(np.random.randint(top, size=(side, side, *channels), dtype="uint8")).save(path)


def write(path, lines):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.writelines(f"{line}\n" for line in lines)


def replace_samples(dataset, count, sample):
    dataset.__init__ = lambda self, *args, **kwargs: None
    dataset.__len__ = lambda self: count
    dataset.__getitem__ = lambda self, index: sample(index)


def voc(root):
    for number in range(44):
        picture(f"{root}/JPEGImages/{number}.jpg", 80)
        picture(f"{root}/SegmentationClass/{number}.png", 80, top=21, channels=())
    for split, numbers in (("train", range(40)), ("val", range(40, 44))):
        write(f"{root}/ImageSets/Segmentation/{split}.txt", numbers)


def pytorch_template():
    def reset(tracker):  # the original writes to arrays that current pandas makes read-only
        tracker._data = tracker._data.astype(float).fillna(0) * 0

    def update(tracker, key, value, n=1):
        total, count, _ = tracker._data.loc[key]
        tracker._data.loc[key] = total + value * n, count + n, (total + value * n) / (count + n)

    config = Path("config.json")
    config.write_text(config.read_text().replace('"n_gpu": 1', '"n_gpu": 2'))
    tracker = importlib.import_module("utils").MetricTracker
    tracker.reset, tracker.update = reset, update


def vit_pytorch():
    np.load = lambda path: None
    modeling = importlib.import_module("models.modeling")
    modeling.VisionTransformer.load_from = lambda self, weights: None
    modeling.CONFIGS["ViT-B_32"].transformer.num_layers = 1


def pytorch_deeplab_xception():
    unneeded("pycocotools", "pycocotools.coco")
    voc("voc")
    importlib.import_module("mypath").Path.db_root_dir = staticmethod(lambda dataset: "voc")
    importlib.import_module("utils.summaries").TensorboardSummary.visualize_image = lambda *args: None
    importlib.import_module("dataloaders.datasets.sbd").SBDSegmentation = lambda args, split: importlib.import_module(
        "dataloaders.datasets.pascal"
    ).VOCSegmentation(args, split="val")


def deeplabv3plus_pytorch():
    voc("datasets/data/VOCdevkit/VOC2012")


def psmnet():
    unneeded("chardet")
    importlib.import_module("dataloader.listflowfile").dataloader = lambda path: [[]] * 6
    replace_samples(
        importlib.import_module("dataloader.SecenFlowLoader").myImageFloder,
        24,
        lambda index: (torch.randn(3, 256, 256), torch.randn(3, 256, 256), 20 * torch.rand(256, 256)),
    )


def raft():
    sys.path.append("core")
    replace_samples(
        importlib.import_module("datasets").FlyingChairs,
        12,
        lambda index: (*(255 * torch.rand(2, 3, 128, 128)), torch.randn(2, 128, 128), torch.rand(128, 128).round()),
    )


def transunet():
    unneeded("medpy", "SimpleITK")
    np.load = lambda path: None
    modeling = importlib.import_module("networks.vit_seg_modeling")
    modeling.VisionTransformer.load_from = lambda self, weights: None
    modeling.CONFIGS["R50-ViT-B_16"].transformer.num_layers = 1
    replace_samples(
        importlib.import_module("datasets.dataset_synapse").Synapse_dataset,
        12,
        lambda index: {"image": torch.randn(1, 64, 64), "label": torch.randint(9, (64, 64))},
    )


def pytorch_retinanet():
    unneeded("pycocotools", "pycocotools.coco", "pycocotools.cocoeval")
    for number in range(8):
        picture(f"pictures/{number}.png", 64)
    write("boxes.csv", (f"pictures/{number}.png,{number},8,40,48,thing" for number in range(8)))
    write("classes.csv", ["thing,0"])
    importlib.import_module("retinanet.dataloader").Resizer.__call__.__defaults__ = (96, 96)


def transformer_xl():
    sys.path.append("pytorch/utils")
    for split in ("train", "valid", "test"):
        write(f"text/{split}.txt", (" ".join(map(str, np.random.randint(20, size=40))) for _ in range(5)))


def autoformer():
    unneeded("reformer_pytorch")
    np.Inf = np.inf
    hours = np.datetime64("2020-01-01T00:00") + 60 * np.arange(400)
    write("series.csv", ["date,a,b,c,d,e,f,OT", *(",".join(map(str, [hour, *np.random.randn(7)])) for hour in hours)])


def pix2pixhd():
    unneeded("dominate", "dominate.tags")
    importlib.import_module("fractions").gcd = importlib.import_module("math").gcd


def srfbn_cvpr19():
    for size, side in (("HR", 48), ("LR", 12)):
        for number in range(4):
            picture(f"{size}/{number}.png", side)
    lines = Path("options/train/train_SRFBN_example.json").read_text().splitlines()
    options = json.loads("".join(line.split("//")[0] for line in lines))
    options["gpu_ids"], options["use_chop"], options["networks"]["num_features"] = [0, 1], False, 4
    for data in options["datasets"].values():
        data.update(dataroot_HR="HR", dataroot_LR="LR", data_type="img", batch_size=4, LR_size=8)
    write("small.json", [json.dumps(options)])


def style_based_gan_pytorch():
    unneeded("lmdb")
    replace_samples(importlib.import_module("dataset").MultiResolutionDataset, 64, lambda index: torch.randn(3, 8, 8))


def open_reid():
    unneeded("metric_learn", "metric_learn.base_metric")


chosen = os.environ["VERIFY_REPOSITORY"].lower().replace("-", "_").replace(".", "_")
globals().get(chosen, lambda: None)()
