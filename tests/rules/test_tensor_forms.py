"""Whether an expression keeps samples apart: what the analysis says, against what torch makes of two half batches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.rules.support import assert_rewritten, script
from tests.support import migrate

SETUP = "table = torch.arange(64.0).view(16, 4).sin()"
STEP = "n = len(y)\n{}\nloss = F.cross_entropy(out, y) + z.float().sin().mean()"
APART = [
    "z = out[range(n), y]",
    "z = out[np.arange(out.shape[0]), y]",
    "z = out[torch.arange(0, out.size(0)).long(), y]",
    "z = out[torch.arange(n)[:, None], out.topk(2, 1)[1]]",
    "z = out[torch.arange(n).view(-1, 1), y.unsqueeze(1)]",
    "z = torch.zeros_like(out); z[torch.arange(n), y] = 1; z = z * out",
    "z = out.clone(); z[range(n), y] -= 0.3",
    "rows = out.view(-1, 2); z = rows[torch.arange(len(rows)), x.view(-1, 2).argmax(1)]",
    "z = torch.take_along_dim(out, y[:, None], dim=1)",
    "z = table[y] * out",
    "z = table[y, y] * out[:, 0]",
    "z = table[:4, y].t() * out",
    "z = table.index_select(1, y).t()[:, :4] * out",
    "z = torch.bmm(out.unsqueeze(1), x.unsqueeze(2))",
    "z = out.view(n, 2, 2) @ x.view(n, 2, 2)",
    "z = torch.einsum('nc,nc->n', [out, x])",
    "z = torch.einsum('nc, kc -> kn', out, table).t().softmax(1)",
    "z = torch.fft.rfft(out).abs()",
    "z = torch.fft.fft2(out.view(n, 2, 2)).real",
    "z = torch.diff(out)",
    "z = sum(out.t())",
    "left, top, right, bottom = out.t(); z = (right - left) * (bottom - top)",
    "z = out * out.sum(0).shape[0]",
    "z = out / out.mean(0).size(0)",
    "z = sum(w * each.mean(1) for w, each in zip([1, 0.4], [out, x]))",
]
TOGETHER = [
    "z = out[torch.arange(1, n), 0]",
    "z = out[torch.arange(0, n, 3), 0]",
    "z = out[torch.arange(n) if epoch == 0 else y, y]",
    "z = out.view(-1, 1)[torch.arange(n), 0]",
    "z = out[torch.arange(n), y.view(-1, 1)]",
    "z = out[torch.arange(n)[:, None], y]",
    "z = out[torch.arange(n), out.topk(1, 1)[1]]",
    "z = out.repeat(1, 4).cumsum(1)[torch.arange(n), torch.arange(n)]",
    "z = out * torch.arange(n)[:, None]",
    "z = out[(y + 1) % 4]",
    "z = out[out.argsort(1)[:, 0]]",
    "z = out.clone(); z[y.view(-1)] = 0",
    "z = out.gather(1, torch.tensor([[0], [1]]))",
    "z = table.gather(1, y[:, None]) * out",
    "z = table[:, y].softmax(1)[:4].t() * out",
    "z = table[y[:, None], y]",
    "z = sum(out.t()).softmax(-1)",
    "z = out.repeat(n, 1, 1).softmax(1)",
    "z = y.repeat(1, 2).cumsum(1)",
    "z = out[:, 0].view(n, 1) - x[:, 0]",
    "z = torch.ones(n, 1) * out[:, 0] * x[:, :1]",
    "z = torch.einsum('nc,kc->nk', out, x)",
    "z = torch.einsum('nc,nk->ck', out, x)",
    "z = out.view(n, 4) @ x.view(n, 4).t()",
    "z = torch.fft.fft(out, dim=0).abs()",
    "z = torch.fft.fft2(out.view(n, 4)).abs()",
    "z = torch.diff(out[:, 0])",
    "left, top, right, bottom = out.t(); z = left.sum(0)",
    "one, other = out.view(2, -1); z = one * other",
    "z = out.t().sum(0, keepdim=True).softmax(1)",
    "z = out.mean(1, keepdims=True) * x[:, 0]",
    "z = out * torch.tensor(np.sort(x.numpy(), 1)[0])",
    "z = out * torch.tensor(x.numpy().max(1)[0])",
    "z = torch.cat([out[y > 0], x[y == 0]]).view(-1).chunk(2)[0]",
]


def halves_average_to_the_whole(step):
    generator = torch.Generator().manual_seed(0)
    batch = [torch.randn(14, 4, generator=generator), torch.randn(14, 4, generator=generator)]
    batch.append(torch.randint(4, (14,), generator=generator))

    def loss(out, x, y):
        names = {"torch": torch, "np": np, "F": F, "epoch": 1, "out": out, "x": x, "y": y}
        exec(f"{SETUP}\n{step}", names)
        return names["loss"].item()

    halves = [loss(*half) for half in zip(*(each.chunk(2) for each in batch), strict=True)]
    return sum(halves) / 2 == pytest.approx(loss(*batch), rel=1e-5)


@pytest.mark.parametrize("form", APART + TOGETHER)
def test_only_what_brings_samples_together_is_changed(form):
    step = STEP.format(form)
    is_unchanged = {"DDP130", "DDP131", "DDP132"}.isdisjoint(migrate(script(setup=SETUP, loss=step)).codes)
    assert is_unchanged == halves_average_to_the_whole(step) == (form in APART)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("loss = torch.std(input=out, dim=0).mean()", ["torch.std(input=gather_equal(out)"]),
        ("total = out.sum(0)\ntotal[0].zero_()\nloss = total.exp().mean()", ["!sum_over_ranks(total[0])"]),
        ("some = out[y > 0]\nloss = some.view((len(some), -1)).exp().sum()", ["!sum_over_ranks(len("]),
        ("loss = sum([out, x.sum()]).mean()", ["sum_over_ranks(x.sum())"]),
        ("loss = (out.view(len(torch.cdist(x, x)), -1) * x).mean()", ["out, x = gather_equal(out, x)"]),
    ],
)
def test_where_the_exchange_goes(loss, expected):
    assert_rewritten({"loss": loss}, expected)


@pytest.mark.parametrize(
    ("setup", "loss", "expected"),
    [
        ("PAD = nn.CrossEntropyLoss().ignore_index", "F.cross_entropy(out, y)", "whole_batch_class_loss("),
        ("import functools\nscore = functools.partial(F.cross_entropy, ignore_index=1)", "score(out, y)", "DDP131"),
        ("import functools\nscore = functools.partial(F.nll_loss, weight=torch.ones(4))", "score(out, y)", "DDP131"),
        ("goal = torch.ones(4).cuda()", "F.l1_loss(goal, out[y > 0])", "DDP131"),
        ("norm = nn.BatchNorm1d(4).cuda().eval()", "norm(out).exp().mean()", "!DDP131"),
        ("norm = nn.BatchNorm1d(4, track_running_stats=False).cuda().eval()", "norm(out).exp().mean()", "DDP131"),
        ("mix = nn.TransformerEncoderLayer(4, 1).cuda().eval()", "mix(out).exp().mean()", "DDP131"),
    ],
)
def test_settings_that_are_made_elsewhere(setup, loss, expected):
    assert_rewritten({"setup": setup, "loss": f"loss = {loss}"}, [expected])


def test_a_draw_for_each_of_a_range_of_samples_is_made_for_the_whole_batch():
    weights = "weights = torch.tensor([random.random() for _ in range(len(x))]).cuda()"
    assert_rewritten({"loss": f"{weights}\nloss = (out[:, 0] * weights).mean()"}, ["DDP132"])


def test_a_sum_of_losses_that_is_read_after_its_backward_pass_costs_nothing():
    loss = "loss = sum([F.cross_entropy(out, y), out.mean()])"
    assert_rewritten({"loss": loss, "after_epoch": "print(loss.item())"}, ["!_over_ranks"])


def test_the_losses_in_an_unseen_model_s_dict_need_no_gather():
    model = "import zoo\nmodel = nn.DataParallel(zoo.Net().cuda())"
    slots = {"forward": "out, parts = model(x)", "loss": "loss = sum(each.mean() for each in parts.values())"}
    assert_rewritten({"model": model} | slots, ["!DDP131", "!DDP132"])


def test_a_part_of_the_gradient_of_the_samples_still_depends_on_their_number():
    forward = "x.requires_grad_()\nF.cross_entropy(model(x), y).backward()\nout = model(x + x.grad[:, :1].detach())"
    assert_rewritten({"forward": forward}, ["DDP132"])


def test_the_note_on_the_whole_batch_loop_quotes_its_cause():
    findings = migrate(script(forward="out = model(x[torch.randperm(len(x))])")).findings
    assert ["`torch.randperm(len(x))` needs" in each.message for each in findings if each.code == "DDP132"] == [True]


def test_a_difference_along_the_last_axis_of_a_batch_s_tensor_is_noted():
    assert_rewritten({"loss": "loss = (torch.diff(y) * out[:, 1:]).mean()"}, ["DDP138"])
