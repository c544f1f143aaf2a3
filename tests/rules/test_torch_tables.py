"""What the tables say of torch's layers and losses, against torch's own signatures."""

import inspect

import pytest
from torch import nn

from codemods.index.gradients import has_weights
from codemods.model.tensor_ops import CLASS_LOSSES, ELEMENT_LOSSES
from tests.rules.support import script
from tests.support import migrate

EXACT_WITHOUT_A_CHANGE = {"DDP130", "DDP131", "DDP132"}.isdisjoint
LOSSES = sorted(name for name in {*ELEMENT_LOSSES, *CLASS_LOSSES} if hasattr(nn, name) or hasattr(nn.functional, name))


def summed_by_position(name):
    """A call that gives `size_average=False`, or else `reduction='sum'`, with no keyword."""
    is_class = hasattr(nn, name)
    given = []
    for each in inspect.signature(getattr(nn if is_class else nn.functional, name)).parameters.values():
        if each.kind is each.KEYWORD_ONLY:
            return None
        if each.name in ("size_average", "reduction"):
            given.append("False" if each.name == "size_average" else "'sum'")
            return f"nn.{name}({', '.join(given)})(out, x)" if is_class else f"F.{name}({', '.join(given)})"
        given.append(("x" if given else "out") if each.default is each.empty else repr(each.default))


@pytest.mark.parametrize("call", [call for call in map(summed_by_position, LOSSES) if call])
def test_a_sum_that_is_asked_for_by_position_is_not_taken_for_a_mean(call):
    assert not EXACT_WITHOUT_A_CHANGE(migrate(script(loss=f"loss = {call}")).codes)


@pytest.mark.parametrize(
    ("loss", "is_per_sample"),
    [
        ("F.mse_loss(out, x)", True),
        ("F.mse_loss(out, x, weight=x.abs())", False),
        ("nn.InstanceNorm1d(1)(out[:, None]).mean()", True),
        ("nn.InstanceNorm1d(1, 1e-5, 0.1, False, True)(out[:, None]).mean()", False),
        ("(out.flip(1) - x).abs().mean()", True),
        ("(out.flip(1, 0) - x).abs().mean()", False),
        ("nn.Flatten()(out).softmax(-1).log().mean()", True),
        ("nn.Flatten(start_dim=0)(out).softmax(-1).log().mean()", False),
        ("out.unbind(1)[0].exp().mean()", True),
        ("out.unbind(1)[0].softmax(-1).log().mean()", False),
        ("out.view(len(x), 2, 2).transpose(-1, -2).softmax(-1).log().mean()", True),
        ("out.view(len(x), 4).transpose(-1, -2).softmax(-1).log().mean()", False),
        ("(F.cross_entropy(out, y, reduction='none') * (y > 0)).mean()", True),
        ("(F.cross_entropy(out, y, reduction='none') * (y > 0)).sum(-1).mean()", False),
        ("(out * table(y)).mean()", False),
    ],
)
def test_options_that_bring_samples_together(loss, is_per_sample):
    table = "table = nn.Embedding(4, 4, None, None, 2.0, True).cuda()"
    assert EXACT_WITHOUT_A_CHANGE(migrate(script(setup=table, loss=f"loss = {loss}")).codes) == is_per_sample


def test_every_loss_that_makes_a_layer_has_weights():
    losses = {name: inspect.getsource(getattr(nn, name)) for name in dir(nn) if name.endswith("Loss")}
    with_layers = {name for name, source in losses.items() if " = Linear(" in source}
    assert with_layers
    assert {name for name in losses if has_weights(f"torch.nn.{name}")} == with_layers
