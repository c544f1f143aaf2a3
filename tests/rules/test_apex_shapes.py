"""Shapes of apex code beyond the fixtures: those that must train the same, and those that need a person."""

import ast
import textwrap

import pytest
import torch

from tests.rules.apex_support import FIXTURES, migrate, run

HEAD = """\
import sys
import torch
import torch.nn.functional as F
from toy import batches, network
"""
SETUP = """\
from apex import amp
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""
INITIALIZE = SETUP + "model, optimizer = amp.initialize(model, optimizer)\n"
BACKWARD = "with amp.scale_loss(loss, optimizer) as scaled: scaled.backward()"
CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)"


def project(*pieces, **modules):
    files = {f"{name}.py": HEAD + textwrap.dedent(text) for name, text in modules.items()}
    files["train.py"] = HEAD + "".join(map(textwrap.dedent, pieces))
    files = {path: text.replace("BACKWARD", BACKWARD).replace("CLIP", CLIP).encode() for path, text in files.items()}
    return {**files, "toy.py": (FIXTURES / "toy.py").read_bytes()}


def loop(body):
    head = "for i, (x, y) in enumerate(batches()):\n    loss = F.cross_entropy(model(x), y)\n"
    return head + textwrap.indent(textwrap.dedent(body).strip("\n") + "\n", "    ")


PLAIN = loop("optimizer.zero_grad()\nBACKWARD\noptimizer.step()")
STEP, AGAIN = "BACKWARD\noptimizer.step()\n", "loss = model(x).mean()\n"
SAME = {
    **{
        f"gradients-through-{name}": project(
            "from operator import attrgetter\n" + INITIALIZE,
            loop(f"optimizer.zero_grad()\nBACKWARD\nfor each in {walk}:\n    {change}\noptimizer.step()"),
        )
        for name, walk, change in [
            ("attrgetter", "map(attrgetter('grad'), model.parameters())", "each.clamp_(-0.01, 0.01)"),
            ("a-state-dict", "model.state_dict(keep_vars=True).values()", "each.grad.clamp_(-0.01, 0.01)"),
            ("a-filter", "filter(lambda p: p.grad.norm() > 0.3, model.parameters())", "each.data.mul_(0.9)"),
        ]
    },
    "optimizer-that-the-loss-misses": project(
        SETUP,
        "spare = torch.nn.Linear(3, 3)\nidle = torch.optim.SGD(spare.parameters(), lr=0.1)\n",
        "model, (optimizer, idle) = amp.initialize(model, [optimizer, idle])\n",
        loop(
            """
            optimizer.zero_grad()
            idle.zero_grad()
            with amp.scale_loss(loss, [optimizer, idle]) as scaled:
                scaled.backward()
            optimizer.step()
            idle.step()
            idle.zero_grad()
            with amp.scale_loss(spare(x[:, :3]).mean(), idle) as scaled:
                scaled.backward()
            idle.step()
            """
        ),
    ),
    "a-step-for-each-kind-of-batch": project(
        INITIALIZE,
        loop("model.zero_grad()\nBACKWARD\nif i % 2 == 0:\n    optimizer.step()\nif i % 2 == 1:\n    optimizer.step()"),
    ),
    "gradient-given-by-hand": project(
        INITIALIZE,
        "last = list(model.parameters())[-1]\nones = torch.ones(last.shape)\n",
        loop("optimizer.zero_grad()\nBACKWARD\nlast.grad = ones.clone()\noptimizer.step()"),
    ),
    "backward-of-its-own-after-training": project(
        INITIALIZE, PLAIN, "F.cross_entropy(model(x), y).backward()\ntorch.autograd.backward(model(x).sum())\n"
    ),
    "step-before-backward": project(
        INITIALIZE,
        """
        for i, (x, y) in enumerate(batches()):
            if i and i % 2 == 0:
                CLIP
                optimizer.step()
                optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            BACKWARD
        """,
    ),
    "gradients-read-after-training": project(
        INITIALIZE,
        PLAIN,
        loop("model.zero_grad()\nBACKWARD\nmodel[0].weight.data -= 0.1 * model[0].weight.grad"),
        PLAIN,
    ),
    "gradient-by-its-private-name": project(
        INITIALIZE, loop("optimizer.zero_grad()\nBACKWARD\nmodel[0].weight._grad.clamp_(-0.01, 0.01)\noptimizer.step()")
    ),
    "backward-only-sometimes": project(
        INITIALIZE, loop("optimizer.zero_grad()\nif i % 2:\n    BACKWARD\nCLIP\noptimizer.step()")
    ),
    "steps-in-both-arms": project(
        INITIALIZE,
        loop("BACKWARD\nif i % 2:\n    CLIP\n    optimizer.step()\nelse:\n    optimizer.step()\nmodel.zero_grad()"),
    ),
    "clip-under-its-own-test": project(
        INITIALIZE, loop("BACKWARD\nif i % 2:\n    CLIP\nif i % 2:\n    optimizer.step()\n    model.zero_grad()")
    ),
    "continue-while-accumulating": project(
        INITIALIZE, loop("BACKWARD\nCLIP\nif i % 3:\n    continue\noptimizer.step()\nmodel.zero_grad()")
    ),
    "step-only-if-the-norm-is-small": project(
        INITIALIZE, loop("BACKWARD\nnorm = CLIP\nif norm < 0.9:\n    optimizer.step()\nmodel.zero_grad()")
    ),
    "leftover-step-after-the-epoch": project(
        INITIALIZE
        + "for epoch in range(2):\n"
        + textwrap.indent(
            loop("BACKWARD\nif i % 4 == 3:\n    CLIP\n    optimizer.step()\n    model.zero_grad()")
            + "CLIP\noptimizer.step()\nmodel.zero_grad()\n",
            "    ",
        )
    ),
    "gradients-edited-by-hand": project(
        INITIALIZE,
        loop("""
            optimizer.zero_grad()
            BACKWARD
            grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
            for grad in grads:
                grad.add_(0.01)
            optimizer.step()
        """),
    ),
    "gradient-of-a-weight-found-by-name": project(
        INITIALIZE,
        loop("""
            optimizer.zero_grad()
            BACKWARD
            model.get_parameter(next(model.named_parameters())[0]).grad.add_(0.01)
            optimizer.step()
        """),
    ),
    "two-passes-with-a-move-between": project(
        INITIALIZE,
        loop("""
            BACKWARD
            with torch.no_grad():
                moves = [0.1 * p.grad for p in model.parameters()]
                for p, move in zip(model.parameters(), moves):
                    p.add_(move)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            BACKWARD
            optimizer.step()
            optimizer.zero_grad()
        """),
    ),
    "scaled-loss-used-twice": project(
        INITIALIZE,
        loop("""
            optimizer.zero_grad()
            with amp.scale_loss(loss, optimizer) as big, torch.enable_grad():
                big.backward(retain_graph=True)
            with amp.scale_loss(loss, optimizer) as big:
                print(big.shape)
                big.backward()
            optimizer.step()
        """),
    ),
    "evaluation-before-initialize": project(
        SETUP,
        """
        def evaluate():
            with torch.no_grad():
                return [model(x).argmax(1) for x, _ in batches(8)]
        evaluate()
        model, optimizer = amp.initialize(model, optimizer)
        """,
        PLAIN,
        "evaluate()\n",
    ),
    "one-function-steps-for-two-optimizers": project(
        """
        from apex import amp
        def update(loss, optimizer):
            optimizer.zero_grad()
            BACKWARD
            torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.2)
            optimizer.step()
        def main():
            a, b = network(), network()
            first, second = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (a, b))
            amp.initialize([a, b], [first, second])
            for x, y in batches():
                update(F.cross_entropy(a(x), y), first)
                update(F.cross_entropy(b(x), y), second)
        main()
        """
    ),
    "the-model-trains-itself": project(
        """
        from apex import amp
        class Solver(torch.nn.Module):
            def __init__(self, mixed):
                super().__init__()
                self.net = network()
                self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                if mixed:
                    self.net, self.optimizer = amp.initialize(self.net, self.optimizer)
            def forward(self, x, y):
                loss, optimizer = F.cross_entropy(self.net(x), y), self.optimizer
                self.zero_grad()
                BACKWARD
                self.optimizer.step()
        solver = Solver(len(sys.argv) == 1)
        for x, y in batches():
            solver(x, y)
        """
    ),
    "flag-and-module-from-another-file": project(
        "from compat import HAS_APEX, amp\nfrom engine import epoch\n",
        SETUP.partition("\n")[2],
        "if HAS_APEX:\n    model, optimizer = amp.initialize(model, optimizer)\nepoch(model, optimizer)\n",
        "# from apex\n",
        compat="""
        HAS_APEX = False
        try:
            from apex import amp
        except ImportError:
            amp = None
        else:
            HAS_APEX = True
        """,
        engine="""
        from compat import amp
        def epoch(model, optimizer):
            for x, y in batches():
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                if amp is not None:
                    BACKWARD
                else:
                    loss.backward()
                optimizer.step()
        """,
    ),
    "a-fresh-model-for-each-fold": project(
        "from apex import amp\nfor fold in range(2):\n",
        "\n" + textwrap.indent(INITIALIZE.partition("\n")[2] + PLAIN, " ") + "pass\n",
    ),
    "a-wrapper-is-given-to-scale-loss": project(
        INITIALIZE,
        """
        class Wrapper:
            def __init__(self, inner):
                self.inner, self.param_groups = inner, inner.param_groups
            def zero_grad(self):
                self.inner.zero_grad()
            def step(self):
                self.inner.step()
        optimizer = Wrapper(optimizer)
        """,
        loop("optimizer.zero_grad()\nBACKWARD\nCLIP\noptimizer.step()"),
    ),
    "the-name-scaler-is-taken": project("scaler = 3\n", INITIALIZE, PLAIN, "assert scaler == 3\n"),
    "a-step-function-chosen-at-run-time": project(
        """
        from apex import amp
        def plain(model, optimizer, x, y):
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            BACKWARD
            optimizer.step()
        def idle(*_):
            pass
        def main():
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model, optimizer = amp.initialize(model, optimizer)
            step = plain if len(sys.argv) == 1 else idle
            for x, y in batches():
                step(model, optimizer, x, y)
        main()
        """
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_trains_the_same(name, tmp_path):
    migration, after = migrate(SAME[name])
    assert [each.status for each in migration.programs] == ["migrated"], migration.findings
    after["train.py"] = after["train.py"].replace(b"# from apex\n", b"")
    old, new = run(SAME[name], tmp_path / "old"), run(after, tmp_path / "new")
    assert len(new.updates) == len(old.updates) > 0
    torch.testing.assert_close(new.updates, old.updates, rtol=1e-4, atol=1e-6)
    assert new.casts == old.casts
    assert all(update.isfinite().all() for update in run(after, tmp_path / "spoiled", spoil=2).updates)
    assert [each for each in migrate(after)[0].findings if each.severity != "note"] == []


def fused(call):
    return project(f"import apex\nmodel = network()\nthing = apex.{call}\n")


WRAPPED = SETUP + "import apex\nnet = model\nmodel = apex.parallel.DistributedDataParallel(model)\n"
LEFT = [
    (
        "AMP212",
        "backward runs twice",
        project(INITIALIZE, loop("model.zero_grad()\nloss.backward()\nBACKWARD\noptimizer.step()")),
    ),
    (
        "AMP211",
        "come from no `backward`",
        project(
            INITIALIZE,
            loop("with amp.scale_loss(loss, optimizer) as s:\n    torch.autograd.grad(s, x)\noptimizer.step()"),
        ),
    ),
    ("AMP210", "closure", project(INITIALIZE, loop("model.zero_grad()\nBACKWARD\noptimizer.step(lambda: loss)"))),
    ("AMP211", "no `step()`", project(INITIALIZE, "import library\n", loop("BACKWARD\nlibrary.finish(optimizer)"))),
    ("AMP211", "not zeroed", project(INITIALIZE, loop("BACKWARD\noptimizer.step()\nif i % 2:\n    model.zero_grad()"))),
    ("AMP211", "each step", project(INITIALIZE, loop(f"model.zero_grad()\n{STEP}{AGAIN}{STEP}"))),
    ("AMP211", "unscaled ones", project(INITIALIZE, loop(f"{STEP}model.zero_grad()\n{AGAIN}{STEP}"))),
    ("AMP211", "zeroed after", project(INITIALIZE, loop("BACKWARD\noptimizer.step()\nmodel[0].weight.grad /= 2"))),
    ("AMP211", "no room", project(INITIALIZE, loop("model.zero_grad()\nBACKWARD\ni % 2 and optimizer.step()"))),
    (
        "AMP211",
        "add to this unscaled",
        project(
            INITIALIZE, loop("for p in model.parameters():\n    p.grad = 0.1 * p.data\nBACKWARD\noptimizer.step()")
        ),
    ),
    (
        "AMP214",
        "never zeroed",
        project(
            INITIALIZE,
            "head = torch.nn.Linear(4, 4)\noptimizer.add_param_group({'params': head.parameters()})\n",
            loop("loss = loss + head(x).sum()\nmodel.zero_grad()\nBACKWARD\noptimizer.step()"),
        ),
    ),
    ("AMP211", "not reached", project(INITIALIZE, PLAIN, "def unused(loss):\n    BACKWARD\n")),
    ("AMP211", "no `amp.initialize`", project(SETUP, PLAIN)),
    ("AMP211", "handed on as a value", project(INITIALIZE, PLAIN, "import library\nlibrary.restore(amp)\n")),
    (
        "AMP211",
        "does not use the scaled",
        project(INITIALIZE, PLAIN.replace("BACKWARD", BACKWARD.replace("scaled.b", "loss.b"))),
    ),
    ("AMP210", "_amp_state", project(INITIALIZE, PLAIN, "print(amp._amp_state.opt_properties)\n")),
    ("AMP214", "now clips the true", project(INITIALIZE, PLAIN.replace("BACKWARD", "BACKWARD; CLIP"))),
    (
        "AMP214",
        "cast_model_type",
        project(SETUP, "amp.initialize(model, optimizer, cast_model_type=torch.half)\n", PLAIN),
    ),
    ("AMP203", "O3", project(SETUP, "amp.initialize(model.half(), optimizer, opt_level='O3')\n", PLAIN)),
    (
        "AMP213",
        "delay_overflow",
        project(INITIALIZE, PLAIN.replace("BACKWARD", BACKWARD.replace("r)", "r, delay_overflow_check=True)"))),
    ),
    (
        "AMP210",
        "overflow",
        fused("fp16_utils.FP16_Optimizer(torch.optim.SGD(model.parameters(), 1))\nprint(thing.overflow)"),
    ),
    (
        "AMP214",
        "old ones",
        fused("fp16_utils.FP16_Optimizer(torch.optim.SGD(model.parameters(), 1))\nthing.load_state_dict({})"),
    ),
    (
        "AMP210",
        "without calling",
        project(WRAPPED, loop("loss.backward()\noptimizer.step()").replace("model(", "net(")),
    ),
    (
        "AMP210",
        "second backward",
        project(WRAPPED, loop("loss.backward(retain_graph=True)\n(2 * loss).backward()\noptimizer.step()")),
    ),
    (
        "AMP210",
        "all frozen",
        project(
            WRAPPED,
            "apex.parallel.DistributedDataParallel(network().requires_grad_(False))\n",
            loop("loss.backward()\noptimizer.step()"),
        ),
    ),
    (
        "AMP210",
        "unfrozen after the wrap",
        project(
            SETUP + "import apex\nmodel[0].requires_grad_(False)\n",
            "model = apex.parallel.DistributedDataParallel(model)\nmodel.requires_grad_(True)\n",
            loop("loss.backward()\noptimizer.step()"),
        ),
    ),
    (
        "AMP214",
        "was false",
        project(WRAPPED, "isinstance(model, torch.nn.parallel.DistributedDataParallel)\n"),
    ),
    ("AMP214", "holds for both", fused("normalization.FusedLayerNorm(4)\nisinstance(thing, torch.nn.LayerNorm)")),
    (
        "AMP214",
        "drifted apart",
        project(
            INITIALIZE,
            "model = torch.nn.parallel.DistributedDataParallel(model)\n",
            loop("with model.no_sync():\n    BACKWARD\noptimizer.step()\noptimizer.zero_grad()"),
        ),
    ),
    (
        "AMP214",
        "after autocast has ended",
        project(INITIALIZE, PLAIN, "later = (model(x) for x in torch.utils.data.DataLoader([]))\n"),
    ),
    ("AMP214", "stepped on scaled", project(INITIALIZE, loop("model.zero_grad()\nBACKWARD; optimizer.step()"))),
    ("AMP210", "prep_param_lists", fused("fp16_utils.prep_param_lists(model)")),
    ("AMP210", "DynamicLossScaler", fused("fp16_utils.DynamicLossScaler()")),
    ("AMP210", "network_to_half", fused("fp16_utils.network_to_half(model)")),
    ("AMP210", "LARC", fused("parallel.LARC.LARC(torch.optim.SGD(model.parameters(), 1))")),
    ("AMP210", "fuse_relu", fused("parallel.SyncBatchNorm(4, fuse_relu=True)")),
    ("AMP210", "channel_last", fused("parallel.convert_syncbn_model(model, None, True)")),
    (
        "AMP210",
        "optimizer is made",
        fused("optimizers.FusedSGD(model.parameters(), 1)\napex.parallel.convert_syncbn_model(model)"),
    ),
    ("AMP210", "allreduce_buffers", fused("parallel.DistributedDataParallel(model)\nprint(thing.allreduce_buffers)")),
    ("AMP210", "subclassed", fused("parallel\nclass Mine(apex.parallel.DistributedDataParallel): pass")),
    ("AMP210", "max_grad_norm", fused("optimizers.FusedAdam(model.parameters(), max_grad_norm=1.0)")),
    ("AMP209", "bias_correction", fused("optimizers.FusedAdam(model.parameters(), 0.1, False)")),
    ("AMP209", "bias_correction", fused("optimizers.FusedAdam(model.parameters(), **dict(bias_correction=False))")),
    ("AMP209", "wd_after_momentum", fused("optimizers.FusedSGD(model.parameters(), 0.1, wd_after_momentum=True)")),
    ("AMP209", "adagrad_w_mode", fused("optimizers.FusedAdagrad(model.parameters(), adagrad_w_mode=True)")),
    ("AMP209", "FusedLAMB", fused("optimizers.FusedLAMB(model.parameters())")),
    ("AMP209", "FusedNovoGrad", fused("optimizers.FusedNovoGrad(model.parameters())")),
    ("AMP209", "MixedFusedLayerNorm", fused("normalization.MixedFusedLayerNorm(4)")),
    ("AMP209", "SoftmaxCrossEntropyLoss", fused("contrib.xentropy.SoftmaxCrossEntropyLoss")),
]


@pytest.mark.parametrize(("code", "words", "files"), LEFT, ids=[words for _, words, _ in LEFT])
def test_what_is_reported(code, words, files):
    migration, after = migrate(files)
    assert any(each.code == code and words in each.message for each in migration.findings), migration.findings
    if code in ("AMP209", "AMP210", "AMP211", "AMP212"):
        assert after == files


def test_a_kept_part_keeps_its_import_and_its_guard():
    guard = "try:\n    from apex.optimizers import FusedLAMB\nexcept ImportError:\n    FusedLAMB = None\n"
    files = project(guard + INITIALIZE.replace("torch.optim.SGD", "FusedLAMB") + PLAIN)
    text = migrate(files)[1]["train.py"].decode()
    assert guard in text
    assert "scaler.step(optimizer)" in text
    assert "import amp" not in text


def test_a_native_path_beside_apex_keeps_its_autocast():
    files = project(
        SETUP,
        """
        is_native = len(sys.argv) > 1
        if not is_native:
            model, optimizer = amp.initialize(model, optimizer)
        for x, y in batches():
            with torch.cuda.amp.autocast(enabled=is_native):
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            BACKWARD
            optimizer.step()
        """,
    )
    assert b"autocast(enabled=not is_native or torch.is_autocast_enabled()):" in migrate(files)[1]["train.py"]


def test_gradients_that_are_averaged_by_hand_stay_scaled_for_it():
    average = "for p in model.parameters():\n    torch.distributed.all_reduce(p.grad.data)\n    p.grad.data /= 2"
    files = project(INITIALIZE, loop(f"optimizer.zero_grad()\nBACKWARD\n{average}\nCLIP\noptimizer.step()"))
    text = migrate(files)[1]["train.py"]
    assert text.index(b"all_reduce") < text.index(b"unscale_") < text.index(b"clip_grad_norm_")


def test_the_wrapper_under_another_name():
    files = project(SETUP, "import apex\nWrapper = apex.parallel.DistributedDataParallel\nWrapper(model, 5000)\n")
    assert migrate(files)[1]["train.py"].endswith(b"Wrapper = DistributedDataParallel\nWrapper(model)\n")


def test_partial_migrates_around_a_second_backward():
    text = migrate(LEFT[0][2], partial=True)[1]["train.py"].decode()
    assert "# TODO(ddpmigrate): AMP212" in text
    assert "    loss.backward()\n    scaler.scale(loss).backward()\n" in text


def test_a_function_that_another_script_calls_keeps_its_signature(tmp_path):
    files = project(
        "from shared import evaluate\n" + INITIALIZE + PLAIN + "evaluate(model)\n",
        shared="def evaluate(model):\n    for x, _ in batches(8):\n        print(model(x).argmax(1))\n",
        other="from shared import evaluate\nevaluate(network())\n",
    )
    after = migrate(files)[1]
    assert all(run(after, tmp_path / "train").casts)
    assert not any(run({**after, "train.py": after["other.py"]}, tmp_path / "other").casts)


@pytest.mark.parametrize(
    ("model", "arguments", "expected"),
    [
        ("network()", "delay_allreduce=True", "(model)"),
        ("torch.nn.BatchNorm1d(4)", "5000", "(model, broadcast_buffers=False)"),
        ("transformers.BertModel()", "5000", "(model, broadcast_buffers=False, find_unused_parameters=True)"),
        ("library.Net()", "delay_allreduce=True", "(model, broadcast_buffers=False, find_unused_parameters=True)"),
    ],
)
def test_the_wrapper_gets_only_the_arguments_that_it_needs(model, arguments, expected):
    files = project(
        f"import library, transformers\nfrom apex.parallel import DistributedDataParallel\nmodel = {model}\n",
        f"optimizer = torch.optim.SGD(model.parameters(), 0.1)\nmodel = DistributedDataParallel(model, {arguments})\n",
        loop("loss.backward()\noptimizer.step()"),
    )
    assert f"model = DistributedDataParallel{expected}\n" in migrate(files)[1]["train.py"].decode()


@pytest.mark.parametrize("to", [True, False])
def test_only_freezing_stands_in_the_way_of_converting_batchnorm(to):
    setting = f"for p in model.parameters():\n    p.requires_grad = {to}\n"
    files = project(f"import apex\nmodel = network()\n{setting}model = apex.parallel.convert_syncbn_model(model)\n")
    assert any(each.severity == "blocker" for each in migrate(files)[0].findings) == (not to)


def test_a_method_of_a_loaded_model_runs_under_autocast():
    files = project(
        "from apex import amp\nmodel = amp.initialize(torch.load('model.pt'), opt_level='O3')\n"
        "with torch.no_grad():\n    print(model.infer(torch.load('mel.pt').half()))\n"
    )
    assert b"autocast():\n        print(model.infer(" in migrate(files)[1]["train.py"]


NATIVE = """\
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.cuda.amp.GradScaler()
for i, (x, y) in enumerate(batches()):
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    CLIP
    scaler.step(optimizer)
    scaler.update()
"""
UNSCALE, UPDATE = "    scaler.unscale_(optimizer)\n", "    scaler.update()\n"
UNCLIPPED = NATIVE.replace(UNSCALE + "    CLIP\n", "")
WIDE = NATIVE.replace("    with torch.cuda.amp.autocast():\n    ", "").split("for i", 1)


@pytest.mark.parametrize(
    ("code", "wrong", "right"),
    [
        ("AMP221", NATIVE.replace(UNSCALE, ""), NATIVE),
        ("AMP221", NATIVE.replace(UNSCALE + "    CLIP\n", "    CLIP\n" + UNSCALE), NATIVE),
        ("AMP222", NATIVE + "    optimizer.step()\n", NATIVE),
        ("AMP222", UNCLIPPED.replace("scaler.step(optimizer)\n" + UPDATE, "optimizer.step()\n"), UNCLIPPED),
        ("AMP223", NATIVE.replace("    scaler.scale", "    loss.backward()\n    scaler.scale"), NATIVE),
        ("AMP223", NATIVE.replace("scaler.scale(loss)", "loss"), NATIVE),
        ("AMP224", NATIVE.replace(UPDATE, ""), NATIVE),
        ("AMP225", WIDE[0] + "with torch.cuda.amp.autocast():\n" + textwrap.indent("for i" + WIDE[1], "    "), NATIVE),
        ("AMP226", "for i".join(WIDE), None),
        ("AMP221", NATIVE.replace("scaler.step(optimizer)\n", "if i % 2:\n        scaler.step(optimizer)\n    "), None),
    ],
)
def test_native_mistakes(code, wrong, right):
    migration, after = migrate(project(wrong))
    assert {each.code for each in migration.findings} == {code}
    assert after == project(right or wrong)


@pytest.mark.parametrize(
    "text",
    [
        NATIVE,
        NATIVE.replace(UNSCALE, "").replace("CLIP", CLIP.replace("0.2", "0.2 * scaler.get_scale()")),
        NATIVE.replace("torch.cuda.amp.autocast()", "(torch.cuda.amp.autocast if sys.argv else torch.enable_grad)()"),
        UNCLIPPED.split("    scaler.scale")[0]
        + """\
    if sys.argv:
        scaler.scale(loss).backward()
    else:
        loss.backward()
    if len(sys.argv) > 0:
        scaler.unscale_(optimizer)
        CLIP
        scaler.step(optimizer)
        scaler.update()
    else:
        CLIP
        optimizer.step()
""",
    ],
)
def test_right_native_code_is_left_alone(text):
    assert migrate(project(text))[0].findings == []


def test_a_scheduler_for_each_trial_s_optimizer_reads_no_gradients():
    steps = loop("BACKWARD\nif i % 2:\n    optimizer.step()\n    optimizer.zero_grad()")
    trial = textwrap.indent(INITIALIZE + "plan = zoo.warm_up(optimizer)\n" + steps, "    ")
    migration, after = migrate(project(f"import zoo\nfor trial in sys.argv:\n{trial}"))
    assert [each.status for each in migration.programs] == ["migrated"]
    assert b"unscale" not in after["train.py"]


@pytest.mark.parametrize(("call", "is_cast"), [("model(x)", True), ("model.generate(x)", False)])
def test_only_what_is_sure_to_be_floating_point_is_cast_on_its_way_to_the_cpu(call, is_cast):
    files = project(
        "import library\nfrom apex import amp\nmodel = library.Net()\n",
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n",
        "model, optimizer = amp.initialize(model, optimizer)\n",
        loop("optimizer.zero_grad()\nBACKWARD\noptimizer.step()"),
        f"shown = {call}\nprint(shown[0].cpu().tolist())\n",
    )
    assert ("shown[0].float().cpu()" in migrate(files)[1]["train.py"].decode()) == is_cast


@pytest.mark.parametrize(
    "again",
    ["optimizer = fp16_utils.FP16_Optimizer(optimizer)", "model = torch.nn.DataParallel(model)"],
    ids=["optimizer", "model"],
)
def test_a_loop_that_wraps_its_own_variable_is_followed_to_its_end(again):
    step = "optimizer.backward(loss)" if again.startswith("optimizer") else "BACKWARD"
    start = SETUP if again.startswith("optimizer") else INITIALIZE
    body = loop(f"optimizer.zero_grad()\n{step}\nCLIP\noptimizer.step()")
    migration, _ = migrate(project(start, f"from apex import fp16_utils\nfor _ in sys.argv:\n    {again}\n", body))
    codes = {each.code for each in migration.findings}
    assert codes and "GEN004" not in codes


@pytest.mark.parametrize("lazy", ["map(lambda x: model(x), rows)", "map(model, rows)", "(model(x) for x in rows)"])
def test_a_lazy_forward_pass_runs_while_autocast_is_on(lazy):
    _, after = migrate(project(INITIALIZE, PLAIN, f"rows = [torch.ones(4)]\nlater = {lazy}\nprint(next(later))\n"))
    assert "autocast():\n    later = iter(list(" in ast.unparse(ast.parse(after["train.py"]))


def test_a_library_s_scheduler_reads_no_gradients_as_it_is_made():
    run = "optimizer = library.Adam(model.parameters())\nwarm = library.WarmUp(optimizer)\n"
    run += "model, optimizer = amp.initialize(model, optimizer)\n"
    run += loop("BACKWARD\nif len(sys.argv) > 1:\n    optimizer.step()\n    warm.step()\n    model.zero_grad()")
    top = f"import library\nfrom apex import amp\ndef train(model):\n{textwrap.indent(run, '    ')}"
    files = project(top, "train(network())\ntrain(network())\n")
    assert [each.status for each in migrate(files)[0].programs] == ["migrated"]
