"""`python record.py SEED SCRIPT ARGS` runs the script, and saves the weights around each step to steps-RANK.pt."""

import os
import random
import runpy
import sys

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def note(optimizer, *_):
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    if any(each.grad is not None for each in weights):
        seen.append(torch.cat([each.detach().flatten().cpu().double() for each in weights]))


rank, seen = int(os.environ.get("RANK", 0)), []
path = os.path.abspath(f"steps-{rank}.pt")
_, seed, *sys.argv = sys.argv
for start in (random.seed, numpy.random.seed, torch.manual_seed):
    start(int(seed) + rank)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
register_optimizer_step_pre_hook(note)
register_optimizer_step_post_hook(note)
runpy.run_path(sys.argv[0], run_name="__main__")
torch.save(list(zip(seen[::2], seen[1::2], strict=True)), path)
