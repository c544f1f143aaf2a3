"""What a library call works on may be passed by name, as in `torch.cat(tensors=parts)`. Ops have it by position."""

from __future__ import annotations

from collections.abc import Container
from functools import cache

from codemods.index.values import Arguments, Keywords

_SIGNATURES = {
    "torch.save": "obj f",
    "torch.where": "condition input other",
    "torch.nn.utils.vector_to_parameters": "vec parameters",
    "torch.device": "type",
    "torch.distributed.all_gather": "tensor_list tensor",
    "torch.utils.data.Subset": "dataset indices",
    "torch.utils.data.random_split": "dataset lengths",
    "torch.utils.data.ConcatDataset": "datasets",
    "pickle.dump": "obj file",
    "json.dump": "obj fp",
    "copy.deepcopy": "x",
    "random.shuffle": "x",
    "numpy.random.seed": "seed",
    "torch.manual_seed": "seed",
    "glob.glob": "pathname",
    **dict.fromkeys(("os.listdir", "os.path.exists", "os.path.isfile"), "path"),
}
# In the rest of torch, a parameter with one of these names is the first, or the second.
_OF_TORCH = ("input", "tensors", "tensor", "params", "parameters"), ("target", "other", "mat2")


@cache
def _leading(name: str) -> tuple[tuple[str, ...], ...]:
    if name in _SIGNATURES:
        return tuple((each,) for each in _SIGNATURES[name].split())
    return _OF_TORCH if name.startswith("torch.") and not name.startswith("torch.autograd.") else ()


def moved_keywords(name: str, count: int, given: Container[str | None]) -> list[str]:
    """Those that follow on from `count` positional arguments, in their order."""
    moved = []
    for spellings in _leading(name)[count:]:
        if (keyword := next(filter(given.__contains__, spellings), None)) is None:
            break
        moved.append(keyword)
    return moved


def by_position(name: str, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    if not (moved := moved_keywords(name, len(args), kwargs)):
        return args, kwargs
    return (*args, *map(kwargs.__getitem__, moved)), {key: each for key, each in kwargs.items() if key not in moved}
