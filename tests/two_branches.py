"""A script with a DDP branch beside its DataParallel, for tests to vary."""

from tests.verify.scripts import OLD, fill

START = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
parser.add_argument("--size", type=int, default=12)
parser.add_argument("--rate", type=float, default=0.1)
args = parser.parse_args()
if args.local_rank == -1:
    gpus = torch.cuda.device_count()
else:
    torch.cuda.set_device(args.local_rank)
    dist.init_process_group("nccl")
    gpus = 1
"""
WRAP = """
model = net
if args.local_rank != -1:
    model = DDP(net, device_ids=[args.local_rank])
elif gpus > 1:
    model = nn.DataParallel(net)
"""
ON_RANKS = "if args.local_rank != -1:\n    "
ON_FIRST = "if args.local_rank in (-1, 0):\n    "
SCORE = "sum(F.cross_entropy(net(x.cuda()), y.cuda(), reduction='sum') for x, y in val_loader).item() / 12"


def loader(size="args.size", alone="RandomSampler(train_set)", ranks="DistributedSampler(train_set)"):
    sampler = f"sampler = {alone} if args.local_rank == -1 else {ranks}"
    return f"{sampler}\nloader = DataLoader(train_set, batch_size={size}, sampler=sampler)"


def two_branches(**parts):
    own = {"start": START, "wrap": WRAP, "loader": loader(), "save": "", "evaluate": "pass", "report": ""}
    return fill({**OLD, **own, **parts})


def one_branch(**parts):
    """No process group is ever started, but the options for one are there."""
    start = START.partition("if args.local_rank")[0].replace("default=-1", "default=0")
    return two_branches(**{"start": start, "wrap": OLD["wrap"], "loader": OLD["loader"], **parts})
