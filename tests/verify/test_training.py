"""Losses, models and randomness: the right form of each passes, and the plain port fails."""

import pytest
import torch

from ddpmigrate.verify.probe import steps
from tests.verify.scripts import JOIN, NEW, programs, row

WEIGHTED = "loss = F.cross_entropy(model(x), y, weight=weight)"
WEIGHT = "weight = torch.tensor([1., 5., .2]).cuda()"
GLOBAL_WEIGHT = """
    total = weight[y].sum()
    dist.all_reduce(total)
    loss = F.cross_entropy(model(x), y, weight=weight, reduction='sum') * W / total
"""
PENALTY = """
    mix = torch.rand(len(x), 1, device='cuda')
    between = (mix * x).requires_grad_()
    slope, = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    loss = F.cross_entropy(model(x), y) + (slope.norm(dim=1) - 1).square().mean()
"""
EMA = {
    "step": """
        opt.step()
        for mean, weight in zip(ema.parameters(), net.parameters()):
            mean.data.lerp_(weight.data, 0.1)
    """,
    "save": "if R == 0: torch.save(ema.state_dict(), 'ema.pt')",
    "before": "ema = copy.deepcopy(net)",
}
BY_HAND = {
    "wrap": """
        class Holder(nn.Module):
            def __init__(self, module):
                super().__init__()
                self.module = module
            def forward(self, x):
                for buffer in self.buffers():
                    dist.broadcast(buffer, 0)
                return self.module(x)
        for weight in net.parameters():
            dist.broadcast(weight.data, 0)
        model = Holder(net)
    """,
    "step": """
        for weight in net.parameters():
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        opt.step()
    """,
}
REORDERED = """
    weights = [list(net.parameters())[at] for at in (5, 4, 2 + R, 3 - R, 1, 0)]
    opt = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
"""
SHIFTING = {
    "data": """
        class Shifted(TensorDataset):
            shift = 0
            def __getitem__(self, at):
                return X[at] + self.shift, Y[at]
        train_set = Shifted(X[:24])
    """,
    "new_epoch": NEW["new_epoch"] + "\ntrain_set.shift = epoch",
}
PERSISTENT = NEW["loader"][:-1] + ", num_workers=1, persistent_workers=True)"
JITTERED = "loss = F.cross_entropy(model(x + torch.randn_like(x)), y)"
RESEEDED = NEW["new_epoch"] + "\ntorch.manual_seed(R)"
NOISY = """
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)
    net.add_module('noise', Noisy())
"""
SHAKEN = """
    class Shake(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient * torch.rand(len(gradient), 1).cuda() * {})
    class Shaken(nn.Module):
        forward = staticmethod(Shake.apply)
    net.add_module('shake', Shaken())
"""
CHECKPOINTED = """
    from torch.utils.checkpoint import checkpoint
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)
    net = nn.Sequential(nn.Linear(6, 8), Saving(nn.Dropout(0.5), nn.Linear(8, 3)))
"""
SHAKEN_LOSS = "loss = F.cross_entropy(Shake.apply(model(x)), y)"
CLOSURE = """
    def again():
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss
    loss = opt.step(again)
"""
SHARING = """
    import threading
    parts, meeting = [], threading.Barrier(2)
    class Sharing(nn.BatchNorm1d):
        def __data_parallel_replicate__(self): pass
        def forward(self, x):
            parts.append(x)
            meeting.wait()
            whole = torch.cat(parts[-2:])
            meeting.wait()
            return (x - whole.mean(0)) / (whole.var(0, unbiased=False) + {}).sqrt() * self.weight + self.bias
    net[1] = Sharing(8)
"""
NATIVE_SYNC = {"new": {"net": "net[1] = nn.SyncBatchNorm(8)"}, "evaluate": "val = loss", "save": ""}
MIXUP = "loss = F.cross_entropy(model((x + x[torch.randperm(len(x))]) / 2), y)"
SKIP = "if {}: continue\nloss.backward()"
PICKING = """
class Picking(nn.Module):
    def forward(self, x):
        return x * torch.rand(3).to(x.device)
net.add_module('picking', Picking())
"""
LAST_OF_ONE = "val_loader = DataLoader(val_set, 11)"
HALVED = {"report": "print(f'epoch {epoch} train {loss.item():.4f} val {val.item() / 2:.4f}')"}
UNSET = """
for _ in range(9):
    torch.full((40,), float(os.getpid())), np.full(40, float(os.getpid()))
unset = [torch.Tensor(40), torch.FloatTensor(40), torch.empty(40), torch.from_numpy(np.empty(40))]
"""
ODD = {"data": "train_set = TensorDataset(X[:31], Y[:31])", "old": {"loader": "loader = DataLoader(train_set, 12)"}}
ODD_SIZE = {"data": "train_set = TensorDataset(X[:21], Y[:21])", "old": {"loader": "loader = DataLoader(train_set, 7)"}}
SLICED = """
batches = [batch.chunk(W)[R].tolist() for batch in torch.arange(len(train_set)).split({})]
loader = DataLoader(train_set, batch_sampler=batches)
"""
SHARED = {"before": "dist.broadcast_object_list(factor, 0)"}


def unseeded(generator):
    return {"data": f"factor = [{generator}.uniform(1, 9)]", "loss": "loss = F.cross_entropy(model(x) * factor[0], y)"}


def warming(kind):
    return {"optimizer": f"opt = torch.optim.{kind}(net.parameters(), lr=1e-9, weight_decay=0.01)"}


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        row("weights in another order on each rank, as from a set", new={"optimizer": REORDERED}),
        row(
            "gradients averaged in that order",
            "drift",
            new={**BY_HAND, "optimizer": REORDERED, "step": BY_HAND["step"].replace("net.parameters()", "weights")},
        ),
        row("class weights with the global divisor", before=WEIGHT, loss=WEIGHTED, new={"loss": GLOBAL_WEIGHT}),
        row("class weights ported as they are", "gradients", before=WEIGHT, loss=WEIGHTED),
        row(
            "ignored targets ported as they are",
            "gradients",
            loss="loss = F.cross_entropy(model(x), y, ignore_index=0)",
        ),
        row("gradient penalty with noise for each sample", loss=PENALTY, net="del net[1]"),
        row("a generator with no seed, shared", **unseeded("np.random.default_rng()"), new=SHARED),
        row("Python's generator with no seed, shared", **unseeded("random.Random()"), new=SHARED),
        row("a generator with no seed on each rank", "gradients", **unseeded("np.random.RandomState()")),
        row("moving average", **EMA),
        row(
            "moving average with another decay",
            "checkpoint-values",
            **EMA,
            new={"step": EMA["step"].replace("0.1", "0.2")},
        ),
        row("gradients averaged by hand", new=BY_HAND),
        row(
            "another optimizer with the same settings",
            "update",
            optimizer="opt = torch.optim.AdamW(net.parameters(), weight_decay=0.1)",
            new={"optimizer": "opt = torch.optim.Adam(net.parameters(), weight_decay=0.1)"},
        ),
        row(
            "a closure",
            optimizer="opt = torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=1)",
            loss="",
            backward="",
            step=CLOSURE,
        ),
        row(
            "unfrozen after the wrap", "drift", net="net[0].requires_grad_(False)", before="net[0].requires_grad_(True)"
        ),
        row("one rank skips a batch", "hang", backward=SKIP.format("epoch == 1 and R == 1")),
        row(
            "dropout inside and outside the model",
            net="net.add_module('drop', nn.Dropout(0.3))",
            loss="loss = F.cross_entropy(F.dropout(model(x), 0.2), y)",
        ),
        row(
            "layers that could draw, and do not",
            net="net = nn.Sequential(net, nn.Dropout(0), nn.RReLU(), nn.Dropout())",
        ),
        row("dropout under activation checkpointing", net=CHECKPOINTED),
        row("noise in a custom backward", net=SHAKEN.format(1)),
        row("other noise in a custom backward", "gradients", net=SHAKEN.format(1), new={"net": SHAKEN.format(1.5)}),
        row("noise in a backward outside the model", net=SHAKEN.format(1), loss=SHAKEN_LOSS),
        row("noise in the model, in evaluation too", net=NOISY),
        row("a draw for all samples of a replica, in evaluation too", net=PICKING),
        row("such a draw, and an evaluation batch of one", net=PICKING, val_loader=LAST_OF_ONE),
        row("such a draw, and another result", "evaluation-results", net=PICKING, new=HALVED),
        row("memory that nothing has set", before=UNSET, save="if R == 0: torch.save(unset, 'unset.pt')"),
        row("unequal shares of every batch", "gradients", **ODD_SIZE, new={"loader": SLICED.format(7)}),
        row("Adam for AdamW in a warm-up", "update", old=warming("AdamW"), new=warming("Adam")),
        row("workers that miss a change", "stale-workers", **SHIFTING, new={"loader": PERSISTENT}),
        row("workers with nothing to miss", data=SHIFTING["data"], new={"loader": PERSISTENT}),
        row("seeded anew in each epoch", "repeated-noise", loss=JITTERED, new={"new_epoch": RESEEDED}),
        row("seeded anew in each epoch, as it was", loss=JITTERED, new_epoch=RESEEDED),
        row("noise in the model under one seed", "same-noise", net=NOISY, data="torch.manual_seed(1)"),
        row(
            "one seed, but another for each GPU", net=NOISY, data="torch.manual_seed(1); torch.cuda.manual_seed(1 + R)"
        ),
        row(
            "noise from numpy",
            loss="loss = F.cross_entropy(model(x + torch.cuda.FloatTensor(np.random.normal(size=x.shape))), y)",
        ),
        row(
            "one draw for the batch, made on each rank",
            "gradients",
            loss="loss = F.cross_entropy(model(x), y) * random.random()",
        ),
        row("an extra draw before the weights are made", new={"start": JOIN + "torch.rand(3); random.random()"}),
        row("mixing within the batch", "randomness", exit_code=3, loss=MIXUP),
        row("replicas that share statistics", old={"net": SHARING.format(1e-5)}, **NATIVE_SYNC),
        row("replicas that share by another formula", "batch-norm", 3, {"net": SHARING.format(0.1)}, **NATIVE_SYNC),
        row("no optimizer step", "no-steps", exit_code=3, step=""),
        row("gradients that are all zero", "no-gradients", exit_code=3, loss="loss = 0 * model(x).sum()"),
    ],
)
def test_verdict(trees, sources, wanted):
    trees.write(*sources).expect(*wanted)


@pytest.mark.parametrize("ranks", [3, 4])
def test_more_ranks_with_a_padded_last_batch(trees, ranks):
    trees.write(*programs(data="train_set = TensorDataset(X[:35], Y[:35])", net="net.add_module('d', nn.Dropout())"))
    assert "padding" in [finding.check for finding in trees.expect(0, world_size=ranks).findings]


def test_an_odd_last_batch_is_a_note_with_its_shares(trees):
    findings = trees.write(*programs(**ODD, new={"loader": SLICED.format(12)})).expect(0).findings
    assert any(each.check == "uneven-batch" and "4 + 3 samples" in each.message for each in findings)


@pytest.mark.parametrize("mean", ["out.detach().mean(0)", "0.1"])
def test_state_that_each_rank_keeps_for_itself_shows_before_it_reaches_the_limit(trees, mean):
    loss = f"out = model(x)\nloss = F.cross_entropy(out - centre, y)\ncentre = 0.99 * centre + 0.01 * {mean}"
    findings = trees.write(*programs(before="centre = 0", loss=loss)).expect(0).findings
    assert any(each.check == "growing-error" for each in findings) == ("out" in mean)


def test_a_summed_loss_is_named_as_the_cause(trees):
    trees.write(*programs(loss="loss = F.cross_entropy(model(x), y, reduction='sum')"))
    finding = trees.expect(1, "gradients").findings[0]
    assert "at step 1" in finding.message
    assert "half as large: a summed" in finding.advice


def test_a_fold_s_weights_do_not_inherit_names_from_those_that_were_freed():
    for fold in range(20):
        model = torch.nn.ModuleDict({f"fold{fold}": torch.nn.Linear(2, 2)})
        steps.learn_names(model)
        assert [steps._label(each).partition(".")[0] for each in model.parameters()] == [f"fold{fold}"] * 2


def test_a_difference_from_an_old_that_never_split_its_batches_says_so(trees):
    verdict = trees.write(*programs(old={"wrap": "model = net"}, save="")).expect(1, "gradients")
    assert "one-gpu" in [finding.check for finding in verdict.findings]


BOUND = """
class Net(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.forward = layers, layers.forward
net = Net(net)
"""


def test_a_model_that_real_gpus_could_not_replicate_is_inconclusive(trees):
    trees.write(*programs(net=BOUND)).expect(3, "not-replicated")
