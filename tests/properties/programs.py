"""Writes a runnable training program from a choice of shapes, in a choice of style."""

import re
import textwrap
from dataclasses import dataclass
from string import Template

from hypothesis import strategies as st

from tests.properties.shapes import ENDINGS, LOADERS, LOSSES, UPDATES, WALKS, WRAPS

SHAPES = {"loss": LOSSES, "loader": LOADERS, "wrap": WRAPS, "walk": WALKS, "update": UPDATES, "ending": ENDINGS}
NAMES = (
    *("Net", "make_loader", "make_model", "criterion", "run_epoch", "Trainer", "main", "model", "opt", "loader"),
    *("data", "x", "y", "out", "loss", "each", "part", "mask", "index", "batch", "total", "epoch"),
)
# Names that mislead, that the rewrite wants for itself, or that are not ASCII.
OTHER_NAMES = (
    *("val_loader", "test", "evaluate", "teacher", "sampler", "optimizer", "net", "logits", "größe", "模型", "_"),
    *("dist", "os", "sys", "copy", "rank", "shard", "per_rank", "train_set", "is_main_process", "Replica"),
    *("get_world_size", "device", "random", "module"),
)
# An import block, and how it spells what the shapes call nn, F, D and DataParallel.
IMPORTS = {
    "usual": (
        "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\nimport torch.utils.data as D",
        {"DataParallel": "nn.DataParallel"},
    ),
    "dotted": (
        "import torch\nimport torch.utils.data",
        {
            "nn": "torch.nn",
            "F": "torch.nn.functional",
            "D": "torch.utils.data",
            "DataParallel": "torch.nn.DataParallel",
        },
    ),
    "aliased": (
        "import torch as th\nfrom torch import nn as layers\nfrom torch.nn import functional as fn\n"
        "from torch.nn.parallel import DataParallel as Spread\nfrom torch.utils import data as tud",
        {"torch": "th", "nn": "layers", "F": "fn", "D": "tud", "DataParallel": "Spread"},
    ),
}
PARTS = ("make_loader", "make_model", "criterion", "run_epoch")

_NET = """\
class $Net(nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = nn.Linear(6, 4)

    def forward(self, $x):
        return self.head(self.body($x))"""
_DATA = """\
$x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
$data = D.TensorDataset($x, torch.arange(24) % 4)
$loader = D.DataLoader($data, {})"""


@dataclass(frozen=True)
class Recipe:
    loss: str = "mean"
    loader: str = "shuffled"
    wrap: str = "moved-first"
    walk: str = "for"
    update: str = "plain"
    ending: str = "save"
    seeded: bool = False
    imports: str = "usual"
    functions: frozenset = frozenset()  # the parts that are not written in line
    elsewhere: frozenset = frozenset()  # those of them that get a file of their own
    top: str = "module"

    def files(self, names=None):
        """The program's files. Its entry is train.py."""
        definitions = {"Net": _NET}

        def part(name, body, parameters="", result=""):
            if name not in self.functions:
                return body
            definitions[name] = f"def ${name}({parameters}):\n{_indented(body)}\n    return {result}"
            return f"{result} = ${name}({parameters})"

        loss = part("criterion", LOSSES[self.loss], "$out, $x, $y", "$loss")
        step = (
            f"$x, $y = $x.cuda(), $y.cuda()\n$out = $model($x)\n{loss}\n{UPDATES[self.update]}\n$total += $loss.item()"
        )
        walk = "$total = 0.0\n" + WALKS[self.walk].replace("    STEP", _indented(step))
        epoch = part("run_epoch", walk, "$model, $loader, $opt", "$total")
        script = [
            *["torch.manual_seed(3)"] * self.seeded,
            part("make_loader", _DATA.format(LOADERS[self.loader]), result="$loader"),
            part("make_model", WRAPS[self.wrap], result="$model"),
            "$opt = torch.optim.SGD($model.parameters(), lr=0.05, momentum=0.5)",
            f"for $epoch in range(3):\n{_indented(epoch)}\n{_indented(ENDINGS[self.ending])}",
        ]
        files = self._spread(definitions, _TOPS[self.top]("\n".join(script)))
        names = {name: name for name in NAMES} | (names or {})
        return {path: Template(self._spelled(text)).substitute(names).encode() for path, text in files.items()}

    def _spread(self, definitions, script):
        away = {name for name in definitions if name in self.elsewhere}
        if "make_model" in away:
            away.add("Net")
        if "run_epoch" in away and "criterion" in definitions:
            away.add("criterion")
        texts = {f"parts/{name.lower()}.py": definitions[name] for name in sorted(away)}
        texts["train.py"] = "\n\n\n".join([*(text for name, text in definitions.items() if name not in away), script])
        files = {"parts/__init__.py": ""} if away else {}
        for path, text in texts.items():
            used = [name for name in sorted(away) if f"${name}(" in text and path != f"parts/{name.lower()}.py"]
            own = "".join(f"from parts.{name.lower()} import ${name}\n" for name in used)
            files[path] = f"IMPORTS\n{own}\n\n{text}\n"
        return files

    def _spelled(self, text):
        block, spellings = IMPORTS[self.imports]
        text = re.sub(r"(?<![\w.$])(torch|nn|F|D|DataParallel)\b", lambda word: spellings.get(word[0], word[0]), text)
        return text.replace("IMPORTS", "import numpy as np\n" * ("np." in text) + block)


def _indented(text):
    return textwrap.indent(text, "    ")


_GUARD = "if __name__ == '__main__':\n"
_TOPS = {
    "module": lambda script: script,
    "guard": lambda script: _GUARD + _indented(script),
    "function": lambda script: f"def $main():\n{_indented(script)}\n\n\n{_GUARD}    $main()",
    "method": lambda script: (
        f"class $Trainer:\n    def fit(self):\n{_indented(_indented(script))}\n\n\n$Trainer().fit()"
    ),
}

recipes = st.builds(
    Recipe,
    **{kind: st.sampled_from(list(table)) for kind, table in SHAPES.items()},
    seeded=st.booleans(),
    imports=st.sampled_from(list(IMPORTS)),
    functions=st.frozensets(st.sampled_from(PARTS)),
    elsewhere=st.frozensets(st.sampled_from(("Net", *PARTS))),
    top=st.sampled_from(list(_TOPS)),
)
renamings = st.permutations(NAMES + OTHER_NAMES).map(lambda names: dict(zip(NAMES, names, strict=False)))
