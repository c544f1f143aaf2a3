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
NO_DDP = "model = net\nif gpus > 1:\n    model = nn.DataParallel(net)"
ON_RANKS = "if args.local_rank != -1:\n    "
ON_FIRST = "if args.local_rank in (-1, 0):\n    "
SCORE = "sum(F.cross_entropy(net(x.cuda()), y.cuda(), reduction='sum') for x, y in val_loader).item() / 12"
OWN_SAMPLER = """
class Part(Sampler):
    def __init__(self):
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    def __iter__(self):
        order = torch.randperm(24, generator=torch.Generator().manual_seed(epoch))
        return iter(order.tolist()[self.rank :: self.ranks])
    def __len__(self):
        return 24 // self.ranks
"""
RANKS = "(dist.get_world_size() if args.local_rank != -1 else 1)"
SGD = "opt = torch.optim.SGD(net.parameters(), {})"


def loader(size="args.size", alone="RandomSampler(train_set)", ranks="DistributedSampler(train_set)"):
    sampler = f"sampler = {alone} if args.local_rank == -1 else {ranks}"
    return f"{sampler}\nloader = DataLoader(train_set, batch_size={size}, sampler=sampler)"


def in_both(ranks, alone):
    return f"{ON_RANKS}{ranks}\nelse:\n    {alone}"


def two_loaders(ranks, alone, more=""):
    sharded = f"loader = DataLoader(train_set, {ranks}, sampler=DistributedSampler(train_set){more})"
    return in_both(sharded, f"loader = DataLoader(train_set, {alone}, shuffle=True)")


def two_branches(**parts):
    own = {"start": START, "wrap": WRAP, "loader": loader(), "save": "", "evaluate": "pass", "report": ""}
    return fill({**OLD, **own, **parts})


def one_branch(**parts):
    """No process group is ever started, but the options for one are there."""
    start = START.partition("if args.local_rank")[0].replace("default=-1", "default=0")
    return two_branches(**{"start": start, "wrap": OLD["wrap"], "loader": OLD["loader"], **parts})
