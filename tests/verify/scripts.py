"""A small DataParallel program and its right migration, for tests to vary."""

import textwrap

import pytest

TEMPLATE = """\
import copy, datetime, math, os, random, sys, time
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *
{start}
g = torch.Generator().manual_seed(0)
X, Y = torch.randn(36, 6, generator=g), torch.randint(3, (36,), generator=g)
train_set, val_set = TensorDataset(X[:24], Y[:24]), TensorDataset(X[24:], Y[24:])
{data}
{loader}
{val_loader}
net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
{net}
net.cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
{optimizer}
{wrap}
{before}
for epoch in range({epochs}):
    model.train()
    {new_epoch}
    for x, y in {batches}:
        x, y = x.cuda(), y.cuda()
        opt.zero_grad()
        {loss}
        {backward}
        {step}
    model.eval()
    with torch.no_grad():
        {evaluate}
    {report}
    {save}
{after}
"""

JOIN = """
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
R, W = dist.get_rank(), dist.get_world_size()
"""

OLD = {
    **dict.fromkeys(("data", "net", "optimizer", "before", "new_epoch", "after"), ""),
    "start": "R, W = 0, 1",
    "epochs": "2",
    "batches": "loader",
    "loader": "loader = DataLoader(train_set, 12, shuffle=True)",
    "val_loader": "val_loader = DataLoader(val_set, 6)",
    "wrap": "model = nn.DataParallel(net)",
    "loss": "loss = F.cross_entropy(model(x), y)",
    "backward": "loss.backward()",
    "step": "opt.step()",
    "evaluate": "val = sum(F.cross_entropy(model(x.cuda()), y.cuda(), reduction='sum') for x, y in val_loader) / 12",
    "report": "print(f'epoch {epoch} train {loss.item():.4f} val {val.item():.4f}')",
    "save": "if R == 0: torch.save(model.state_dict(), 'model.pt')",
}

NEW = {
    **OLD,
    "start": JOIN,
    "loader": "loader = DataLoader(train_set, 12 // W, sampler=DistributedSampler(train_set))",
    "wrap": "model = DDP(net, device_ids=[R])",
    "new_epoch": "if hasattr(loader.sampler, 'set_epoch'): loader.sampler.set_epoch(epoch)",
}


def fill(parts):
    lines = []
    for line in TEMPLATE.splitlines():
        name = line.strip().strip("{}")
        if name in parts:
            lines.append(textwrap.indent(textwrap.dedent(parts[name]).strip("\n"), line[: line.index("{")]))
        else:
            lines.append(line.format(**parts))
    return "\n".join(lines) + "\n"


def programs(old=(), new=(), **both):
    """The sources of OLD and NEW, with some parts replaced in one or in both."""
    return fill({**OLD, **both, **dict(old)}), fill({**NEW, **both, **dict(new)})


def row(name, checks="", exit_code=None, old=(), new=(), **both):
    """A test's parameters. Naming checks means that they must fail it."""
    wanted = (1 if checks else 0) if exit_code is None else exit_code
    return pytest.param(programs(old, new, **both), (wanted, *checks.split()), id=name)
