"""Gives OLD the random numbers that NEW drew.

NEW records each draw. OLD looks for one of the same operation in the same step. Of the same shape, it is drawn again
from NEW's generator state. Noise for a whole batch is joined from the ranks' shares. A replica follows its own rank.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import random
import threading
from dataclasses import dataclass, field
from typing import Any, Callable

from . import gpus, streams, tape
from .patching import Hook, around, hook_caller, torch
from .state import here, is_project, run, setting, site
from .streams import Stream, numpy

NOISE = {
    *("rand", "randn", "randint", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("_standard_gamma", "_sample_dirichlet"),
}
NOISE_LIKE = {
    *("rand_like", "randn_like", "randint_like", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
    *("log_normal_", "cauchy_", "geometric_"),
}
DROPOUT = {"dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"}
DRAW_INSIDE = {
    *("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("gumbel_softmax", "rrelu", "alpha_dropout", "feature_alpha_dropout", "kaiming_uniform_"),
}
TORCH_DRAWS = {"randperm", *NOISE, *NOISE_LIKE, *DROPOUT, *DRAW_INSIDE}
NUMPY_NOISE = (
    *("rand", "randn", "randint", "random", "random_sample", "normal", "uniform", "standard_normal"),
    *("beta", "binomial", "choice"),
)
PYTHON_DRAWS = (
    *("random", "randint", "randrange", "uniform", "gauss", "betavariate"),
    *("choice", "choices", "sample", "shuffle"),
)
MOST_DRAWS_PER_STEP = 5000
LARGEST_KEPT = 1 << 22  # numbers

noise_in_loader = 0  # the most numbers that one draw in a dataset has made
_counts: collections.Counter[int] = collections.Counter()
_first_steps: dict[tuple[str, int], int] = {}  # for each kind of draw and state of its generator
_lock = threading.RLock()
_for_all_replicas: list[Draw] = []  # of this forward pass: rank 0 drew them once, for a batch that it did not split


@dataclass
class Draw:
    step: int
    name: str
    shape: tuple[int, ...]
    site: str
    state: bytes  # of its generator; empty if nothing was drawn
    value: Any  # None where it is large or cannot be split by sample
    on_gpu: bool
    fed: int = field(default_factory=lambda: here.fed)
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    taken: bool = False
    rows_taken: int = 0
    replicas_served: int = 0


@dataclass
class Request:
    name: str
    stream: Stream
    call: Callable[[], Any]
    shape: tuple[int, ...] | None = None  # None: known only from the result
    by_sample: bool = False
    on_gpu: bool = False
    remake: Callable[[tuple[int, ...]], Any] | None = None  # the same draw in another shape
    own_seed: bool = False


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _draw(request: Request) -> Any:
    global noise_in_loader
    is_recomputed = here.in_backward and torch.is_grad_enabled()  # from the state that the forward pass saved
    if here.in_loader or is_recomputed:
        result = request.call()
        if here.in_loader and request.by_sample:
            noise_in_loader = max(noise_in_loader, math.prod(_shape(result)))
        return result
    _counts[run.steps] += 1
    if _counts[run.steps] > MOST_DRAWS_PER_STEP:
        _unaligned(request)
        return request.call()
    state = tape.dumps(request.stream.get())
    if tape.following():
        _note_repeat(request, state)
        return _follow(request, state)
    result = request.call()
    if state == tape.dumps(request.stream.get()):
        if request.name in DRAW_INSIDE:  # it holds the place, for OLD's call that draws nothing either
            tape.write("draw", Draw(run.steps, request.name, request.shape or (), site(), b"", None, False))
    else:
        _note_repeat(request, state)
        shape = _shape(result) if request.shape is None else request.shape
        keep = request.by_sample and not request.remake and len(shape) > 0 and math.prod(shape) <= LARGEST_KEPT
        value = result if keep and (run.started or request.shape is None) else None
        tape.write("draw", Draw(run.steps, request.name, shape, site(), state, value, request.on_gpu))
        if run.started and request.by_sample and math.prod(shape) > 1 and not run.steps:
            run.emit("noise", name=request.name, state=hash(state), site=site())
    return result


def _note_repeat(request: Request, state: bytes) -> None:
    """OLD's state is the one before it is aligned, so it repeats first where OLD itself seeds again."""
    is_noise = run.started and request.by_sample and not request.own_seed
    if is_noise and _first_steps.setdefault((request.name, hash(state)), run.steps) < run.steps:
        run.emit_once("repeated_noise", name=request.name)


def _unaligned(request: Request) -> None:
    run.emit_once("unaligned", name=request.name, at=run.steps, setup=not run.started)


@functools.lru_cache(maxsize=None)
def _recorded(rank: int) -> dict[int, list[Draw]]:
    by_step = collections.defaultdict(list)
    for draw in tape.read("draw", rank):
        by_step[draw.step].append(draw)
    return by_step


def _waiting(rank: int, name: str) -> list[Draw]:
    """Training's own come first: what an evaluation has left over may have the same shape by chance."""
    found = [draw for draw in _recorded(rank)[run.steps] if draw.name == name and not draw.taken]
    return sorted(found, key=lambda draw: torch.is_grad_enabled() and not draw.with_grad)


def _with_peers(draw: Draw) -> list[Draw]:
    peers = (
        next((other for other in _waiting(rank, draw.name) if other.site == draw.site), None)
        for rank in tape.followed_ranks()[1:]
    )
    return [draw, *(peer for peer in peers if peer is not None)]


def _take(draws: list[Draw]) -> None:
    for draw in draws:
        draw.taken = True


def _follow(request: Request, state: bytes) -> Any:
    natural: Any = request.call() if request.shape is None else None
    shape = _shape(natural) if request.shape is None else request.shape
    ranks = tape.followed_ranks()
    in_replica = here.replica is not None and not here.has_whole_batch and len(ranks) > 1
    found = _for_replica(request, shape) if in_replica else _for_whole(request, shape, ranks[0])
    if isinstance(found, Draw):
        if not found.state or (request.own_seed and not run.started):
            return request.call() if request.shape is not None else natural
        request.stream.set(tape.loads(found.state))
        return request.call()
    result = request.call() if request.shape is not None else natural
    if found is None:
        if state != tape.dumps(request.stream.get()) and not request.own_seed:
            _unaligned(request)
    elif isinstance(result, torch.Tensor):
        result.data.copy_(found)
    else:
        result[...] = found
    return result


def _value(request: Request, draw: Draw) -> Any:
    if request.remake is None:
        return draw.value
    request.stream.set(tape.loads(draw.state))
    return request.remake(draw.shape)


def _same_noise(request: Request, draw: Draw) -> None:
    run.emit_once(
        "same_noise",
        name=request.name,
        dropout=request.name in DROPOUT | DRAW_INSIDE - {"gumbel_softmax"},
        site=draw.site,
    )


def _for_whole(request: Request, shape: tuple[int, ...], rank: int) -> Any:
    """A draw to repeat, the joined values, or None."""
    for draw in _waiting(rank, request.name):
        shares = _with_peers(draw)
        if draw.shape == shape:
            _take(shares)
            if run.started and len({share.state for share in shares}) > 1:
                run.emit_once("ranks_draw_apart", name=request.name, site=draw.site)
            return draw
        dim = _joining_dim([share.shape for share in shares], shape)
        if request.by_sample and dim is not None:
            values = [_value(request, share) for share in shares]
            if all(value is not None for value in values):
                _take(shares)
                if run.started and len({share.state for share in shares}) == 1:
                    _same_noise(request, draw)
                return (torch.cat if isinstance(values[0], torch.Tensor) else numpy.concatenate)(values, dim)
    return None


def _joining_dim(parts: list[tuple[int, ...]], whole: tuple[int, ...]) -> int | None:
    for dim, size in enumerate(whole):
        alike = all(len(part) == len(whole) and (*part[:dim], size, *part[dim + 1 :]) == whole for part in parts)
        if alike and sum(part[dim] for part in parts) == size:
            return dim
    return None


def _for_replica(request: Request, shape: tuple[int, ...]) -> Any:
    """The draw of the replica's rank; or rank 0's, or its rows of that, where NEW did not split this batch."""
    ranks = tape.followed_ranks()
    number = here.replica or 0
    for draw in _for_all_replicas:
        if (draw.name, draw.shape, draw.replicas_served) == (request.name, shape, number):
            draw.replicas_served += 1
            return draw
    for draw in _waiting(0, request.name):
        if number == 0 and draw.shape == shape:
            if draw.fed <= here.fed:
                break
            _take(_with_peers(draw))
            draw.replicas_served = 1
            _for_all_replicas.append(draw)
            return draw
        larger = shape and draw.shape[1:] == shape[1:] and draw.shape[:1] >= (draw.rows_taken + shape[0],)
        if request.by_sample and larger and bool(number) == bool(draw.rows_taken):
            value = _value(request, draw)
            if value is not None:
                start, draw.rows_taken = draw.rows_taken, draw.rows_taken + shape[0]
                if draw.rows_taken == draw.shape[0]:
                    _take(_with_peers(draw))
                return value[start : draw.rows_taken]
    own = _waiting(number, request.name) if number < len(ranks) else []
    if own and request.remake and _is_padded_less(own[0].shape, shape):
        return _in_corner(request, own[0])
    match = next((draw for draw in own if draw.shape == shape), None)
    if match is not None:
        match.taken = True
        if (
            number
            and match.state
            and math.prod(shape) > 1
            and any(each.state == match.state for each in _recorded(0)[run.steps])
        ):
            _same_noise(request, match)
    return match


def _is_padded_less(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    is_alike = len(part) == len(whole) and part[:1] == whole[:1]
    return is_alike and part != whole and all(mine <= theirs for mine, theirs in zip(part, whole))


def _in_corner(request: Request, draw: Draw) -> Any:
    """A rank pads to its own longest sample, and a replica got the whole batch's. The rank's mask fills the corner.

    That holds only if the padding is at the end, so a difference that follows is not held against NEW.
    """
    draw.taken = True
    _unaligned(request)
    mask = request.call()
    mask[tuple(map(slice, draw.shape))] = _value(request, draw)
    return mask


def enter_replica() -> None:
    """Starts where the rank's stream stood, for the sake of layers that save the state and draw again in backward."""
    if here.replica == 0:
        _for_all_replicas.clear()
    if tape.following() and (here.replica or 0) < len(tape.followed_ranks()):
        draws = _recorded(here.replica or 0)[run.steps]
        first = next((draw for draw in draws if draw.on_gpu and not draw.taken), None)
        if first is not None:
            streams.gpu().set(tape.loads(first.state))


def torch_draw(name: str, func: Hook, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> Any:
    generator = kwargs.get("generator")
    stream = streams.gpu() if on_gpu and gpus.real_count else streams.CPU
    first: Any = args[0] if args else next((each for each in kwargs.values() if isinstance(each, torch.Tensor)), None)
    bounds = [each for each in args if isinstance(each, int)] if name == "randint" else []
    request = Request(
        f"{name}({', '.join(map(str, bounds))})" if bounds else name,
        stream if generator is None else streams.of_generator(generator),
        lambda: func(*args, **kwargs),
        shape=None if name in NOISE or name == "randperm" else _shape(first),
        by_sample=name not in DRAW_INSIDE and name != "randperm",
        on_gpu=on_gpu and generator is None,
        own_seed=generator is not None,
    )
    if name in DROPOUT:
        given = {**dict(zip(("input", "p", "training"), args)), **kwargs}
        if not (given.get("p", True) and given.get("training", given.get("train", True))):
            return func(*args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key not in ("input", "inplace")}
        wide = torch.promote_types(first.dtype, torch.float32)  # a GPU draws another mask for half precision
        remake = request.remake = lambda shape: func(first.new_ones(shape, dtype=wide), *args[1:3], **options)
        request.call = lambda: remake(first.shape)
    swap = request.on_gpu and not gpus.real_count
    with _lock, streams.drawing_on_pretend_gpu() if swap else contextlib.nullcontext():
        result = _draw(request)
    if name in DROPOUT:
        return first.mul_(result) if kwargs.get("inplace") else first * result.to(first.dtype)
    return result


def _hook_library(owner: Any, name: str, stream: Stream, by_sample: bool) -> None:
    @around(owner, name)
    def draw(real: Hook, *args: Any, **kwargs: Any) -> Any:
        if here.quiet or not is_project(hook_caller()):
            return real(*args, **kwargs)
        shape = (len(args[0]),) if name == "shuffle" and args else None
        with _lock, setting(here, quiet=True):
            return _draw(Request(f"{owner.__name__}.{name}", stream, lambda: real(*args, **kwargs), shape, by_sample))


def _keep_replicas_in_backward() -> None:
    """A custom `backward` may draw too, as ShakeDrop's does."""
    node = torch.autograd.function.BackwardCFunction
    node.__init__ = lambda context: setattr(context, "_replica", here.replica)

    @around(node, "apply", "apply_boxed")
    def apply(real: Hook, context: Any, *gradients: Any) -> Any:
        with setting(here, replica=context._replica):
            return real(context, *gradients)


def install() -> None:
    streams.install()
    _keep_replicas_in_backward()
    for name in PYTHON_DRAWS:
        _hook_library(random, name, streams.PYTHON, by_sample=False)
    if streams.NUMPY:
        for name in (*NUMPY_NOISE, "shuffle", "permutation"):
            _hook_library(numpy.random, name, streams.NUMPY, by_sample=name in NUMPY_NOISE)
