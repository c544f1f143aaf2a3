"""Rewrites whose parts are each right alone, and must also be right together."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

TWO_PASSES = "loss = F.cross_entropy(model(x), y) + model(2 * x).square().mean()"
BRANCHED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aside, self.spare = nn.Linear(6, 3), nn.Linear(6, 3), nn.Linear(6, 3)
    def forward(self, x, aside=False):
        return self.aside(x) if aside else self.main(x)
net = Net()
"""
ONE_ASIDE = "loss = F.cross_entropy(model(x, {}), y) + model(x).square().mean()"
TWO_VIEWS = "loss = F.cross_entropy(model(x + x.roll(1, 0)), y) + model(2 * x).square().mean()"
WITH_OUTPUT = "z = model(x)\nloss = F.cross_entropy(z, y)"
HEAD = {
    "net": "head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)).cuda()",
    "optimizer": "opt.add_param_group({'params': head.parameters()})",
    "loss": "loss = F.cross_entropy(head(model(x)), y)",
}
HISTORY = """
import collections
class History(collections.defaultdict):
    def record(self, figure):
        self['loss'].append(figure)
history = History(list)
history.record(1.0)
"""
NUMBERED = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument('--gpu', type=int, default=0)
device = torch.device(parser.parse_args().gpu)
"""
ON_THAT_DEVICE = "loss = F.cross_entropy(model(x), y.to(device))"
STARS = "from math import *\nfrom numpy import *\nfrom shutil import *\nfrom builtins import sum"
KEEPING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
    def forward(self, x):
        self.features = self.layer(x)
        return self.features
net = Net()
"""
NORMED = "nn.utils.spectral_norm(net[3])"
FROM_THE_CPU = "torch.save(model.module.cpu().state_dict(), 'model.pt')\nmodel.cuda()"
SHUFFLED = "parts = [loss, z.square().mean()]\nrandom.shuffle(parts)\nloss = parts[0] + parts[1] / 9"
POOL = "pool = [torch.full((3,), float(at)).cuda() for at in range(4)]"
PICK_WEIGHTS = "for weight in random.sample(list(model.parameters()), 2):\n    weight.grad = None"
PENALTY = "torch.autograd.grad((z @ z.t()).tanh().mean(), x, create_graph=True)[0].square().sum()"
JACOBIAN = "torch.autograd.functional.jacobian(lambda rows: model(rows).tanh().sum(), x, create_graph=True)"
PASSING_SEED = "with torch.random.fork_rng([]):\n    torch.manual_seed(epoch)\n    x = x + torch.randn_like(x)"
SPARSE = {
    "data": """
        train_set = [(x.to_sparse(), x[None].to_sparse_csr(), y) for x, y in train_set]
        def join(samples):
            rows = torch.cat([a.to_dense() + b.to_dense() for a, b, _ in samples])
            return rows - rows.mean(0), torch.stack([y for _, _, y in samples])
    """,
    "loader": "loader = DataLoader(train_set, 12, shuffle=True, collate_fn=join)",
}
RARE_WRITES = """
import dbm.dumb
val.cpu().numpy().dump('val.pkl')
os.mknod('done')
with dbm.dumb.open('results') as results:
    results['epochs'] = '2'
with open('log.txt', os.environ.get('MODE', 'a')[:1]) as log:
    log.write('done')
"""
NEW_OPTIMIZER = "opt = torch.optim.SGD(model.parameters(), 0.1)"


def with_term(term):
    return {"loss": f"{WITH_OUTPUT} + {term}.square().mean()"}


def beside(layer, given):
    optimizer = "opt.add_param_group({'params': head.parameters()})"
    return {"net": f"head = {layer}.cuda()", "optimizer": optimizer, **with_term(f"(z * head({given}))")}


STREAMS = """
class Stream(IterableDataset):
    def __iter__(self):
        return zip(X[:12], Y[:12])
train_set = Stream() + Stream()
"""


def with_weights(criterion, result):
    return {
        "optimizer": f"criterion = nn.{criterion}.cuda()\nopt.add_param_group({{'params': criterion.parameters()}})",
        "loss": f"loss = criterion(model(x), y){result}",
    }


def noisy(result):
    return (
        f"class Noisy(nn.Module):\n    def forward(self, x):\n        return {result}\nnet.add_module('noise', Noisy())"
    )


ADDING = """
class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
    def forward(self, x, total):
        return total + self.layer(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Adding(), Adding()
    def forward(self, x):
        total = x[:, :3]
        for _ in range(len(sys.argv)):
            total = self.second(x, self.first(x, total))
        return total
net = Net()
"""
SCRIPTS = {
    "standard-output-is-wrapped-anew": {
        "before": "import io\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer, 'utf8')"
    },
    "sparse-samples-that-a-collate-function-joins": SPARSE,
    "a-loss-with-weights": with_weights("AdaptiveLogSoftmaxWithLoss(3, 3, [1], 1.0)", ".loss"),
    "a-linear-loss-with-weights": with_weights("LinearCrossEntropyLoss(3, 3)", ""),
    "two-streams-added": {"data": STREAMS, "loader": "loader = DataLoader(train_set, 12)"},
    "noise-in-evaluation-too": {"net": noisy("F.gumbel_softmax(x)")},
    "binomial-noise": {"net": noisy("x * torch.binomial(torch.ones_like(x), x.detach().sigmoid())")},
    "settings-that-hold-none": {"optimizer": "opt = torch.optim.Adafactor(net.parameters())"},
    "rarer-ways-to-write": {"after": RARE_WRITES},
    "whole-batches-evaluated-after-two-passes": {"loss": TWO_VIEWS},
    "batchnorm-outside-that-rests-after-training": {**HEAD, "after": "head.eval()"},
    "batchnorm-outside-that-rests-from-the-second-epoch": {**HEAD, "report": "head.eval()"},
    "batchnorm-outside-that-an-option-freezes": {**HEAD, "before": "if len(sys.argv) > 1:\n    head.eval()"},
    "blocks-that-add-to-one-total-in-a-loop": {"net": ADDING},
    "an-output-listed-with-its-mean": {"loss": "out = model(x)\nloss = sum([out, out.mean()]).pow(2).mean()"},
    "a-device-by-number-before-the-group": {"start": NUMBERED, "net": "net.to(device)", "loss": ON_THAT_DEVICE},
    "random-buffers-and-two-passes": {"net": NORMED, "loss": TWO_PASSES},
    "two-passes-through-other-layers": {"net": BRANCHED, "loss": ONE_ASIDE.format("True")},
    "two-passes-that-may-take-other-layers": {"net": BRANCHED, "loss": ONE_ASIDE.format("len(x) > 1")},
    "names-from-a-star": {"start": STARS, "loss": TWO_VIEWS},
    "a-copy-of-a-model-that-keeps-its-features": {"net": KEEPING, "step": "opt.step()\nbest = copy.deepcopy(net)"},
    "a-copy-of-a-normed-model": {"net": NORMED, "step": "opt.step()\nbest = copy.deepcopy(model.module)"},
    "a-normed-model-saved-from-the-cpu": {"net": NORMED, "evaluate": "val = loss", "save": FROM_THE_CPU},
    "a-wrapper-that-is-moved-by-type": {"wrap": "model = nn.DataParallel(net).type(torch.cuda.FloatTensor)"},
    "a-wrapper-behind-a-library-call": {"wrap": "model = copy.copy(nn.DataParallel(net))"},
    "a-wrapper-that-a-library-calls": {"loss": "loss = F.cross_entropy(torch.enable_grad()(model.forward)(x), y)"},
    "a-backward-pass-that-the-batch-weighs": {"backward": "loss.backward(gradient=y.float().mean())"},
    "gradients-given-by-keyword": {
        "loss": WITH_OUTPUT,
        "backward": "torch.autograd.backward(z, grad_tensors=x[:, :3])",
    },
    "a-backward-pass-in-two-halves": {"loss": WITH_OUTPUT, "backward": "z.backward(torch.autograd.grad(loss, z)[0])"},
    "a-sample-that-gradients-pass-through": with_term("torch.distributions.Normal(z, 1).rsample()"),
    "noise-that-gradients-pass-through": with_term("F.gumbel_softmax(z @ z.t())"),
    "dropout-on-a-mean-of-the-batch": with_term("F.dropout(z.mean(0))"),
    "a-term-that-chance-picks": with_term("random.choice([z.mean(), z.square().mean()])"),
    "a-loss-that-chance-picks": {"loss": f"{WITH_OUTPUT}\nloss = random.choices([loss, z.square().mean()])[0]"},
    "losses-in-a-random-order": {"loss": f"{WITH_OUTPUT}\n{SHUFFLED}"},
    "constants-that-chance-picks": {"before": POOL, **with_term("(z * sum(random.sample(pool, 2)))")},
    "weights-that-chance-picks": {"step": f"{PICK_WEIGHTS}\nopt.step()"},
    "a-gradient-of-the-samples-after-a-comparison": {"loss": f"x.requires_grad_()\n{WITH_OUTPUT} + {PENALTY}"},
    "a-wrapper-in-a-function-that-torch-calls": with_term(JACOBIAN),
    "noise-from-a-passing-seed": {"loss": f"{PASSING_SEED}\n{WITH_OUTPUT}"},
    "a-lazy-layer-outside": beside("nn.LazyLinear(3)", "z"),
    "an-embedding-that-shrinks-its-rows": beside("nn.Embedding(3, 3, max_norm=0.5)", "z.argmax(1)"),
    "a-layer-along-the-batch": with_term("nn.Softmin(0)(z)"),
    "a-similarity-along-the-batch": with_term("nn.CosineSimilarity(dim=0)(z, x[:, :3])"),
    "a-mean-of-the-size-and-a-number": with_term("(z * sum([len(z), 3]) / 9)"),
    "a-deviation-whose-flag-is-no-axis": with_term("z.std(True)"),
    "a-total-and-a-size-in-one-tensor": {
        "before": "kept = torch.zeros(2)",
        "step": "opt.step()\nkept += torch.tensor([x.sum().item(), len(x)])",
        "after": "torch.save(kept, 'kept.pt')",
    },
    "a-test-of-the-batch-s-shape": {"step": "if x.shape == torch.Size([12, 6]):\n    opt.step()"},
    "a-tensor-filled-with-a-figure-of-the-batch": with_term("(z * z.new_full((len(z), 3), x.mean().item()))"),
    "a-subset-that-the-for-draws": {"batches": "DataLoader(Subset(train_set, torch.randperm(24)[:12].tolist()), 4)"},
    "two-loaders-of-one-dataset": {
        "before": "again = DataLoader(train_set, 12, shuffle=True)",
        "report": "model.train()\nfor x, y in again:\n    opt.zero_grad()\n"
        "    F.cross_entropy(model(x.cuda()), y.cuda()).backward()\n    opt.step()",
    },
    "a-dataset-that-its-loader-names": {"loader": "loader = DataLoader(s := TensorDataset(X, Y), 12, shuffle=True)"},
    "a-prior-from-a-pass-in-training-mode": {
        "new_epoch": "with torch.no_grad():\n    prior = sum(model(x.cuda()).exp().mean(0) for x, _ in val_loader)",
        "loss": "loss = F.cross_entropy(model(x) + prior.log(), y)",
    },
    "a-wrapper-with-a-logger": {"before": "model.logger = print"},
    "a-wrapper-that-gets-another-model": {"report": f"model.module = copy.deepcopy(model.module)\n{NEW_OPTIMIZER}"},
    "an-exchange-that-set-up-reaches": {
        "start": HISTORY,
        "step": "opt.param_groups[0]['lr'] = history['loss'][-1] / 9\nopt.step()\nhistory.record(loss.item())",
    },
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_rewrite_is_equivalent(trees, name):
    old = fill({**OLD, "start": "", "save": "torch.save(model.state_dict(), 'model.pt')", **SCRIPTS[name]})
    trees.expect_equivalent_rewrite(old)


def test_two_passes_through_the_same_layers_keep_ddp():
    old = fill({**OLD, "start": "", "save": "", "net": BRANCHED, "loss": ONE_ASIDE.format("False")})
    assert "find_unused_parameters=True" in migrate(old).code()


def test_names_from_a_star_of_the_project(trees):
    common = "from copy import copy\nfrom math import *\ndef min(): pass\nmax, float = 3, 4\nint: str = ''\n"
    old = fill({**OLD, "start": "from common import *", "save": "", "loss": TWO_VIEWS})
    new = migrate({"train.py": old, "common.py": common}).after["train.py"].decode()
    trees.write(old, new).write(common, common, "common.py").expect(0)
