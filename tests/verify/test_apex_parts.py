"""Single stand-ins for apex, each against torch or against a property of its formula. They run inside the probe."""

import textwrap

import pytest

from ddpmigrate.verify.probe.job import Job, Size
from tests.support import DEVICE

START = """
import copy, math, torch, apex
import torch.distributed as dist
from apex import amp, fp16_utils, normalization, optimizers, parallel
from torch import nn
from torch.testing import assert_close

def trained(make, shape=(3,), steps=3):
    weight = nn.Parameter(torch.linspace(1, 2, math.prod(shape)).view(shape).cuda())
    optimizer = make([weight])
    for _ in range(steps):
        optimizer.zero_grad()
        weight.pow(3).sum().backward()
        optimizer.step()
    return weight.detach()

start = trained(lambda weights: None, steps=0)
net, x = nn.Linear(3, 2).cuda(), torch.arange(12.0).view(4, 3).cuda()
"""
CHECKS = {
    "NovoGrad on one number is AdamW": """
        novograd = lambda weights: optimizers.FusedNovoGrad(weights, 0.1, weight_decay=0.1, init_zero=True)
        assert_close(trained(novograd, (1,)), trained(lambda w: torch.optim.AdamW(w, 0.1, weight_decay=0.1), (1,)))
    """,
    "NovoGrad divides by the norm of the whole gradient": """
        moved = start - trained(lambda weights: optimizers.FusedNovoGrad(weights, 0.1, False, (0, 0.9)), steps=1)
        assert_close(moved, 0.1 * start**2 / (start**2).norm())
    """,
    "LAMB without decay is Adam, and with it moves by a share of the norm": """
        plain = lambda weights: optimizers.FusedLAMB(weights, 0.1, weight_decay=0, max_grad_norm=1e9)
        assert_close(trained(plain), trained(lambda weights: torch.optim.Adam(weights, 0.1, eps=1e-6)))
        moved = start - trained(lambda weights: optimizers.FusedLAMB(weights, 0.1), steps=1)
        assert_close(moved.norm(), 0.1 * start.norm())
    """,
    "LARC moves by the trusted share of the norm": """
        from apex.parallel.LARC import LARC
        moved = start - trained(lambda weights: LARC(torch.optim.SGD(weights, 1.0), 0.02), steps=1)
        assert_close(moved.norm(), 0.02 * start.norm())
    """,
    "decay after momentum is decoupled": """
        late = lambda weights: optimizers.FusedSGD(weights, 0.1, 0.9, weight_decay=0.5, wd_after_momentum=True)
        first = start - 0.1 * (3 * start**2 + 0.5 * start)
        assert_close(trained(late, steps=2), first - 0.1 * (0.9 * 3 * start**2 + 3 * first**2 + 0.5 * first))
    """,
    "norms": """
        assert_close(normalization.FusedRMSNorm(3, 0.0).cuda()(x).square().mean(1), torch.ones(4).cuda())
        assert_close(normalization.MixedFusedLayerNorm(3).cuda()(x), nn.LayerNorm(3).cuda()(x))
    """,
    "an overflow skips one step and halves the scale, which can be saved": """
        net, opt = amp.initialize(net, torch.optim.SGD(net.parameters(), 0.1), opt_level='O1')
        saved = amp.state_dict()
        for factor in (math.inf, 0.01):
            before = net.weight.clone()
            opt.zero_grad()
            with amp.scale_loss(net(x).sum() * factor, opt) as scaled:
                scaled.backward()
            opt.step()
            assert torch.equal(net.weight, before) == (factor == math.inf)
        assert amp.state_dict() == {'loss_scaler0': {'loss_scale': 2.0**15, 'unskipped': 1}}
        amp.load_state_dict(saved)
        assert amp.state_dict()['loss_scaler0']['loss_scale'] == 2.0**16
    """,
    "a wrapped optimizer unscales": """
        opt = amp.init().wrap_optimizer(torch.optim.SGD(net.parameters(), 0.1))
        loss = net(x).sum() / 256
        with opt.scale_loss(loss) as scaled:
            scaled.backward()
        assert scaled.item() == loss.item() * 2**16
        assert (net.bias.grad * 256).tolist() == [4, 4]
    """,
    "master weights, flat or not": """
        for is_flat in (False, True):
            model = fp16_utils.network_to_half(copy.deepcopy(net))
            own, masters = fp16_utils.prep_param_lists(model, is_flat)
            model(x).sum().backward()
            fp16_utils.model_grads_to_master_grads(own, masters, is_flat)
            torch.optim.SGD(masters, 0.5).step()
            fp16_utils.master_params_to_model_params(own, masters, is_flat)
            assert_close(model.state_dict()['1.bias'].float(), net.bias.detach() - 2, atol=2e-3, rtol=0)
    """,
    "a dynamic loss scaler": """
        scaler = fp16_utils.DynamicLossScaler(8, scale_window=2)
        scaler.backward(net(x).sum())
        assert net.bias.grad.tolist() == [32, 32] and not scaler.has_overflow(net.parameters())
        net.bias.grad[0] = math.inf
        scales = []
        for overflow in (scaler.has_overflow(net.parameters()), False, False):
            scaler.update_scale(overflow)
            scales.append(scaler.loss_scale)
        assert scales == [4, 4, 8]
    """,
}


def run(server, folder, code, **options):
    script = folder / "train.py"
    script.write_text(START + textwrap.dedent(code))
    result = server.run(Job(str(script), str(folder), (), 2, "record", size=Size(99), device=DEVICE, **options))
    assert result.outcome == "finished", result.ranks[result.culprit].log
    return result


@pytest.mark.parametrize("name", CHECKS)
def test_part(server, tmp_path, name):
    run(server, tmp_path, CHECKS[name])


def test_casts_can_be_turned_off(server, tmp_path):
    code = """
        amp.initialize(net, opt_level='O1')
        net(x)
        with amp.disable_casts():
            nn.Linear(3, 5).cuda()(x)
        amp.float_function(nn.Linear(3, 7).cuda().__call__)(x)
    """
    products = {event["layer"]: event["half"] for event in run(server, tmp_path, code)["product"]}
    assert products == {"linear [[2, 3], [2]]": True, "linear [[5, 3], [5]]": False}


def test_batch_norm_is_shared_within_its_group_alone(server, tmp_path):
    code = """
        dist.init_process_group('gloo')
        own = x + 10 * dist.get_rank()
        for size, batch in ((1, own), (2, torch.cat([x, x + 10]))):
            layer = parallel.SyncBatchNorm(3, process_group=parallel.create_syncbn_process_group(size)).cuda()
            assert_close(layer(own), (own - batch.mean(0)) / (batch.var(0, False) + 1e-5).sqrt())
    """
    run(server, tmp_path, code, launcher="torchrun")
