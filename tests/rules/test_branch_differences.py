"""A DDP branch that trains otherwise than the DataParallel beside it, for another reason than the number of GPUs."""

import pytest

from tests.rules.support import case
from tests.support import migrate
from tests.two_branches import ON_RANKS, OWN_SAMPLER, SCORE, SGD, START, in_both, loader, two_branches, two_loaders

ALONE = "if args.local_rank == -1:\n    "
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), {})"
SUMMED = f"{ON_RANKS}for each in net.parameters():\n        dist.all_reduce(each.grad)\n"
BY_RANK = "Subset(train_set, range(dist.get_rank(), 24, dist.get_world_size()))"
BATCHER = """
class Batches(Sampler):
    def __init__(self, sampler, size):
        self.sampler, self.size = sampler, size
    def __iter__(self):
        return iter(BatchSampler(self.sampler, self.size, False))
order = RandomSampler(train_set) if args.local_rank == -1 else DistributedSampler(train_set)
loader = DataLoader(train_set, batch_sampler=Batches(order, {}))
"""
WARM_UP = "if args.local_rank != -1 and not epoch:\n    opt.param_groups[0]['lr'] = 0"
CRITERION = "criterion = nn.CrossEntropyLoss({})"
LOSS = "loss = F.cross_entropy(model(x), y{})"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("rate", "differs between", optimizer=SGD.format("0.1 if args.local_rank == -1 else 0.4")),
        case("batch-size", "differs between", loader=loader("12 if args.local_rank == -1 else args.size")),
        case("factor-of-the-loss", "differs between", backward="if gpus > 1:\n    loss = loss / 2\nloss.backward()"),
        case("sum-of-the-losses", "differs between", backward="if gpus > 1:\n    loss = loss.sum()\nloss.backward()"),
        case("term", "differs between", backward=f"{ON_RANKS}loss = loss + net[0].weight.sum()\nloss.backward()"),
        case("reduction", "differs between", loss=in_both(LOSS.format(", reduction='sum'"), LOSS.format(""))),
        case(
            "accumulation",
            "differs between",
            before="every = 2 if args.local_rank == -1 else 1",
            step="if epoch % every == 0:\n    opt.step()",
        ),
        case("momentum", "other settings", optimizer=in_both(SGD.format("0.1"), SGD.format("0.1, momentum=0.9"))),
        case("limit", "other settings", step=in_both(CLIP.format(1), CLIP.format(2)) + "\nopt.step()"),
        case("optimizer", "an optimizer", optimizer=f"{ON_RANKS}opt = torch.optim.Adam(net.parameters())"),
        case("rate-by-hand", "change of the optimizer", before=f"{ON_RANKS}opt.param_groups[0]['lr'] *= 4"),
        case("clipping-on-ranks", "ranks have clipping", step=f"{ON_RANKS}{CLIP.format(1)}\nopt.step()"),
        case("clipping-alone", "DataParallel had clipping", step=f"{ALONE}{CLIP.format(1)}\nopt.step()"),
        case("freezing", "freezing", net=f"{ALONE}net[0].weight.requires_grad = False"),
        case("first-weights", "first weights", net=f"{ALONE}nn.init.zeros_(net[0].weight)"),
        case("criterion", "other settings", before=in_both(CRITERION.format("reduction='sum'"), CRITERION.format(""))),
        case("layer", "a layer", net=f"{ON_RANKS}net[1] = nn.GroupNorm(2, 8)"),
        case("gradients-added-up", "adds up gradients", step=f"{SUMMED}opt.step()"),
        case("two-batch-sizes", "not the one", loader=two_loaders("args.size", "24")),
        case("two-datasets", "this dataset", loader=two_loaders(12, 12).replace("train_set", "val_set", 2)),
        case("collate-function", "collate_fn", loader=two_loaders(12, 12, ", collate_fn=default_collate")),
        case(
            "part-for-good",
            "keeps one part",
            loader=f"{ON_RANKS}train_set = {BY_RANK}\nloader = DataLoader(train_set, 12)",
        ),
        case("own-batch-sampler", "as many samples", loader=BATCHER.format("args.size")),
    ],
)
def test_needs_a_person(parts, expected):
    outcome = migrate(two_branches(**parts))
    assert outcome.blockers == {"DDP134"}
    assert any(expected[0] in each.message for each in outcome.findings if each.code == "DDP134")


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("warm-up", "DDP128", new_epoch=WARM_UP),
        case("own-sampler", "DDP127", data=OWN_SAMPLER, loader=loader(ranks="Part()")),
        case("fewer-batches", "DDP128", step="opt.step()\nif args.local_rank != -1 and epoch:\n    break"),
        case("more-batches", "DDP194", step="opt.step()\nif args.local_rank == -1 and epoch:\n    break"),
        case(
            "own-sampler-for-an-evaluation",
            "DDP334",
            data=OWN_SAMPLER,
            val_loader="val_loader = DataLoader(val_set, 3, sampler=Part())",
            evaluate=f"print({SCORE})",
        ),
        case(
            "keys-through-a-variable",
            "DDP105",
            save="kept = model if args.local_rank == -1 else model.module\ntorch.save(kept.state_dict(), 'net.pt')",
        ),
        case("judge-that-only-data-parallel-had", save=f"{ALONE}print(nn.Linear(6, 3).requires_grad_(False))"),
        case(
            "keys-by-the-attribute",
            save="kept = model.module if hasattr(model, 'module') else model\ntorch.save(kept.state_dict(), 'net.pt')",
        ),
        case("first-weights-averaged", before=f"{ON_RANKS}net[0].weight.data.div_(dist.get_world_size())"),
        case("mean-of-the-losses", backward="if gpus > 1:\n    loss = loss.mean()\nloss.backward()"),
        case("optimizer-in-each-arm", optimizer=in_both(SGD.format("args.rate"), SGD.format("lr=args.rate"))),
        case("clipping-in-each-arm", step=in_both(CLIP.format(1), CLIP.format("max_norm=1")) + "\nopt.step()"),
        case("gradients-averaged", step=f"{SUMMED}        each.grad /= dist.get_world_size()\nopt.step()"),
        case("test-that-held-before", optimizer=SGD.format("0.1 if gpus > 0 else 0.01")),
        case("own-batch-sampler", loader=BATCHER.format("6 * gpus")),
    ],
)
def test_warnings_that_are_left(parts, expected):
    outcome = migrate(two_branches(**parts))
    assert outcome.status == "migrated", outcome.findings
    left = {each.code for each in outcome.findings if each.severity != "note" and not each.fixed}
    assert left - {"DDP124"} == set(expected)


JOIN = "dist.init_process_group('nccl')"
SWITCHES = {
    "environment": f"args.ddp = 'RANK' in os.environ\nif args.ddp:\n    {JOIN}",
    "early-return": f"def start():\n    if 'RANK' not in os.environ:\n        return False\n    {JOIN}\n"
    "    return True\nargs.ddp = start()",
    "attempt": f"try:\n    {JOIN}\n    args.ddp = True\nexcept ValueError:\n    args.ddp = False",
}


def switched(start, **parts):
    source = two_branches(start=START.partition("if args.local_rank")[0] + f"gpus = 2\n{start}", **parts)
    return source.replace("args.local_rank != -1", "args.ddp").replace("args.local_rank == -1", "not args.ddp")


@pytest.mark.parametrize("start", SWITCHES.values(), ids=SWITCHES)
def test_any_switch_parts_the_branches_inside_the_loop_too(start):
    assert migrate(switched(start)).status == "migrated"
    assert migrate(switched(start, backward=f"{ON_RANKS}loss = loss / 4\nloss.backward()")).blockers == {"DDP134"}


def test_a_save_for_want_of_the_branch_is_left_to_rank_0():
    start = f"args.ddp = args.size > 12\nif args.ddp:\n    {JOIN}"
    outcome = migrate(switched(start, save="if not args.ddp or dist.get_rank() == 0:\n    torch.save(X, 'x.pt')"))
    assert "is_main_process()" in outcome.code()
