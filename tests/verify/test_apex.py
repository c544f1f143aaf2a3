"""The stand-ins for apex, against torch's own parts and against mistakes with the scaler."""

import pytest

from tests.verify.scripts import NEW, OLD, programs, row

LOSS = OLD["loss"]
AUTOCAST = "with torch.cuda.amp.autocast():\n    "
NATIVE = {
    "before": "scaler = torch.cuda.amp.GradScaler()",
    "loss": AUTOCAST + LOSS,
    "backward": "scaler.scale(loss).backward()",
    "step": "scaler.step(opt); scaler.update()",
    "evaluate": AUTOCAST + OLD["evaluate"],
}
ALONE = {**OLD, "wrap": "model = net"}
TWO = "opt, other = (torch.optim.Adam(part.parameters()) for part in (net[:2], net[2:]))"
MULTIPROC = {
    **NEW,
    "start": """
        import apex, argparse
        parser = argparse.ArgumentParser()
        parser.add_argument('--rank', type=int, default=0)
        parser.add_argument('--world-size', type=int, default=1)
        R, W = vars(parser.parse_args()).values()
        torch.cuda.set_device(R)
        dist.init_process_group('nccl', rank=R, world_size=W)
    """,
    "loader": "loader = DataLoader(train_set, 6, sampler=DistributedSampler(train_set))",
    "wrap": "model = nn.Sequential(); model.module = net; reducer = apex.parallel.Reducer(net)",
    "step": "reducer.reduce(); opt.step()",
}
HALF_BATCH = {"loader": NEW["loader"].replace("12 // W", "6 // W")}
CLIP = "nn.utils.clip_grad_norm_({}, 0.1)\n"


def apex(arguments="opt_level='O1'", optimizers="opt"):
    return {
        "wrap": f"from apex import amp\nnet, _ = amp.initialize(net, {optimizers}, {arguments})\n" + OLD["wrap"],
        "backward": f"with amp.scale_loss(loss, {optimizers}) as scaled: scaled.backward()",
    }


def attacked(step):
    """The gradients of the first backward pass are cleared, so no step sees its overflow."""
    attack = "x.requires_grad_()\n{}\n{}\nx = x.detach() + 0.1 * x.grad.sign().nan_to_num(); opt.zero_grad()\n{}"
    return {
        "old": {**apex(), "loss": attack.format(LOSS, apex()["backward"], LOSS)},
        "new": {**NATIVE, "loss": attack.format(NATIVE["loss"], NATIVE["backward"], NATIVE["loss"]), "step": step},
    }


def renewed(part, code):
    return {**NATIVE, part: f"{NATIVE['before']}\n{code}"}


def fused(old, new):
    return {
        "old": {"optimizer": f"import apex\nopt = apex.optimizers.{old.format('net.parameters()')}"},
        "new": {"optimizer": f"opt = {new.format('net.parameters()')}"},
    }


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        row("O0 needs no scaler", old=apex("opt_level='O0'")),
        row("a scaler for each step", "scaler-renewed", old=apex(), new=renewed("backward", NATIVE["backward"])),
        row("O0 given autocast", "autocast extra-scaler", old=apex("opt_level='O0'"), new=NATIVE),
        row(
            "O2 with clipping and state",
            old={
                **apex("opt_level='O2'"),
                "step": CLIP.format("amp.master_params(opt)") + "opt.step()",
                "save": "torch.save({'amp': amp.state_dict(), 'opt': opt.state_dict()}, 'state.pt')",
            },
            new={
                **NATIVE,
                "step": "scaler.unscale_(opt)\n" + CLIP.format("net.parameters()") + NATIVE["step"],
                "save": "if R == 0: torch.save({'scaler': scaler.state_dict(), 'opt': opt.state_dict()}, 'state.pt')",
            },
        ),
        row(
            "one GPU and no process group",
            old={**apex(), "wrap": apex()["wrap"].replace("nn.DataParallel(net)", "net")},
            new={**ALONE, **NATIVE},
        ),
        row(
            "a loss that overflows in float16 at the first scale",
            old={**apex(), "loss": LOSS + " * 30"},
            new={**NATIVE, "loss": NATIVE["loss"] + " * 30"},
            optimizer="opt = torch.optim.Adam(net.parameters())",
        ),
        row("no scaler", "no-scaler", old=apex(), new={"loss": NATIVE["loss"], "evaluate": NATIVE["evaluate"]}),
        row("evaluation outside autocast", "autocast", old=apex(), new={**NATIVE, "evaluate": OLD["evaluate"]}),
        row(
            "a plain step after unscale_",
            "overflow",
            old=apex(),
            new={**NATIVE, "step": "scaler.unscale_(opt); opt.step(); scaler.update()"},
        ),
        row("an attack's backward pass before the step's", **attacked(NATIVE["step"])),
        row("an attack, and a plain step", "overflow", **attacked("scaler.unscale_(opt); opt.step(); scaler.update()")),
        row("no update", "crash", old=apex(), new={**NATIVE, "step": "scaler.step(opt)"}),
        row("the step inside autocast", "autocast-step", old=apex(), new={**NATIVE, "step": AUTOCAST + NATIVE["step"]}),
        row("weights left in half precision", "crash", old=apex("opt_level='O2'"), new={**NATIVE, "net": "net.half()"}),
        row(
            "binary cross entropy under autocast",
            "crash",
            old={**apex(), "loss": "loss = F.binary_cross_entropy(model(x).sigmoid(), x[:, :3].sigmoid())"},
            new={**NATIVE, "loss": AUTOCAST + "loss = F.binary_cross_entropy(model(x).sigmoid(), x[:, :3].sigmoid())"},
        ),
        row(
            "two optimizers, two losses and delay_unscale",
            optimizer=TWO,
            old={
                **apex("num_losses=2", "[opt, other]"),
                "step": "opt.step(); other.step(); other.zero_grad()",
                "backward": """
                     with amp.scale_loss(loss, [opt, other], loss_id=1, delay_unscale=True) as scaled: scaled.backward()
                     with amp.scale_loss(model(x).mean(), [opt, other], loss_id=1) as scaled: scaled.backward()
                 """,
            },
            new={
                **NATIVE,
                "step": "scaler.step(opt); scaler.step(other); scaler.update(); other.zero_grad()",
                "backward": NATIVE["backward"]
                + "\n"
                + AUTOCAST
                + "extra = model(x).mean()\nscaler.scale(extra).backward()",
            },
        ),
        row(
            "a handle from amp.init",
            new=NATIVE,
            old={
                "before": "from apex import amp; handle = amp.init()",
                "backward": "with handle.scale_loss(loss, opt) as scaled: scaled.backward()",
            },
        ),
        row(
            "FP16_Optimizer",
            new=NATIVE,
            old={
                "optimizer": "from apex.fp16_utils import *\nnet.half(); opt = FP16_Optimizer(opt, 1, True)",
                "backward": "opt.backward(loss)",
            },
        ),
        row(
            "O2 never used the gradients that it clipped in the model",
            "gradients",
            old={**apex("opt_level='O2'"), "step": CLIP.format("net.parameters()") + "opt.step()"},
            new={**NATIVE, "step": "scaler.unscale_(opt)\n" + CLIP.format("net.parameters()") + NATIVE["step"]},
        ),
        row(
            "FP16_Optimizer unscales a loss that the script has scaled",
            new=NATIVE,
            old={
                "optimizer": "from apex.fp16_utils import *\nnet.half(); opt = FP16_Optimizer(opt, 128)",
                "backward": "(loss * opt.loss_scale).backward(); opt.update_master_grads()",
            },
        ),
        row(
            "FusedAdam without adam_w_mode",
            **fused("FusedAdam({}, adam_w_mode=False, weight_decay=0.1)", "torch.optim.Adam({}, weight_decay=0.1)"),
        ),
        row("FusedSGD", **fused("FusedSGD({}, 0.1, 0.9, 0, 0.1, True)", "torch.optim.SGD({}, 0.1, 0.9, 0, 0.1, True)")),
        row("FusedAdagrad", **fused("FusedAdagrad({}, weight_decay=0.1)", "torch.optim.Adagrad({}, weight_decay=0.1)")),
        row(
            "FusedLayerNorm with another epsilon",
            "epsilon",
            old={"net": "import apex; net[1] = apex.normalization.FusedLayerNorm(8, eps=1e-6)"},
            new={"net": "net[1] = nn.LayerNorm(8)"},
        ),
        row("FusedLAMB kept", **fused("FusedLAMB({})", "__import__('apex').optimizers.FusedLAMB({})")),
        row("FusedLAMB swapped for AdamW", "update", **fused("FusedLAMB({})", "torch.optim.AdamW({}, eps=1e-6)")),
        row(
            "LARC dropped",
            "gradients",
            old={"optimizer": "from apex.parallel.LARC import LARC; opt = LARC(opt, 0.001)"},
        ),
        row(
            "apex's DDP and SyncBatchNorm",
            old={
                **NEW,
                "net": "import apex; net = apex.parallel.convert_syncbn_model(net)",
                "wrap": "model = apex.parallel.DistributedDataParallel(net, delay_allreduce=True)",
            },
            new={"net": "net = nn.SyncBatchNorm.convert_sync_batchnorm(net)"},
        ),
        row("multiproc's flags and a Reducer", old=MULTIPROC),
        row("multiproc's flags, and a batch size divided twice", "batch-size", old=MULTIPROC, new=HALF_BATCH),
        row(
            "summed gradients now averaged",
            "gradients",
            old={
                **NEW,
                "wrap": "import apex; model = apex.parallel.DistributedDataParallel(net, gradient_average=False)",
            },
        ),
        row(
            "SyncBatchNorm is BatchNorm on the whole batch",
            old={**ALONE, "save": ""},
            new={"net": "net = nn.SyncBatchNorm.convert_sync_batchnorm(net)"},
            save="",
        ),
    ],
)
def test_verdict(trees, sources, wanted):
    trees.write(*sources).expect(*wanted)


def test_a_scaler_for_each_epoch_and_bfloat16_are_notes(trees):
    new = renewed("new_epoch", NEW["new_epoch"]) | {"loss": AUTOCAST.replace("()", "(dtype=torch.bfloat16)") + LOSS}
    findings = trees.write(*programs(apex(), new)).expect(0).findings
    assert {each.check for each in findings} >= {"scaler-renewed", "bfloat16"}
