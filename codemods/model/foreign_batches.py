"""Batches and streams of samples that a library makes. The whole-batch loop needs the same ones on every rank."""

from __future__ import annotations

from collections.abc import Iterable

from codemods.index.libraries import is_third_party
from codemods.index.values import (
    Choice,
    Made,
    Object,
    Op,
    Value,
    inputs,
    is_op,
    may_be_on,
    operands,
    options,
    origins,
    reached,
)
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.structure import iterated

_USE_SHARED_CHANCE = ("pandas.", "h5py.", "sklearn.", "scipy.")  # numpy's generator, or none
_ITERATE = (
    *("builtins.iter", "builtins.next", "builtins.enumerate", "builtins.zip"),
    *("itertools.cycle", "itertools.islice", "itertools.chain", "tqdm.tqdm"),
)
_STREAMS = (
    *("webdataset.", "litdata.", "streaming.", "tfrecord.", "torchdata.datapipes.iter.", "torchtext.datasets."),
    *("datasets.IterableDataset", ".to_iterable_dataset", "torch.utils.data.ChainDataset"),
    "torch.utils.data.datapipes.iter.",
)


def library_streams(loader: Loader) -> list[Op]:
    """The calls that make its dataset one that cannot be indexed."""
    made = (each for each in reached(options(loader.argument("dataset")), _made_from) if type(each) is Op)
    return [op for op in made if op.name.startswith(_STREAMS) or _asks_for_a_stream(op) or _chains_streams(op)]


def _chains_streams(op: Op) -> bool:
    return op.name == "+" and any("IterableDataset" in getattr(each, "kind", "") for each in operands(op))


def _asks_for_a_stream(op: Op) -> bool:
    return op.name == "datasets.load_dataset" and may_be_on(op.kwargs.get("streaming"))


def foreign_batches(program: Program) -> list[Op]:
    """The calls that make what training walks through, as `tfds.load` does."""
    if program.training_passes:
        streams = (op for each in program.training_passes for op in library_streams(each.loader))
        return [op for op in dict.fromkeys(streams) if not op.name.startswith(("torch.", "+"))]
    given = origins(
        *(each for op in program.training_forwards for each in (*op.args[1:], *op.kwargs.values())),
        ends=("output", "each"),
    )
    taken = (each for each in given if type(each) is Op and each.name == "each" and _gives_batches(program, each))
    walked = reached((each.args[0] for each in taken), _made_from)
    made = (each for each in walked if type(each) is Op and is_third_party(each.name))
    return sorted((op for op in made if not op.name.startswith(_USE_SHARED_CHANCE)), key=lambda op: op.time)[:1]


def in_place_of_loaders(program: Program) -> list[Made]:
    """What an option puts where training walks a `DataLoader`, such as a list of batches or a library's loader."""
    loaders = {each.value for each in program.loaders}
    walked = [loop.over for each in program.training_passes for loop in program.walks(each) if loop.over]
    choices = (each for each in reached(walked, iterated) if type(each) is Choice)
    others = (each for choice in choices if not loaders.isdisjoint(options(choice)) for each in options(choice))
    made = (each for each in others if isinstance(each, Made) and not each.place.dormant and _may_hold_batches(each))
    return [each for each in dict.fromkeys(made) if loaders.isdisjoint(reached([each], _held))]


def _may_hold_batches(made: Made) -> bool:
    if type(made) is Object:
        return made.cls is not None or bool(made.items)
    return type(made) is Op and (made.name == "torch.load" or is_third_party(made.name))


def _held(value: Value) -> Iterable[Value]:
    return [*value.contents(), *options(value.init)] if type(value) is Object else inputs(value)


def _gives_batches(program: Program, element: Op) -> bool:
    """It is that of an iterator, or of a loop around a backward pass. Other loops walk the parts of a batch."""
    statement = element.place.statement
    is_iterated = any(op.place.statement is statement for op in program.trace.named(*_ITERATE))
    return is_iterated or any(loop.node is statement for loop in program.backward_loops)


def _made_from(stream: Value) -> Iterable[Value]:
    if type(stream) is not Op:
        return inputs(stream)
    return stream.args[:1] if stream.name[0] == "." or is_op(stream, "attr", "item") else ()
