"""Iterates DataLoaders in this process: lists each pass's whole order, but loads only a few of its batches."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from typing import Any, Iterator

from . import clock, pairing, randomness, samples, streams, tape
from .pairing import Pass, Pick
from .patching import torch
from .state import here, quietly, run, setting, site

data = torch.utils.data
MOST_LISTED = 2000  # batches
SURVEY_PASSES, LARGEST_SURVEY = 120, 400  # orders drawn, and samples in each

MOST_SURVEYS = 4
WORK_PER_SAMPLE = 1e7  # in multiplications that take as long

_numbers = itertools.count()
_unused: list[int] = []  # passes that gave a batch that no backward has followed yet
_loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by the number of their first pass
_first_snapshots: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_forwarded = False
_latest: int | None = None  # the pass that is being looped over
_evaluations: set[int] = set()
_to_survey: dict[int, tuple[Any, list[Any]]] = {}


def note_forward() -> None:
    global _forwarded
    _forwarded = True


def note_backward() -> None:
    """A pass trains if a backward follows one of its batches before the script has used it otherwise."""
    for number in _unused:
        run.emit_once("trains", number=number)
        tape.write("trains", number)
    _unused.clear()


def in_evaluation() -> bool:
    """Known only to a run that follows NEW."""
    return _latest in _evaluations


def in_a_pass() -> bool:
    return _latest is not None and _latest in _unused


def after_unused_pass() -> bool:
    return bool(_unused) and _forwarded


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    with streams.preserved(streams.every()), setting(here, in_loader=True):
        yield


def _drawn(loader: Any) -> list[list[Any]]:
    with setting(here, in_loader=True):
        batches = itertools.islice(loader._index_sampler, MOST_LISTED + 1)
        return [list(batch) if loader._auto_collation else [batch] for batch in batches]


def _resolved(drawn: list[list[Any]], layers: list[Any]) -> list[list[Any]]:
    with quietly():
        return [[samples.plain_index(index, layers) for index in batch] for batch in drawn]


def _in_sequence(drawn: list[list[Any]]) -> bool:
    items = [item for batch in drawn for item in batch][:-1]  # the last may be padding
    return all(type(item) is int for item in items) and items == sorted(items)


def _shortened(order: list[list[Any]], complete: bool, endless: bool) -> list[list[Any]]:
    size = run.job.size
    if size.batches is not None and len(order) > size.batches and not endless:
        run.replaced(f"each pass over a loader, by {size.batches} of its batches")
        order = [*order[: size.batches - 1], order[-1 if complete else size.batches - 1]]
    if size.samples is not None:
        most = size.samples * (run.job.gpus if run.ranks == 1 else 1)
        if any(len(batch) > most for batch in order):
            run.replaced(f"each batch, by {size.samples} samples for each GPU (the real sizes are compared)")
        order = [batch[:most] for batch in order]
    return order


class Batches:
    """The iterator of a DataLoader."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.site, self.number = loader, site(), next(_numbers)
        self.streamed = isinstance(loader.dataset, data.IterableDataset)
        self.order: list[list[Any]] | None = None
        self.in_sequence = True
        self.is_walked = False  # past its first batch
        self.widest = 0  # of the batches so far
        self.queue: collections.deque[list[Pick]] | None = None
        with quietly():
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # as torch does, for its workers
            self.stream_state = hash(tape.dumps(streams.CPU.get()))
        if loader.num_workers and not self.streamed:  # workers ask the sampler at once
            self._list()

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __del__(self) -> None:
        global _latest
        if _latest == self.number:
            _latest = None

    def _list(self) -> list[list[Any]]:
        if self.order is None and self.streamed:
            self.order = self._read_stream()
        elif self.order is None:
            self.dataset, self.layers = samples.underlying(self.loader.dataset)
            drawn = _drawn(self.loader)
            self.order, self.in_sequence = _resolved(drawn, self.layers), _in_sequence(drawn)
            self.complete = len(self.order) <= MOST_LISTED
        return self.order

    def _read_stream(self) -> list[list[Any]]:
        size, width = run.job.size, self.loader.batch_size or 1
        most = (size.steps + 4) * size.batches_per_step * width
        self.dataset = list(itertools.islice(self.loader.dataset, most + 1))
        self.complete = len(self.dataset) <= most
        count = min(most, len(self.dataset))
        order = [list(range(start, min(start + width, count))) for start in range(0, count, width)]
        return [batch for batch in order if len(batch) == width or not self.loader.drop_last]

    def _begin(self) -> collections.deque[list[Pick]]:
        order, length = self._list(), None if self.streamed else _length(self.loader)
        count = None if self.streamed else _length(self.dataset)
        name = type(self.loader.dataset if self.streamed else self.dataset).__name__
        chosen = _shortened(order, self.complete, endless=not self.complete and length is None)
        own = Pass(
            run.rank, self.number, run.steps, self.site, f"{name}({count})", order, self.complete, length, chosen
        )
        own.in_sequence, self.own = self.in_sequence, own
        tape.write("pass", own)
        others = pairing.partners(own) if tape.following() else []
        with _loading():
            catalogue = (
                list(map(samples.digest, self.dataset))
                if self.streamed
                else samples.catalogue(self.dataset, count or 0)
            )
        if catalogue and order and not self.streamed:
            self._note_if_workers_are_stale(order[0][0])
        run.emit(
            "pass",
            **{
                key: getattr(own, key)
                for key in ("number", "site", "dataset", "order", "complete", "length", "in_sequence")
            },
            needs_epoch=hasattr(self.loader.sampler, "set_epoch"),
            loader=_loaders.setdefault(self.loader, self.number),
            catalogue=catalogue,
            streamed=self.streamed,
            partners=[[each.rank, each.number] for each in others],
            whole=bool(others) and pairing.is_whole(own, others),
            stream_state=self.stream_state,
        )
        if others and not pairing.trains(others[0]):
            _evaluations.add(self.number)
        elif others and not self.streamed and own.total <= LARGEST_SURVEY and run.job.purpose == "replay":
            _to_survey.setdefault(_loaders[self.loader], (self.loader, self.layers))
        if others and (self.loader._auto_collation or pairing.is_whole(own, others)):
            return collections.deque(pairing.batches_to_follow(own, others))
        return collections.deque([Pick(item) for item in batch] for batch in chosen)

    def __next__(self) -> Any:
        global _forwarded, _latest
        if run.job.purpose == "scout" and run.steps and run.batches:
            run.end("stopped")
        if self.queue is None:
            self.queue = self._begin()
        elif not self.is_walked:
            self.is_walked = True
            run.emit("walked", number=self.number)
        if not self.queue:
            self.__del__()
            raise StopIteration
        self._note_if_uneven(self.queue[0])
        randomness.noise_in_loader = 0
        with _loading():
            picks = self.queue.popleft()
            batch = [self._load(pick) for pick in picks]
            together = self._load_together(picks)
        if randomness.noise_in_loader:
            run.emit_once("loader_noise", number=self.number, largest=randomness.noise_in_loader)
        if _forwarded:
            _unused.clear()
        _unused.append(self.number)
        _forwarded, _latest, run.started = False, self.number, True
        run.batches += 1
        run.work += WORK_PER_SAMPLE * len(batch)
        clock.tick()
        if together is not None:
            return self.loader.collate_fn(together)
        return self.loader.collate_fn(batch if self.loader._auto_collation else batch[0])

    next = __next__  # torch had this name before 1.13

    def _note_if_workers_are_stale(self, any_index: Any) -> None:
        """Persistent workers keep the dataset as it was in their first pass."""
        if self.loader.num_workers and self.loader.persistent_workers:
            index, first = _first_snapshots.get(self.loader, (any_index, None))
            with _loading(), contextlib.suppress(LookupError):  # it may have shrunk
                now = samples.snapshot(self.dataset, index)
                _first_snapshots.setdefault(self.loader, (index, now))
                if first and now[0] != first[0] and now[1] != first[1]:
                    run.emit_once("stale_workers", site=self.site)

    def _note_if_uneven(self, picks: list[Pick]) -> None:
        shares = collections.Counter(pick.source.rank for pick in picks if pick.source)
        if len(set(shares.values())) > 1 and len(picks) < self.widest:
            run.emit("uneven_batch", shares=list(shares.values()))
        self.widest = max(self.widest, len(picks))

    def _load_together(self, picks: list[Pick]) -> Any:
        is_foreign = self.streamed or any(pick.source and pick.source.dataset != self.own.dataset for pick in picks)
        if is_foreign or not self.loader._auto_collation:
            return None
        return samples.load_together(self.dataset, [pick.item for pick in picks])

    def _load(self, pick: Pick) -> Any:
        source = pick.source
        recorded = pairing.recorded_samples(source.rank).get((source.number, repr(pick.item))) if source else None
        if source and recorded and recorded[1] and (self.streamed or source.dataset != self.own.dataset):
            return tape.loads(recorded[1])  # NEW's indices mean nothing here; the catalogues are compared instead
        sample = samples.load(self.dataset, pick.item, key=self.own.step)
        if tape.recording():
            tape.write("sample", ((self.number, repr(pick.item)), (samples.digest(sample), _pickled(sample))))
        elif source and recorded and recorded[0] != samples.digest(sample):
            run.emit_once("other_sample", number=self.number, rank=source.rank)
            return tape.loads(recorded[1]) if recorded[1] else sample
        return sample


def _pickled(sample: Any) -> bytes | None:
    try:
        return tape.dumps(sample)
    except Exception:  # without workers, samples need not be picklable
        return None


def survey_samplers() -> None:
    """Draws many more orders from OLD's own samplers. This may upset them, so it comes last."""
    for number, (loader, layers) in list(_to_survey.items())[:MOST_SURVEYS]:
        batcher = loader.batch_sampler
        if run.ranks > 1 or (type(batcher) is data.BatchSampler and type(batcher.sampler) is data.SequentialSampler):
            continue
        with contextlib.suppress(Exception), quietly():
            run.emit("survey", number=number, orders=[_resolved(_drawn(loader), layers) for _ in range(SURVEY_PASSES)])


def install() -> None:
    data.DataLoader.__iter__ = lambda loader: Batches(loader)
