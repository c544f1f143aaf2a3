"""What runs in a thread. A new one starts on GPU 0, and its collectives would cross those of the training."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.expectations import is_parsed_arguments
from codemods.index.names import POOL_MAPS, WORKERS
from codemods.index.values import Const, Op, Value, options, origins
from codemods.model.facts import Loader, Pass
from codemods.model.gpu_choices import is_built_text
from codemods.model.launch import depends_on_rank, trains_in
from codemods.model.program import Program
from codemods.model.unfollowed import calls_in, classes_of
from codemods.source import Source

_STARTERS = (*WORKERS, ".submit", *POOL_MAPS)
_SELECTS = ("torch.cuda.set_device", "torch.cuda.device", "torch.cuda.stream")  # a stream brings its GPU with it
_PREFETCHER = "prefetch_generator.BackgroundGenerator"


def moves_in_threads(program: Program) -> Iterator[tuple[Source, ast.AST]]:
    """In each thread that selects no GPU, the first move to one."""
    for ops in _ops_of_threads(program):
        moves = [op for op in ops if _moves_to_gpu(op)]
        if moves and not any(op.name in _SELECTS for op in ops):
            yield moves[0].place.source, moves[0].node
    for cls in classes_of(*(each for each in program.trace.objects if each.kind in WORKERS)):
        calls = list(calls_in(cls, "run"))
        if not any(each.name in _SELECTS for each in calls):
            yield from [(each.source, each.node) for each in calls if each.name in (".cuda", ".to")][:1]


def is_walked_in_thread(program: Program, walk: Pass) -> bool:
    prefetched = (op.result for op in program.trace.named(_PREFETCHER) if op.result)
    batches = origins(*prefetched, stop=lambda each: type(each) is Op)
    return walk.op in batches or any(walk.op in ops for ops in _ops_of_threads(program))


def draws_in_thread(program: Program, loader: Loader) -> bool:
    """Whether a thread runs a sampler of the project's, whose batches rank 0 would have to send as training goes on."""
    if not classes_of(loader.argument("sampler"), loader.argument("batch_sampler")):
        return False
    is_built_in = any(
        each.name == _PREFETCHER for cls in classes_of(loader.value) for each in calls_in(cls, "__iter__")
    )
    return is_built_in or any(is_walked_in_thread(program, each) for each in program.passes if each.loader is loader)


def _ops_of_threads(program: Program) -> Iterator[list[Op]]:
    trace = program.trace
    for start in (each for each in trace.named(*_STARTERS) if not trains_in(program, each)):
        yield [op for op in trace.between(start.time, trace.end_of(start.place)) if op.place.is_within(start)]
    walked = {each for op in trace.named(_PREFETCHER) for each in options(op.argument(0, "generator"))}
    for frame in (each for each in trace.frames if each.result in walked) if walked else ():
        if frame.yields:
            yield trace.between(frame.start, frame.end)


def _moves_to_gpu(op: Op) -> bool:
    if op.name not in (".cuda", ".to") and "device" not in op.kwargs:
        return False
    device = op.argument(1, "device") if op.name in (".cuda", ".to") else op.kwargs["device"]
    if device is not None and depends_on_rank(device):
        return False
    return op.name == ".cuda" or any(map(_may_be_plain_cuda, options(device)))


def _may_be_plain_cuda(device: Value) -> bool:
    """We take the number off a fixed GPU. A tensor's `device` has its own."""
    if type(device) is Op and device.name == "torch.device":
        return any(map(_may_be_plain_cuda, options(device.argument(0))))
    if type(device) is Const:
        return str(device.value).startswith("cuda") or type(device.value) is int
    return is_built_text(device) or (type(device) is Op and any(map(is_parsed_arguments, device.args[:1])))
