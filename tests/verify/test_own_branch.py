"""A DDP branch that stood beside DataParallel trains as DataParallel did, once it is rewritten."""

import pytest

from tests.support import migrate
from tests.two_branches import (
    NO_DDP,
    ON_FIRST,
    ON_RANKS,
    OWN_SAMPLER,
    RANKS,
    SCORE,
    WRAP,
    in_both,
    loader,
    one_branch,
    two_branches,
    two_loaders,
)

WORLD = "dist.get_world_size()"
PER_GPU = loader("args.size // 2 * max(1, gpus)")
RATE = "opt = torch.optim.SGD(net.parameters(), lr={})"
SHARDED = (
    "order = SequentialSampler(val_set) if args.local_rank == -1 else DistributedSampler(val_set)\n"
    "val_loader = DataLoader(val_set, 3, sampler=order)"
)
CACHED = f"""
def rows(name):
    if os.path.exists(name):
        return torch.load(name)
    time.sleep(0.1)
    {ON_FIRST}    torch.save(X, name)
    return X
train_set = TensorDataset(rows('train.pt')[:24], Y[:24])
"""
PLATEAU = {"before": "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)", "new_epoch": "seen = 0"}
COUNTER = "class Patience:\n    waited = 0\n    def look(self):\n        if args.local_rank > 0:\n            return\n"
COUNTER += "        self.waited += 1\npatience = Patience()"
SPLIT = "train_set, val_set = random_split(TensorDataset(X, Y), [24, 12])"
OPTIONAL_LAYER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(6, 3), nn.Linear(6, 3)
    def forward(self, x):
        return self.main(x) + self.extra(x) if args.rate > 1 else self.main(x)
net = Net()
"""
ON_GPU_0 = """
class Rows(TensorDataset):
    def __getitem__(self, index):
        return X[index].to('cuda:0'), Y[index]
train_set = Rows(X[:24])
"""
PEEK = "if int(os.environ.get('RANK', 0)) == 0:\n    print(next(iter(loader))[0].shape)"
ORDER = "RandomSampler(train_set) if args.local_rank == -1 else DistributedSampler(train_set)"
IDS = "parser.add_argument('--ids', default=[0, 1])\nargs = parser.parse_args()"
SAVED = ON_FIRST + "torch.save({}, 'net.pt')"
EVERY = f"every = 2 // {RANKS}"


def by_function(name, ranks, alone):
    return f"def {name}():\n    if args.local_rank != -1:\n        return {ranks}\n    return {alone}\n"


def decay(length, **parts):
    schedule = f"{length}\nschedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 - step / total)"
    return {"before": schedule, "step": "opt.step()\nschedule.step()", **parts}


IS_FIRST = "args.local_rank in (-1, 0)"
SAVE = "torch.save(net.state_dict(), 'net.pt')"
SCORING = (
    "def score():\n    model.eval()\n    with torch.no_grad():\n        value = model(X.cuda()).mean().item()\n"
    "    model.train()\n    return value"
)
SCRIPTS = {
    "a-wrap-that-an-option-skips": {"wrap": WRAP.replace("!= -1", "!= -1 and args.size > 99")},
    "the-rank-and-a-loss": {"step": f"opt.step()\nif {IS_FIRST} and loss.item() < 9:\n    {SAVE}"},
    "a-loss-and-the-rank": {"step": f"opt.step()\nif loss.item() < 1.1 and {IS_FIRST}:\n    {SAVE}"},
    "the-rank-and-a-clock": {"step": f"opt.step()\nif {IS_FIRST} and time.time() > 9:\n    {SAVE}\n    model.train()"},
    "the-rank-and-a-score": {"before": SCORING, "save": f"if {IS_FIRST} and score() < 9:\n    {SAVE}"},
    "the-rank-and-a-stop": {
        "before": "stop = False",
        "save": f"if {IS_FIRST} and time.time() > 9:\n    {SAVE}\n    stop = True\nif stop:\n    break",
    },
    "a-layer-that-an-option-leaves-out": {"net": OPTIONAL_LAYER},
    "a-second-backward-pass": {"backward": "loss.backward()\n(net[0].weight.sum() * x.mean()).backward()"},
    "unfrozen-after-the-wrap": {"net": "net[0].requires_grad_(False)", "before": "net[0].requires_grad_(True)"},
    "a-teacher-that-follows-the-statistics": {
        "before": "teacher = copy.deepcopy(net).eval()",
        "loss": "loss = F.mse_loss(model(x), teacher(x).detach())",
        "step": "opt.step()\nteacher.load_state_dict(net.state_dict())",
    },
    "a-dataset-that-names-a-gpu": {"data": ON_GPU_0},
    "length-over-the-ranks": decay(f"total = 96 // args.size\n{ON_RANKS}total = total // {WORLD}"),
    "length-by-a-batch-for-each-gpu": decay("total = 96 // size", loader="size = 6 * gpus\n" + loader("size")),
    "length-of-the-sampler": decay("total = len(sampler) * 4 // args.size"),
    "length-by-the-environment": decay("total = 16 // int(os.environ.get('WORLD_SIZE', 1))"),
    "rate-times-the-ranks": {"optimizer": f"{ON_RANKS}args.rate *= {WORLD}\n" + RATE.format("args.rate")},
    "rate-times-the-gpus": {"loader": PER_GPU, "optimizer": RATE.format("args.rate * gpus")},
    "rate-for-data-parallel-alone": {"optimizer": "if gpus > 1:\n    args.rate *= gpus\n" + RATE.format("args.rate")},
    "loss-times-the-ranks": {"backward": f"{ON_RANKS}loss = loss * {WORLD}\nloss.backward()"},
    "samples-counted-by-the-batch": {
        "loader": "size = 6 * gpus\n" + loader("size"),
        "before": "seen = 0",
        "step": "opt.step()\nseen += size",
        "save": "if seen >= 24:\n    break",
    },
    "batch-times-all-gpus": {"loader": loader("6 * torch.cuda.device_count()")},
    "batch-size-in-a-shape": {"loss": "loss = F.cross_entropy(model(x.view(args.size, 6)), y)"},
    "loader-in-each-arm": {"loader": two_loaders("6", "6 * gpus")},
    "loaders-of-a-function": {
        "loader": by_function(
            "batches",
            "DataLoader(train_set, 6, sampler=DistributedSampler(train_set))",
            "DataLoader(train_set, 6 * gpus)",
        )
        + "loader = batches()",
        "net": "net[1] = nn.Tanh()",
    },
    "size-of-a-function": {"loader": by_function("size", "args.size", "args.size * gpus") + loader("size()")},
    "size-that-has-another-use": {
        "loader": loader("args.size if args.local_rank != -1 else args.size * gpus"),
        "optimizer": RATE.format("args.size / 100"),
    },
    "size-by-the-listed-gpus": {
        "data": IDS,
        "loader": loader("6 if args.local_rank != -1 else 6 * len(args.ids)"),
        "wrap": in_both("model = DDP(net, [args.local_rank])", "model = nn.DataParallel(net, args.ids)"),
    },
    "size-if-there-is-a-gpu": {"loader": loader("6 * gpus if gpus > 0 else 5")},
    "size-in-a-dict": {"loader": f"kw = dict(batch_size=12, sampler={ORDER})\nloader = DataLoader(train_set, **kw)"},
    "size-of-a-batch-sampler": {
        "loader": f"order = {ORDER}\nloader = DataLoader(train_set, batch_sampler=BatchSampler(order, 12, True))"
    },
    "last-batch-dropped-on-ranks": {"loader": two_loaders("16", "16", ", drop_last=True")},
    "sampler-of-its-own": {"data": OWN_SAMPLER, "loader": loader(ranks="Part()")},
    "optimizer-in-each-arm": {"optimizer": in_both(RATE.format(f"0.1 * {WORLD}"), RATE.format("0.1 * gpus"))},
    "rate-of-each-group": {"before": f"{ON_RANKS}for group in opt.param_groups:\n        group['lr'] *= {WORLD}"},
    "limit-of-the-clipping": {"step": f"nn.utils.clip_grad_norm_(net.parameters(), 0.1 * {RANKS})\nopt.step()"},
    "steps-between-updates": {"before": EVERY, "step": "if epoch % every == 0:\n    opt.step()"},
    "decay-of-the-weights": {"step": f"opt.step()\nnet[0].weight.data.mul_(0.99 ** (args.size * {RANKS}))"},
    "short-batch-left-out": {
        "loader": "size = 8 * gpus\n" + loader("size"),
        "loss": "if len(x) != size:\n    continue\nloss = F.cross_entropy(model(x), y)",
    },
    "size-that-the-loader-tells": {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum') / loader.batch_size"},
    "keys-of-the-wrapper": {"save": SAVED.format("(model if args.local_rank == -1 else model.module).state_dict()")},
    "keys-of-the-model": {"save": SAVED.format("model.module.state_dict() if gpus > 1 else model.state_dict()")},
    "rate-by-a-mean-over-the-ranks": {
        "save": f"mean = loss.detach().clone()\n{ON_RANKS}dist.all_reduce(mean)\n    mean = mean / {WORLD}\n"
        "opt.param_groups[0]['lr'] = 0.1 * mean.item()"
    },
    "loss-averaged": {"backward": f"{ON_RANKS}dist.all_reduce(loss)\n    loss = loss / {WORLD}\nloss.backward()"},
    "no-sampler": {"loader": "loader = DataLoader(train_set, 6 * gpus, shuffle=True)"},
    "unshuffled": {"loader": loader(alone="SequentialSampler(train_set)"), "net": "net[1] = nn.Tanh()"},
    "shuffled": {"loader": loader(ranks="DistributedSampler(train_set, shuffle=False)")},
    "evaluation-on-rank-0": {"val_loader": SHARDED, "evaluate": f"{ON_FIRST}print('val %.4f' % ({SCORE}))"},
    "evaluation-never-joined": {"val_loader": SHARDED, "evaluate": f"print('val %.4f' % ({SCORE}))"},
    "evaluation-sampler-in-a-block": {
        "val_loader": f"order = None\n{ON_RANKS}order = DistributedSampler(val_set)\n"
        "val_loader = DataLoader(val_set, 3, sampler=order)",
        "evaluate": f"print('val %.4f' % ({SCORE}))",
    },
    "total-that-the-branch-reduces": {
        **PLATEAU,
        "step": "opt.step()\nseen += loss.item() * len(x)",
        "save": f"total = torch.tensor(seen).cuda()\n{ON_RANKS}dist.all_reduce(total)\n"
        "plateau.step(total.item() / len(train_set))",
    },
    "cache-that-rank-0-also-fills-alone": {"data": CACHED, "after": f"{ON_FIRST}rows('test.pt')"},
    "steps-that-rank-0-counts": {
        "before": "steps = 0",
        "step": f"opt.step()\n{ON_FIRST}steps += 1\nopt.param_groups[0]['lr'] = 0.1 / steps if steps else 0.1",
        "save": "if steps > 1:\n    break",
    },
    "patience-that-rank-0-counts": {"before": COUNTER, "save": "patience.look()\nif patience.waited:\n    break"},
    "pass-that-rank-0-starts-elsewhere": {
        "new_epoch": f"{ON_FIRST}batches = iter(loader)\nelse:\n    batches = iter(loader)",
        "batches": "batches",
    },
    "split-after-a-draw-of-rank-0": {"data": f"torch.manual_seed(0)\n{ON_FIRST}torch.randn(3)\n{SPLIT}"},
    "seed-of-rank-0": {"data": f"{ON_FIRST}torch.manual_seed(0)\n{SPLIT}"},
    "evaluation-where-there-is-a-log": {
        "before": f"log = None\n{ON_FIRST}log = sys.stdout",
        "evaluate": f"if log is not None:\n    log.write('val %.4f\\n' % ({SCORE.replace('net', 'model')}))",
    },
    "look-of-rank-0": {"new_epoch": PEEK},
    "head-seeded-by-rank": {
        "data": "torch.manual_seed(args.local_rank + 1)",
        "optimizer": "head = nn.Linear(3, 3).cuda()\n"
        "opt = torch.optim.SGD([*net.parameters(), *head.parameters()], 0.1)",
        "loss": "loss = F.cross_entropy(head(model(x)), y)",
    },
}


WITH_ITS_LOSS = """
class Scored(nn.Sequential):
    def forward(self, x, y):
        out = super().forward(x)
        return F.cross_entropy(out, y) + out.std()
net = Scored(*net)
"""
UNFINISHED = {
    "keys": {"save": f"{ON_FIRST}torch.save(model.state_dict(), 'net.pt')"},
    "loss-in-the-model": {"net": WITH_ITS_LOSS, "loss": "loss = model(x, y).mean()"},
    "wrapped-again-to-evaluate": {
        "after": "model = nn.DataParallel(model)\nwith torch.no_grad():\n    print('val', model(X.cuda()).sum().item())"
    },
    "code-for-ranks": {
        "optimizer": f"{ON_RANKS}args.rate *= {WORLD}\n" + RATE.format("args.rate"),
        "val_loader": SHARDED,
        "evaluate": f"if args.local_rank == -1 or dist.get_rank() == 0:\n    print('val %.4f' % ({SCORE}))",
    },
}
SIZE = f"world = {WORLD} if dist.is_initialized() else 1\n"
WITHOUT_A_BRANCH = {
    "rank-option-that-stays-0": {"save": f"if args.local_rank == 0:\n    {SAVE}"},
    "rank-option-as-a-gpu": {"data": "torch.cuda.set_device(args.local_rank)"},
    "rank-option-among-unknown-ones": {
        "data": "args, _ = parser.parse_known_args()",
        "save": f"if args.local_rank == 0:\n    {SAVE}",
    },
    "seed-before-our-group": {"data": f"if int(os.environ.get('RANK', 0)) == 0:\n    torch.manual_seed(0)\n{SPLIT}"},
    "look-of-rank-0-alone": {"new_epoch": PEEK},
    "rate-by-a-group": {"optimizer": SIZE + RATE.format("0.1 * world")},
    "batch-by-a-group": {"loader": SIZE + "loader = DataLoader(train_set, 12 // world, shuffle=True)"},
    "evaluation-by-the-environment": {
        "evaluate": "if int(os.environ.get('RANK', 0)) == 0:\n    "
        f"print('val %.4f' % ({SCORE.replace('net', 'model')}))"
    },
    "one-call-for-training-and-for-rank-0": {
        "before": "def run(x):\n    return model(x.cuda())",
        "loss": "loss = F.cross_entropy(run(x), y)",
        "evaluate": "if int(os.environ.get('RANK', 0)) == 0:\n    print('val %.4f' % run(X).mean())",
    },
    "total-by-a-group": {
        **SCRIPTS["total-that-the-branch-reduces"],
        "save": SCRIPTS["total-that-the-branch-reduces"]["save"].replace(
            "args.local_rank != -1", "dist.is_initialized()"
        ),
    },
}
SELECT = "    torch.cuda.set_device(args.local_rank)\n"
SPLITTING = two_branches(data=SPLIT, save=f"{ON_FIRST}{SAVE}")
GPU_CHOSEN_LATE = SPLITTING.replace(SELECT, "").replace("    gpus = 1\n", f"    gpus = 1\n{SELECT}")
GPU_NEVER_CHOSEN = SPLITTING.replace(SELECT, "").replace(".cuda()", ".cuda(max(0, args.local_rank))")
GPU_CHOSEN_NEXT = SPLITTING.replace(SELECT, "").replace("    gpus = 1\n", f"{SELECT}    gpus = 1\n")
BY_A_FLAG = two_branches(save=f"{ON_FIRST}{SAVE}").replace("args.local_rank == -1", "not args.ddp")
BY_A_FLAG = BY_A_FLAG.replace("args.local_rank != -1", "args.ddp").replace(
    "args = parser", "parser.add_argument('--ddp', action='store_true')\nargs = parser"
)


@pytest.mark.parametrize(
    "old",
    [
        *(pytest.param(two_branches(**parts), id=name) for name, parts in SCRIPTS.items()),
        *(pytest.param(one_branch(**parts), id=name) for name, parts in WITHOUT_A_BRANCH.items()),
        *(pytest.param(two_branches(wrap=NO_DDP, **parts), id=name) for name, parts in UNFINISHED.items()),
        pytest.param(BY_A_FLAG, id="branch-behind-a-negated-flag"),
        pytest.param(GPU_CHOSEN_NEXT, id="gpu-chosen-right-after-the-group"),
        pytest.param(GPU_CHOSEN_LATE, id="gpu-chosen-later"),
        pytest.param(GPU_NEVER_CHOSEN, id="gpu-only-ever-named"),
    ],
)
def test_the_rewrite_is_equivalent(trees, old):
    trees.expect_equivalent_rewrite(old)


def test_a_choice_of_gpu_that_directly_follows_the_group_is_not_repeated():
    assert migrate(GPU_CHOSEN_NEXT).code().count("set_device") == 1
