"""Which way the tests go that choose between a script's DataParallel and DDP code of its own."""

import pytest

from tests.rules.support import assert_left_alone, assert_rewritten, case
from tests.support import assert_sound, migrate
from tests.two_branches import one_branch

DECAY = "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, total)"
TOP = """
import library
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler
args = argparse.ArgumentParser().parse_args()
"""
JOIN = "dist.init_process_group('nccl')"
BY_OPTION = f"if args.ddp:\n    {JOIN}"
BY_ENVIRONMENT = f"""
def start(args):
    if 'RANK' in os.environ:
        args.gpu = int(os.environ['LOCAL_RANK'])
    elif 'SLURM_PROCID' in os.environ:
        args.gpu = 0
    else:
        args.ddp = False
        return
    args.ddp = True
    torch.cuda.set_device(args.gpu)
    {JOIN}
start(args)
"""
STAYS_OFF = ("init_distributed()", "shard(DataLoader(data, 8,", "DDP193", "!DDP124")
TAKES_OVER = ("!init_distributed()", "per_rank(8)", "DDP124", "!nn.DataParallel")


def switch(name, start, test, *expected):
    return case(
        name,
        *expected,
        top=TOP + start,
        loader=f"sampler = DistributedSampler(data) if {test} else None\n"
        "loader = DataLoader(data, 8, shuffle=sampler is None, sampler=sampler)",
        model=f"model = Net().cuda()\nif {test}:\n    model = DDP(model)\nelse:\n    model = nn.DataParallel(model)",
    )


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        switch("one-option", BY_OPTION, "args.ddp", *STAYS_OFF),
        switch("copied-settings", f"{BY_OPTION}\nown = library.copy(args)", "own['ddp']", *STAYS_OFF),
        switch("another-name", f"{BY_OPTION}\nown = library.copy(args)", "own.many", *STAYS_OFF),
        switch("another-comparison", f"if args.mode == 'ddp':\n    {JOIN}", "args.mode != 'dp'", *STAYS_OFF),
        switch("a-library-starts-it", "if args.ddp:\n    library.start()", "args.ddp", *STAYS_OFF),
        switch("two-ways", f"{BY_OPTION}\nelif args.slurm:\n    {JOIN}", "args.ddp or args.slurm", *STAYS_OFF),
        switch(
            "early-return",
            f"def start():\n    if not args.ddp:\n        return\n    {JOIN}\nstart()",
            "args.ddp",
            *STAYS_OFF,
        ),
        switch("environment", BY_ENVIRONMENT, "args.ddp", *TAKES_OVER),
        switch(
            "slurm-or-local-rank",
            f"if args.port:\n    {JOIN}\nelif args.local_rank != -1 and not args.cpu:\n    {JOIN}",
            "args.local_rank != -1",
            *TAKES_OVER,
        ),
        switch("tried", f"try:\n    {JOIN}\n    ddp = True\nexcept ValueError:\n    ddp = False", "ddp", *TAKES_OVER),
        switch("asks-for-the-group", BY_OPTION, "dist.is_initialized()", "DDP114"),
        switch("asks-for-a-sure-group", f"if 'RANK' in os.environ:\n    {JOIN}", "dist.is_initialized()", "!DDP114"),
        case(
            "no-wrapper-is-a-third-mode",
            "if args.mode == 'dp' or get_world_size() > 1",
            top=TOP,
            model="model = Net().cuda()\nif args.mode == 'dp':\n    model = nn.DataParallel(model)\n"
            "elif args.mode == 'ddp':\n    model = DDP(model)",
        ),
    ],
)
def test_switch(slots, expected):
    assert_rewritten(slots, expected)


def test_a_call_that_trains_and_that_rank_zero_evaluates_with_leaves_its_wrapper_without_gradients():
    outcome = migrate(
        one_branch(
            before="def run(x):\n    return model(x.cuda())",
            loss="loss = F.cross_entropy(run(x), y)",
            evaluate="if not dist.is_initialized() or dist.get_rank() == 0:\n    print(run(X))",
        )
    )
    assert "return (model if torch.is_grad_enabled() else " in outcome.code()
    assert_sound(outcome)


OFF = """
if args.url:
    args.world = int(os.environ['WORLD_SIZE'])
args.ddp = args.world > 1 or args.many
gpus, total, sampler = torch.cuda.device_count(), args.total, None
if args.ddp:
    dist.init_process_group()
    sampler = DistributedSampler(train_set)
"""


@pytest.mark.parametrize(
    "change",
    [
        "if args.ddp:\n    total = int(total / gpus)",
        "if args.ddp:\n    total = total * gpus",
        "if args.many and args.node == 0:\n    total = total * gpus",
        "if sampler is not None:\n    total = total * gpus",
        "total = total * (gpus if args.ddp else 1)",
    ],
)
def test_the_numbers_of_a_branch_that_stays_off_are_not_the_old_ones(change):
    outcome = migrate(one_branch(before=f"{OFF}{change}\n{DECAY}"))
    assert outcome.status == "migrated"
    assert "DDP193" in outcome.codes
    assert f"{change}\n{DECAY}" in outcome.code()


OPTIONAL_GROUP = """
import argparse, torch
args = argparse.ArgumentParser().parse_args()
def work(gpu):
    model = torch.nn.Linear(4, 4)
    if args.spawn:
        torch.distributed.init_process_group("nccl")
    if gpu is None:
        model = torch.nn.DataParallel(model)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.utils.data.DataLoader(args.rows, 8):
        {step}
    torch.save(model.state_dict(), "model.pt")
if args.spawn:
    torch.multiprocessing.spawn(work, nprocs=2)
else:
    work({gpu})
"""


def test_an_evaluation_with_a_ddp_mode_that_stays_off_is_left_alone():
    assert_left_alone(OPTIONAL_GROUP.format(step="print(model(x))", gpu="None"))


def test_a_wrap_that_only_the_other_mode_could_reach_is_not_migrated():
    outcome = migrate(OPTIONAL_GROUP.format(step="model(x).mean().backward(); opt.step()", gpu="0"))
    assert (outcome.status, outcome.codes) == ("unchanged", {"DDP197"})
