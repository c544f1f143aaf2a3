"""The helpers that migrated projects are given, on real gloo ranks, against the same sums done in one process."""

import contextlib
import copy
import datetime
import errno
import io
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
import types
import urllib.error
from collections import OrderedDict, UserDict, namedtuple
from importlib import resources
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.gpu.support import nccl_variables

helpers = sys.modules["all_helpers"] = types.ModuleType("all_helpers")
for file in sorted(Path(resources.files("codemods.helpers")).glob("[0-9]_*.py.in")):
    exec(compile(file.read_text(), file, "exec"), vars(helpers))

CHECKS = {}
Pair = namedtuple("Pair", "first second")


def on_ranks(check):
    CHECKS[check.__name__] = check


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_check_on_ranks(ranks, tmp_path_factory):
    run_checks("gloo", ranks, tmp_path_factory)


def run_checks(backend, ranks, tmp_path_factory):
    """Starting ranks is slow, so they run one check after another, and start again only after a failure."""
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
    pending, failures = list(CHECKS), []
    while pending:
        folder = tmp_path_factory.mktemp("ranks")
        try:
            arguments = backend, ranks, pending, folder
            torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="forkserver")
            pending = []
        except torch.multiprocessing.ProcessRaisedException as error:
            failed = [name for name in pending if (folder / name).exists()][-1]
            failures.append(f"FAILED CHECK {failed}: {error}")
            pending = pending[pending.index(failed) + 1 :]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def run_rank(rank, backend, ranks, names, folder):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    if backend == "nccl":
        os.environ.update(nccl_variables(rank))
        torch.cuda.set_device(rank % torch.cuda.device_count())
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{folder}/store", limit, world_size=ranks, rank=rank)
    for name in names:
        Path(name).touch()
        helpers.reseed(100 + rank)
        CHECKS[name](rank, ranks)
        dist.barrier()
    os._exit(0)  # freeing a gloo group can deadlock


def placed(value):
    return value.to(helpers.local_device())


def table(rows, columns=4, seed=0):
    return placed(torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)))


def network(*more):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return placed(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4), *more))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_same_step(loss_of_all, loss_of_part, rank, ranks, sizes=None):
    """Each loss takes outputs and inputs. One sees the whole batch, and the other a rank's rows under DDP."""
    sizes = sizes or [4] * ranks
    inputs, alone, spread = table(sum(sizes)), network(), DistributedDataParallel(network())
    own = inputs.split(sizes)[rank]
    expected, actual = loss_of_all(alone(inputs), inputs), loss_of_part(spread(own), own)
    expected.backward()
    actual.backward()
    assert_close(gradients(spread), gradients(alone))
    assert_close(helpers.mean_over_ranks(actual.detach()), expected.detach())


def is_same_everywhere(value):
    return all(each == value for each in helpers.from_all_ranks(value))


def is_different_everywhere(value):
    return len(set(helpers.from_all_ranks(value))) == dist.get_world_size()


@on_ranks
def plain_values_are_shared_and_added(rank, ranks):
    total = sum(range(ranks))
    assert helpers.from_rank_zero(f"run-{rank}") == "run-0"
    assert helpers.from_rank_zero(torch.tensor([rank == 0])).item() is True
    assert helpers.sum_over_ranks(rank) == total
    assert helpers.sum_over_ranks(numpy.array([rank, 1])).tolist() == [total, ranks]
    assert helpers.mean_over_ranks(float(rank)) == total / ranks
    own = torch.tensor(rank)
    assert (helpers.sum_over_ranks(own).item(), own.item()) == (total, rank)


@contextlib.contextmanager
def collectives(expected):
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    assert dist.group.WORLD._get_sequence_number_for_group() - before == expected


@on_ranks
def numbers_and_decisions_take_one_exchange(rank, ranks):
    halves = 0.5 if rank == 1 else 0  # a total that nothing was added to is still an integer
    with collectives(5):
        assert helpers.decided_by_rank_zero(numpy.True_ if rank == 0 else None) is True
        assert helpers.sum_over_ranks(halves) == 0.5
        assert repr(helpers.sum_over_ranks(numpy.float32(2))) == repr(numpy.float32(2 * ranks))
        assert repr(helpers.sum_over_ranks(True)) == repr(ranks)
        assert repr(helpers.gather_totals(2, 1.0, halves)) == repr([2 * ranks, float(ranks), 0.5])
    assert_close(helpers.gather_totals(1, torch.ones(2)), [ranks, torch.full((2,), float(ranks))])


@on_ranks
def a_batch_size_must_divide(rank, ranks):
    assert helpers.per_rank(12) * ranks == 12
    assert [helpers.workers_per_rank(each) for each in (0, 1, 6)] == [0, 1, 6 // ranks]
    with pytest.raises(SystemExit, match="batch of 7 does not divide"):
        helpers.per_rank(7)


@on_ranks
def a_ratio_of_sums(rank, ranks):
    def ratio(total):
        return lambda out, x: total((out.sigmoid() * (x > 0)).sum()) / total(out.sigmoid().sum())

    assert_same_step(ratio(lambda each: each), ratio(helpers.sum_over_ranks), rank, ranks)


@on_ranks
def a_batch_statistic_that_each_sample_uses(rank, ranks):
    def centred(mean):
        return lambda out, x: ((out - mean(out.mean(0))) * x).exp().mean()

    assert_same_step(centred(lambda each: each), centred(helpers.mean_over_ranks), rank, ranks)


@on_ranks
def a_gathered_statistic_that_each_sample_uses(rank, ranks):
    def scaled(gather):
        return lambda out, x: F.mse_loss(out / gather(out).abs().max(), x)

    assert_same_step(scaled(lambda each: each), scaled(helpers.gather_batch), rank, ranks)


@on_ranks
def masked_means_where_one_rank_has_no_term(rank, ranks):
    def mask(x):
        return (x > 0) & ~torch.isin(x, table(4 * ranks)[:4])

    def masked(criterion):
        return lambda out, x: criterion(out[mask(x)], x[mask(x)])

    by_mean = masked(lambda out, x: helpers.whole_batch_mean((out - x).abs()))
    by_loss = masked(lambda out, x: helpers.whole_batch_loss(nn.L1Loss(), out, x))
    for loss in (by_mean, by_loss):
        assert_same_step(masked(F.l1_loss), loss, rank, ranks)


@on_ranks
def class_losses(rank, ranks):
    weight = placed(torch.tensor([1.0, 2.0, 5.0, 0.5]))

    def check(criterion, targets=lambda x: x.argmax(1), **options):
        assert_same_step(
            lambda out, x: criterion(out, targets(x), **options),
            lambda out, x: helpers.whole_batch_class_loss(criterion, out, targets(x), **options),
            rank,
            ranks,
        )

    check(nn.CrossEntropyLoss(weight))
    check(nn.CrossEntropyLoss(weight, ignore_index=1, label_smoothing=0.1))
    check(F.nll_loss, weight=weight, ignore_index=0)
    check(F.cross_entropy, lambda x: x.softmax(1), weight=weight)
    check(F.cross_entropy, lambda x: x.argmax(1).masked_fill(torch.isin(x[:, 0], table(4 * ranks)[:4]), -100))


@on_ranks
def uneven_gathers_carry_gradients(rank, ranks):
    def contrast(out, x):
        return F.cross_entropy(out @ x.t(), placed(torch.arange(len(x))))

    for sizes in ([3, 1, 2], [2, 0, 5]):
        assert_same_step(contrast, lambda *own: contrast(*helpers.gather_batch(own)), rank, ranks, sizes[:ranks])


@on_ranks
def equal_parts_are_gathered_in_one_exchange(rank, ranks):
    def loss(gather):
        def of(out, x):
            rows, squares, targets = gather(out, out.t().square().t(), x)
            diagonal = placed(torch.arange(len(rows)))
            return F.cross_entropy(rows.mul_(2) @ (squares + targets).t(), diagonal) + out.mean()

        return lambda out, x: of(out.clone(), x)

    assert_same_step(loss(lambda out, *rest: (out.clone(), *rest)), loss(helpers.gather_equal), rank, ranks)
    with collectives(1):
        rows, constants = helpers.gather_equal(table(2).requires_grad_(), table(2, 3))
        rows.sum().backward()
    assert not constants.requires_grad
    whole = helpers.gather_equal({"pair": Pair(torch.tensor(rank).short(), torch.tensor([rank == 1])), "name": "a"})
    assert whole["name"] == "a"
    assert_close(whole["pair"], Pair(torch.arange(ranks).short(), torch.arange(ranks) == 1))


@on_ranks
def gathers_keep_structure_and_types(rank, ranks):
    whole = helpers.gather_batch({"pair": Pair(torch.tensor(rank), torch.tensor([rank == 1])), "name": "train"})
    assert whole["name"] == "train"
    assert_close(whole["pair"].first, torch.arange(ranks))
    assert_close(whole["pair"].second, torch.arange(ranks) == 1)
    with pytest.raises(RuntimeError, match="Cannot join"):
        helpers.gather_batch(torch.zeros(2, rank + 1))


@on_ranks
def missing_gradients_are_averaged_as_zeros(rank, ranks):
    everywhere, on_one, nowhere = (nn.Parameter(torch.ones(2)) for _ in range(3))
    wrapped = DistributedDataParallel(placed(nn.Linear(1, 1, bias=False)))
    (everywhere.sum() * rank + (on_one.sum() if rank == 1 else 0)).backward()
    wrapped.module.weight.grad = placed(torch.full((1, 1), float(rank)))
    optimizer = torch.optim.SGD([{"params": [everywhere, nowhere]}, {"params": [on_one, *wrapped.parameters()]}], lr=1)
    with collectives(1):
        helpers.average_gradients(optimizer, besides=[wrapped])
    assert_close(everywhere.grad, torch.full((2,), (ranks - 1) / 2))
    assert_close(on_one.grad, torch.full((2,), 1 / ranks))
    assert nowhere.grad is None  # or weight decay would start to move it
    assert wrapped.module.weight.grad.item() == rank


@on_ranks
def sparse_gradients_are_averaged(rank, ranks):
    embedding = placed(nn.Embedding(3, 1, sparse=True))
    embedding(placed(torch.tensor([rank]))).sum().backward()
    helpers.average_gradients(torch.optim.SparseAdam(embedding.parameters()))
    assert embedding.weight.grad.is_sparse
    assert_close(embedding.weight.grad.to_dense().flatten().cpu(), (torch.arange(3) < ranks) / ranks)


@on_ranks
def a_replica_starts_from_rank_zero_and_keeps_its_statistics(rank, ranks):
    replica = helpers.Replica(placed(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))))
    assert all(key.startswith("module.") for key in replica.state_dict())
    replica(table(4, seed=rank))
    on_main = helpers.from_rank_zero(replica.module[1].running_mean.tolist())
    assert is_same_everywhere(replica.eval()(table(4)).tolist())
    assert replica.module[1].running_mean.tolist() == on_main


@on_ranks
def shared_buffers_are_rank_zeros_after_a_training_pass(rank, ranks):
    alone = placed(nn.BatchNorm1d(4))
    model = helpers.with_shared_buffers(DistributedDataParallel(copy.deepcopy(alone)))
    model(table(4, seed=rank)).sum().backward()
    alone(table(4, seed=0))
    assert_close(model.module.state_dict(), alone.state_dict())


@on_ranks
def rank_zero_chooses_any_number_of_samples(rank, ranks):
    assert helpers.chosen_by_rank_zero(torch.arange(2 + rank)) == [0, 1]


@on_ranks
def all_go_by_rank_zeros_result_whatever_its_shape(rank, ranks):
    result = helpers.result_on_rank_zero({"boxes": [placed(torch.ones(2 + rank)) + rank], "name": "a"})
    assert_close(result["boxes"], [placed(torch.ones(2))])


@on_ranks
def hand_made_synchronised_norms_become_torchs_on_a_gpu(rank, ranks):
    class HandMade(nn.BatchNorm1d):
        __data_parallel_replicate__ = None

    alone, inputs = network(HandMade(4)), table(4 * ranks)
    spread = helpers.native_sync_batchnorm(copy.deepcopy(alone))
    if torch.cuda.is_available():
        assert_close(helpers.gather_batch(spread(inputs.chunk(ranks)[rank])), alone(inputs))
        assert_close(spread.state_dict(), alone.state_dict())
    else:
        assert type(spread[-1]) is HandMade


@on_ranks
def a_checkpoint_loads_where_it_was_saved_from(rank, ranks):
    state = {"weights": table(2), "generator": torch.get_rng_state()}
    torch.save(state, f"{rank}.pt")
    assert_close(torch.load(f"{rank}.pt", map_location=helpers.to_own_gpu), state)


def whole_batch_models(module, **options):
    yield helpers.WholeBatchDDP(copy.deepcopy(module), **options)
    yield helpers.WholeBatchReplica(copy.deepcopy(module), **options)


def assert_same_as_chunks(loss, module, inputs, ranks, dim=0):
    """`loss` takes a model and the whole batch. The reference splits the batch as DataParallel does."""
    alone, expected_inputs = copy.deepcopy(module), inputs.clone().requires_grad_()
    expected = loss(lambda x: torch.cat([alone(part) for part in x.chunk(ranks, dim)], dim), expected_inputs)
    expected.backward()
    for model in whole_batch_models(module, dim=dim):
        actual_inputs = inputs.clone().requires_grad_()
        actual = loss(model, actual_inputs)
        actual.backward()
        helpers.average_gradients(
            torch.optim.SGD(model.parameters()), [model] * isinstance(model, DistributedDataParallel)
        )
        assert_close(actual, expected)
        assert_close(gradients(model), gradients(alone))
        assert_close(actual_inputs.grad, expected_inputs.grad)


def all_pairs(model, x):
    out = model(x).flatten(1)
    return (out @ out.t()).logsumexp(1).sum()


@on_ranks
def whole_batch_wrappers_split_like_data_parallel(rank, ranks):
    for rows in (6, 7, 4, 1):  # 4 rows on 3 ranks, and 1 on any number, leave a rank without a chunk
        assert_same_as_chunks(all_pairs, network(), table(rows), ranks)
    assert_same_as_chunks(all_pairs, network(nn.BatchNorm1d(4)), table(12), ranks)
    assert_same_as_chunks(all_pairs, network(nn.Softmax(1)), table(12).view(2, 6, 4), ranks, dim=1)


@on_ranks
def whole_batch_wrappers_can_be_differentiated_twice(rank, ranks):
    def penalised(model, x):
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).pow(2).mean() + slope.std(0).sum()

    for rows in (6, 7):
        assert_same_as_chunks(penalised, network(), table(rows), ranks)


@on_ranks
def whole_batch_wrappers_give_a_loss_for_each_replica(rank, ranks):
    class WithLoss(nn.Linear):
        def forward(self, x, scale):
            return {"loss": super().forward(x).sum() * scale}

    module, x = placed(WithLoss(4, 1)), table(6)
    for model in whole_batch_models(module):
        expected = torch.stack([model.module(part, 2)["loss"] for part in x.chunk(ranks)])
        assert_close(model(x, scale=2)["loss"], expected)


@on_ranks
def whole_batch_wrappers_refuse_different_batches(rank, ranks):
    for model in whole_batch_models(network()):
        with pytest.raises(RuntimeError, match="same batch"):
            model(table(6, seed=rank))


@on_ranks
def whole_batch_dropout_differs_by_rank_and_keeps_the_ranks_in_step(rank, ranks):
    helpers.share_random_state()
    parts = helpers.WholeBatchReplica(nn.Dropout())(torch.ones(ranks, 64))
    assert len(parts.unique(dim=0)) == ranks
    assert is_same_everywhere(draws())


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item(), torch.rand_like(table(1, 1)).item()


@on_ranks
def random_state_is_shared_and_parted(rank, ranks):
    assert helpers.shared_seed() == 100
    helpers.share_random_state()
    assert is_same_everywhere(draws())
    with helpers.own_randomness():
        assert all(map(is_different_everywhere, draws()))
    assert is_same_everywhere(draws())
    helpers.seed_ranks_apart()
    assert all(map(is_different_everywhere, draws()))


def joined(loader):
    return [torch.cat(parts).tolist() for parts in zip(*helpers.from_all_ranks(list(loader)), strict=True)]


@on_ranks
def shards_make_up_the_batches_of_rank_zero(rank, ranks):
    data = torch.arange(21)
    helpers.ShardedBatchSampler.rank_zero_draws = True
    for options in (
        {"batch_size": 6},
        {"batch_size": 6, "shuffle": True},
        {"batch_size": 6, "shuffle": True, "drop_last": True},
        {"batch_size": 6, "sampler": WeightedRandomSampler(torch.arange(21.0), 18)},
        {"batch_sampler": BatchSampler(RandomSampler(data), 7, False)},
        {"batch_sampler": [torch.arange(5), torch.arange(5, 9)]},
    ):
        loader = DataLoader(data, **options)
        for _ in range(2):
            with torch.random.fork_rng():
                expected = helpers.from_rank_zero([each.tolist() for each in loader])
            assert joined(helpers.shard(loader)) == expected
        assert len(helpers.shard(loader)) == len(loader)
        assert helpers.shard(helpers.shard(loader)) is helpers.shard(loader)
    helpers.ShardedBatchSampler.rank_zero_draws = False


@on_ranks
def torchs_samplers_need_no_exchange_after_the_first_pass(rank, ranks):
    data, odd = torch.arange(24), list(range(1, 24, 2))
    for sampler, pool in (
        (RandomSampler(data), list(range(24))),
        (SubsetRandomSampler(numpy.array(odd)), odd),
        (WeightedRandomSampler(data % 2, 12, replacement=False), odd),
    ):
        loader = helpers.shard(DataLoader(data, 6, sampler=sampler))
        first = joined(loader)
        with collectives(0):
            parts = list(loader)
        second = joined(parts)
        assert first != second
        assert sorted(numpy.ravel(first)) == sorted(numpy.ravel(second)) == pool


@on_ranks
def rank_zero_draws_from_a_pool_that_differs_or_changes(rank, ranks):
    def drawn(loader):
        return sorted(numpy.ravel(joined(helpers.shard(loader))))

    data, own = torch.arange(24), list(range(rank, rank + 6))
    assert drawn(DataLoader(data, 6, sampler=SubsetRandomSampler(own))) == list(range(6))
    pool = list(range(10, 16))
    loader = DataLoader(data, 6, sampler=SubsetRandomSampler(pool))
    assert drawn(loader) == pool
    pool[:] = [each + 1 for each in own]
    assert drawn(loader) == list(range(1, 7))


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([random.random(), numpy.random.rand(), torch.rand(())])


@on_ranks
def workers_that_are_given_one_seed_draw_apart_on_each_rank(rank, ranks):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": lambda _: helpers.reseed(1)}
    loader = helpers.shard(DataLoader(Noisy(), 6, **options))
    first, second = (torch.cat([helpers.gather_rows(part) for part in loader]) for _ in range(2))
    assert first.unique().numel() == 12 * 3
    assert_close(first, second)  # as in one process, where each pass began with that seed


@on_ranks
def no_rank_sits_out_a_short_batch(rank, ranks):
    assert joined(helpers.shard(DataLoader(torch.arange(7), 6))) == [list(range(6)), [6] * ranks]


@on_ranks
def a_sampler_may_be_long_or_endless(rank, ranks):
    assert sum(1 for _ in helpers.ShardedBatchSampler([range(ranks)] * 2000)) == 2000
    endless = iter(helpers.ShardedBatchSampler(iter(lambda: range(ranks), None)))
    assert [next(endless) for _ in range(1001)] == [[rank]] * 1001


@on_ranks
def whole_batches_are_those_of_one_process(rank, ranks):
    def centred(samples):
        rows = torch.stack([row for (row,) in samples])
        return rows - rows.mean(0)

    records = [{"row": row, "name": f"n{i}", "pair": Pair(i, f"p{i}")} for i, row in enumerate(table(11))]
    for loader in (DataLoader(records, 6), DataLoader(TensorDataset(table(11)), 6, collate_fn=centred)):
        assert repr(list(helpers.WholeBatches(loader))) == repr(list(loader))


@on_ranks
def whole_batches_keep_the_types_of_their_parts(rank, ranks):
    for kind in (OrderedDict, UserDict, types.MappingProxyType):
        loader = DataLoader([kind({"row": row, "depth": row.abs().to(torch.uint16)}) for row in table(11)], 6)
        assert repr(list(helpers.WholeBatches(loader))) == repr(list(loader))
    samples = [(row.bfloat16(), row.to_sparse(), row.clone().requires_grad_()) for row in table(6)]
    loader = DataLoader(samples, 6, collate_fn=lambda batch: [[each.to_dense().tolist() for each in s] for s in batch])
    assert list(helpers.WholeBatches(loader)) == list(loader)


@on_ranks
def two_passes_over_whole_batches_may_overlap(rank, ranks):
    loader = DataLoader(torch.arange(13), 6, num_workers=ranks)
    first, second = iter(helpers.WholeBatches(loader)), iter(helpers.WholeBatches(loader))
    begun = next(first)
    assert_close(list(second), list(loader))
    assert_close([begun, *first], list(loader))


@on_ranks
def whole_batches_keep_a_short_batch_short(rank, ranks):
    loader = DataLoader(torch.arange(7), 6)
    assert_close(list(helpers.WholeBatches(loader)), list(loader))


@on_ranks
def one_rank_writes_and_goes_first(rank, ranks):
    with helpers.main_process_first():
        if helpers.is_main_process():
            time.sleep(0.1)  # lets a rank that is not held back get ahead
        with open(helpers.path_on_main("log"), "a") as log:
            log.write(f"opened by {rank}, ")
        assert Path("log").read_text().startswith("opened by 0")
    helpers.main_only(Path("saved").write_text)(str(rank))
    helpers.wait_for_main_process()
    assert (Path("log").read_text(), Path("saved").read_text()) == ("opened by 0, ", "0")


@on_ranks
def a_sampler_is_asked_for_no_more_than_is_used(rank, ranks):
    indices = iter(range(60))
    helpers.ShardedBatchSampler.ahead = 1
    first = next(iter(helpers.shard(DataLoader(torch.arange(60), 6, sampler=indices))))
    helpers.ShardedBatchSampler.ahead = 1000
    assert joined([first]) == [list(range(6))]
    assert next(indices) == 6


@on_ranks
def an_iterator_of_whole_batches_has_a_length(rank, ranks):
    batches = iter(helpers.WholeBatches(DataLoader(torch.arange(12), 6)))
    assert len(batches) == 2
    assert [batches.next().tolist(), *(each.tolist() for each in batches)] == [[*range(6)], [*range(6, 12)]]


def test_an_ordered_set_keeps_its_order_through_every_operation():
    first, second = helpers.OrderedSet("dcba"), helpers.OrderedSet("eac")
    combined = first | second, first - second, first.difference("ac"), first.intersection(second), first.union("za")
    assert ["".join(each) for each in combined] == ["dcbae", "db", "db", "ca", "dcbaz"]


@on_ranks
def every_rank_gets_the_outcome_of_what_rank_zero_runs(rank, ranks):
    def refuse():
        raise urllib.error.HTTPError("address", 404, "gone", None, io.BufferedReader(io.BytesIO()))

    assert helpers.once_for_all(lambda number: number)(rank + 5) == 5
    with pytest.raises(FileNotFoundError) as missing:
        helpers.once_for_all(shutil.rmtree)("no such folder")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        helpers.once_for_all(subprocess.check_call)([sys.executable, "-c", "exit(3)"])
    with pytest.raises(urllib.error.HTTPError) as refused:
        helpers.once_for_all(refuse)()
    assert (missing.value.errno, failed.value.returncode, refused.value.code) == (errno.ENOENT, 3, 404)


@on_ranks
def a_download_that_fails_leaves_the_ranks_in_step(rank, ranks):
    with pytest.raises(OSError, match="offline"), helpers.main_process_first():
        raise OSError("offline")
    assert helpers.from_rank_zero(rank) == 0


@on_ranks
def a_silent_logger_takes_items(rank, ranks):
    run = helpers.Silent()
    run["settings"] = 1
    assert run["loss"].append(1) is run
    assert list(run) == []
