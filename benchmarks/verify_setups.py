"""The --setup file of verify_corpus.py: for each repository with data of its own, a few made-up samples.

It also switches off what needs a package or a file that has no bearing on the training.
"""

import importlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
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


def edit(path, *changes):
    """Each change is a pattern and its replacement. Every rank makes it, so a second time must change nothing."""
    text = Path(path).read_text()
    for old, new in changes:
        text = re.sub(old, new, text)
    Path(path).write_text(text)


def scalars_of_torch_0_3():
    """A scalar was a vector of one, so `loss.data[0]` gave a number."""
    getitem, cat = torch.Tensor.__getitem__, torch.cat
    torch.Tensor.__getitem__ = lambda self, at: self.item() if not self.dim() and type(at) is int else getitem(self, at)
    torch.cat = lambda tensors, *args, **kwargs: cat(torch.atleast_1d(list(tensors)), *args, **kwargs)


def utterance(index):
    return torch.randint(1, 40, (4 + index % 5,)), torch.randn(80, 12 + 2 * (index % 7))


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
    scalars_of_torch_0_3()
    np.bool = getattr(np, "bool", bool)  # numpy 2 has it again
    people = [[[f"{person:08}_{camera:02}_0000.jpg"] for camera in range(2)] for person in range(124)]
    for name in (shots[0] for person in people for shots in person):
        picture(f"data/viper/images/{name}", 32)
    tested = list(range(116, 124))
    write("data/viper/meta.json", [json.dumps({"identities": people})])
    write("data/viper/splits.json", [json.dumps([{"trainval": list(range(116)), "query": tested, "gallery": tested}])])


def mixup_cifar10():
    scalars_of_torch_0_3()


def cmc():
    unneeded("tensorboard_logger")
    os.makedirs("data", exist_ok=True)


def ssd_pytorch():
    def sample(index):
        return torch.randn(3, 300, 300), [[0.1, 0.2 * box, 0.6, 0.5 + 0.2 * box, box] for box in range(1 + index % 3)]

    scalars_of_torch_0_3()
    edit("data/coco.py", (r"=COCOAnnotationTransform\(\)", "=None"))
    edit("layers/modules/multibox_loss.py", (r"loss_c\[pos\]", "loss_c[pos.view(-1, 1)]"))
    data = importlib.import_module("data")
    replace_samples(data.VOCDetection, 64, sample)
    data.VOCDetection.name, data.voc["max_iter"] = "made up", 4


def arcface_pytorch():
    unneeded("graphviz")
    for package in ("data", "utils", "config", "models"):  # Python 2 looked in the package first
        edit(f"{package}/__init__.py", (r"from \b", "from ."))
    for number in range(24):
        picture(f"faces/{number}.png", 128)
    write("train.txt", (f"{number}.png {number % 6}" for number in range(24)))
    write("pairs.txt", (f"{number}.png {number + 1}.png {number % 2}" for number in range(5)))
    os.makedirs("checkpoints", exist_ok=True)
    config = importlib.import_module("config").Config
    config.train_root = config.lfw_root = "faces"
    config.train_list, config.lfw_test_list = "train.txt", "pairs.txt"
    config.num_classes, config.train_batch_size, config.max_epoch = 6, 8, 2


def human_pose_estimation_pytorch():
    unneeded("pycocotools", "pycocotools.coco", "pycocotools.cocoeval", "nms", "nms.nms")
    yaml = importlib.import_module("yaml")
    yaml.load.__defaults__, np.float = (yaml.SafeLoader,), float
    sys.path.append("lib")
    importlib.import_module("core.config").POSE_RESNET.update(HEATMAP_SIZE=[16, 16], NUM_LAYERS=18)
    extra = dict(importlib.import_module("core.config").POSE_RESNET)
    sizes = {"IMAGE_SIZE": [64, 64], "EXTRA": extra, "INIT_WEIGHTS": False}
    passes = {"TRAIN": {"BATCH_SIZE": 2, "END_EPOCH": 2}, "TEST": {"BATCH_SIZE": 2, "FLIP_TEST": True}}
    write("small.yaml", [json.dumps({"MODEL": sizes, "DATASET": {"ROOT": "mpii", "TEST_SET": "test"}, **passes})])
    people = []
    for number in range(12):
        picture(f"mpii/images/{number}.jpg", 96)
        joints = {"joints": np.random.randint(20, 76, (16, 2)).tolist(), "joints_vis": [1] * 16}
        people.append({"image": f"{number}.jpg", "center": [48, 48], "scale": 0.4, **joints})
    for split in ("train", "test"):
        write(f"mpii/annot/{split}.json", [json.dumps(people)])


def gpt2_chinese():
    sizes = {"n_ctx": 8, "n_positions": 8, "n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 13317}
    write("small.json", [json.dumps(sizes)])
    write("texts.json", [json.dumps([" ".join(map(str, np.random.randint(50, size=70))) for _ in range(4)])])
    os.makedirs("data", exist_ok=True)


def bert_ner_pytorch():
    transformers = importlib.import_module("transformers")
    schedules = importlib.import_module("callback.lr_scheduler")
    transformers.get_linear_schedule_with_warmup = schedules.get_linear_schedule_with_warmup
    transformers.BertPreTrainedModel = transformers.modeling_bert.BertPreTrainedModel
    write("bert/vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"])
    config = transformers.BertConfig(13, 16, 1, 2, 32, num_labels=23)
    transformers.BertForTokenClassification(config).save_pretrained("bert")
    for split in ("train", "dev", "test"):
        sentences = (np.random.choice(list("abcdefgh"), 3 + number % 5) for number in range(25))
        tagged = ("".join(f"{each} {'S-NAME' if each < 'c' else 'O'}\n" for each in words) for words in sentences)
        write(f"texts/{split}.char.bmes", tagged)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


def deep_text_recognition_benchmark():
    unneeded("lmdb")
    torch._utils._accumulate = importlib.import_module("itertools").accumulate
    for folder in ("words/MJ", "words/ST"):
        os.makedirs(folder, exist_ok=True)
    replace_samples(
        importlib.import_module("dataset").LmdbDataset,
        16,
        lambda index: (Image.fromarray(np.random.randint(256, size=(32, 100), dtype="uint8")), "abcde"[index % 5 :]),
    )


def bert_pytorch():
    edit("bert_pytorch/__main__.py", (r"(?<!\ntrain\(\))\Z", "\ntrain()"))  # an installed command calls it
    sentences = [" ".join(np.random.choice(list("abcdefgh"), 3 + number % 4)) for number in range(48)]
    write("pairs.txt", map("\t".join, zip(sentences[::2], sentences[1::2], strict=True)))
    importlib.import_module("bert_pytorch.dataset").WordVocab(sentences).save_vocab("words.pickle")


def stylegan2_pytorch():
    unneeded("aim")
    edit("stylegan2_pytorch/cli.py", (r"(?<!\nmain\(\))\Z", "\nmain()"))  # an installed command calls it
    sys.path.insert(0, os.getcwd())
    for number in range(16):
        picture(f"data/{number}.png", 16)


def glow_tts():
    unneeded("librosa", "librosa.util", "librosa.filters", "monotonic_align")
    sys.modules["monotonic_align"].maximum_path = importlib.import_module("commons").maximum_path
    np.bool = bool
    importlib.import_module("utils").plot_spectrogram_to_numpy = lambda *args: None
    importlib.import_module("utils").plot_alignment_to_numpy = lambda *args: None
    replace_samples(importlib.import_module("data_utils").TextMelLoader, 16, utterance)
    options = json.loads(Path("configs/base.json").read_text())
    options["train"].update(epochs=2, batch_size=2)
    options["model"].update(n_blocks_dec=2, n_layers_enc=1, n_block_layers=1, filter_channels=16)
    write("small.json", [json.dumps(options)])


def tacotron2():
    def options(**defaults):
        narrow = {name: 16 for name, size in defaults.items() if name.endswith("_dim")}
        return SimpleNamespace(**defaults | narrow | {"fp16_run": True, "epochs": 2, "batch_size": 4})

    unneeded("librosa", "librosa.util", "librosa.filters", "tensorflow", "logger")
    sys.modules["tensorflow"].contrib.training.HParams = options
    replace_samples(importlib.import_module("data_utils").TextMelLoader, 16, utterance)


def fastspeech2():
    lines = []
    for number in range(40):
        durations = np.random.randint(1, 4, 3 + number % 4)
        arrays = {"duration": durations, "mel": np.random.randn(durations.sum(), 80)}
        arrays.update(pitch=np.random.randn(len(durations)), energy=np.random.randn(len(durations)).astype("float32"))
        for kind, array in arrays.items():
            os.makedirs(f"preprocessed_data/LJSpeech/{kind}", exist_ok=True)
            np.save(f"preprocessed_data/LJSpeech/{kind}/LJSpeech-{kind}-{number}.npy", array)
        lines.append(f"{number}|LJSpeech|{{{' '.join(['AA1'] * len(durations))}}}|text")
    write("preprocessed_data/LJSpeech/train.txt", lines[:32])
    write("preprocessed_data/LJSpeech/val.txt", lines[32:])
    edit("config/LJSpeech/model.yaml", ("layer: 4", "layer: 1"), ("layer: 6", "layer: 1"), ("1024", "16"))
    steps = [("900000", "10"), ("val_step: 1000", "val_step: 5"), ("100000", "5"), ("log_step: 100", "log_step: 2")]
    edit("config/LJSpeech/train.yaml", ("batch_size: 16", "batch_size: 4"), *steps)
    importlib.import_module("utils.model").get_vocoder = lambda *args: None
    importlib.import_module("utils.tools").plot_mel = lambda *args: None


chosen = os.environ["VERIFY_REPOSITORY"].lower().replace("-", "_").replace(".", "_")
globals().get(chosen, lambda: None)()
