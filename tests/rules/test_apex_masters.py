"""Under O2 and FP16_Optimizer, the model's weights and gradients were not those that a step used."""

import pytest

from tests.rules.apex_support import migrate

SCRIPT = """\
import sys, torch
from apex import amp
from apex.fp16_utils import FP16_Optimizer
model, other = torch.nn.Linear(4, 4).cuda(), torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{setup}
for x in torch.ones(3, 2, 4).cuda():
    optimizer.zero_grad()
    loss = model(x).mean()
    {backward}
    {before_step}
    optimizer.step()
    {after_step}
"""
O1 = {
    "setup": "model, optimizer = amp.initialize(model, optimizer, opt_level='O1')",
    "backward": "with amp.scale_loss(loss, optimizer) as scaled: scaled.backward()",
}
O2 = {**O1, "setup": O1["setup"].replace("O1", "O2")}
FP16 = {"setup": "optimizer = FP16_Optimizer(optimizer, 128)", "backward": "optimizer.backward(loss)"}
CLIP = "torch.nn.utils.clip_grad_norm_({}, 1)"
CLAMP = "for p in {}: p.data.clamp_(-1, 1)"
LOAD = "\nmodel.load_state_dict(torch.load('a'))"
UPDATE = "optimizer.update_master_grads()"
NORM = "print(sum(p.grad.norm() for p in model.parameters()) / optimizer.loss_scale)"


def said(slots):
    migration, _ = migrate({"train.py": SCRIPT.format(**{"before_step": "", "after_step": "", **slots}).encode()})
    return {each.code: each.message for each in migration.findings if each.code in ("AMP211", "AMP214")}


@pytest.mark.parametrize("level", [O2, FP16], ids=["O2", "FP16_Optimizer"])
@pytest.mark.parametrize(
    ("slots", "words"),
    [
        ({"before_step": CLIP.format("model.parameters()")}, "stepped on copies"),
        ({"before_step": "model.weight.grad.mul_(2)"}, "stepped on copies"),
        ({"before_step": "model(x * 2).mean().backward()"}, "plain backward"),
        ({"after_step": CLAMP.format("model.parameters()")}, "overwrote"),
    ],
)
def test_what_had_no_effect_gets_a_warning(level, slots, words):
    assert words in said({**level, **slots})["AMP214"]
    assert all("past the step" in message for message in said({**O1, **slots}).values())


@pytest.mark.parametrize(
    "slots",
    [
        {**O2, "before_step": CLIP.format("amp.master_params(optimizer)")},
        {**O2, "before_step": CLAMP.format("amp.master_params(optimizer)")},
        {**O2, "after_step": CLAMP.format("other.parameters()")},
        {**O2, "setup": O2["setup"] + LOAD},
        {**O2, "backward": O2["backward"] + "; torch.distributed.all_reduce(model.weight.grad)"},
        {**FP16, "backward": "optimizer.backward(loss, False)", "before_step": f"model.weight.grad.neg_(); {UPDATE}"},
        {**O2, "setup": O2["setup"].replace("'O2'", "'O2', master_weights=False"), "after_step": LOAD.strip()},
        {**FP16, "before_step": "for p in optimizer.param_groups[0]['params']: p.grad.clamp_(-1, 1)"},
        {**FP16, "before_step": "optimizer.clip_master_grads(1)", "after_step": "print(loss, optimizer.loss_scale)"},
        {
            "setup": f"half = sys.argv[1:]\nif half: {FP16['setup']}",
            "backward": "if half: optimizer.backward(loss)\n    else: loss.backward(); " + CLIP.format("model.weight"),
        },
    ],
)
def test_what_reached_the_masters_gets_none(slots):
    assert not said(slots)


def test_weights_that_are_loaded_after_fp16_optimizer_were_lost():
    assert "overwrote" in said({**FP16, "setup": FP16["setup"] + LOAD})["AMP214"]


@pytest.mark.parametrize(
    "slots",
    [
        {**FP16, "backward": f"(loss * optimizer.loss_scale).backward(); {UPDATE}"},
        {**FP16, "before_step": NORM},
        {
            "setup": "scale = float(sys.argv[1])\noptimizer = FP16_Optimizer(optimizer, static_loss_scale=scale)",
            "backward": f"(scale * loss).backward(); {UPDATE}",
        },
        {**O2, "before_step": CLIP.format("model.parameters()")[:-2] + "amp._amp_state.loss_scalers[0].loss_scale())"},
    ],
)
def test_a_scale_that_is_applied_by_hand_needs_a_person(slots):
    assert "by hand" in said(slots)["AMP211"]
