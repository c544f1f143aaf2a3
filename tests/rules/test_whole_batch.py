import pytest

from tests.properties.programs import Recipe
from tests.properties.shapes import LOSSES
from tests.rules.support import assert_rewritten, case
from tests.support import migrate

COLLECTIVES = ("!over_ranks", "!gather_batch", "!whole_batch", "!WholeBatch", "!get_world_size")
TOTAL = {"setup": "total = 0", "update": "opt.zero_grad()\nloss.backward()\nopt.step()\ntotal += loss.item()"}
MEANS_OF_SAMPLES = {"mean", "sum-by-size", "batchmean", "focal", "row-norm"}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_plain_mean_over_samples_is_left_as_it_is(name):
    outcome = migrate(Recipe(loss=name).files())
    assert outcome.status == "migrated"
    assert outcome.codes.isdisjoint({"DDP130", "DDP131", "DDP132"}) == (name in MEANS_OF_SAMPLES)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("printed-total", *COLLECTIVES, after_epoch="print(total / len(loader))", **TOTAL),
        case("penalty-on-weights", *COLLECTIVES, loss="loss = out.mean() + model.module.head.weight.norm()"),
        case("mean-of-replica-losses", *COLLECTIVES, forward="out = model(x)", loss="loss = out.mean()"),
        case("sum", "(loss * get_world_size()).backward()", loss="loss = F.mse_loss(out, x, reduction='sum')"),
        case("old-sum", "(loss * get_world_size()).backward()", loss="loss = F.mse_loss(out, x, size_average=False)"),
        case("mask", "sum_over_ranks((x > 0).sum())", loss="loss = (out * (x > 0)).sum() / (x > 0).sum()"),
        case(
            "weights",
            "whole_batch_class_loss(F.cross_entropy,",
            loss="loss = F.cross_entropy(out, y, weight=torch.rand(4))",
        ),
        case("pairs", "DDP131", "gather_batch(", loss="loss = (out @ out.t()).logsumexp(1).mean()"),
        case(
            "batch-size-in-a-shape",
            "per_rank(size)",
            "!randn(size",
            top="size = 8",
            loader="loader = DataLoader(data, batch_size=size, shuffle=True)",
            loss="loss = F.mse_loss(out, torch.randn(size, 4))",
        ),
        case("mixup", "DDP132", "WholeBatches(loader)", forward="out = model(x + x[torch.randperm(len(x))])"),
        case(
            "plateau",
            "plateau.step(mean_over_ranks(total))",
            optimizer="opt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
            "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)",
            after_epoch="plateau.step(total)",
            **TOTAL,
        ),
        case("early-stop", "mean_over_ranks(total) < 1", after_epoch="if total < 1:\n    break", **TOTAL),
        case("skip", "DDP130", loss="loss = F.cross_entropy(out, y)\nif loss.item() > 9:\n    continue"),
        case(
            "time-limit",
            "DDP133",
            "from_rank_zero(",
            setup="start = time.time()",
            after_epoch="if time.time() - start > 3600:\n    break",
        ),
        case(
            "count-over-the-dataset-length",
            "sum_over_ranks(hits)",
            setup="hits = 0",
            loss="loss = F.cross_entropy(out, y)\nhits += (out.argmax(1) == y).sum().item()",
            end="torch.save({'accuracy': hits / len(data)}, 'result.pt')",
        ),
        case(
            "sampler-weights-follow-the-losses",
            "DDP13",
            loader="hard = torch.utils.data.WeightedRandomSampler(torch.ones(32), 32)\n"
            "loader = DataLoader(data, 8, sampler=hard)",
            loss="loss = out.mean()\nhard.weights[y.cpu()] = out[:, 0].detach().abs().cpu()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)
