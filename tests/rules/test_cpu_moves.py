"""A wrapped model that goes to the CPU loses DDP's hooks."""

import pytest

from tests.rules.support import assert_rewritten, case

SAVE = "torch.save({}.state_dict(), 'last.pt')"
BY_HAND = ("Replica(", "average_gradients(opt)", "!deepcopy")
BACK = "\nmodel.cuda()"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("saved-by-to", "deepcopy(model).to('cpu')", after_epoch=SAVE.format("model.to('cpu')") + BACK),
        case("a-layer", "deepcopy(model.module.head)", after_epoch=SAVE.format("model.module.head.cpu()") + BACK),
        case("assigned", *BY_HAND, after_epoch=f"model = model.cpu()\n{SAVE.format('model')}\nmodel = model.cuda()"),
        case("to-a-device", *BY_HAND, after_epoch=f"model.to(torch.device('cpu'))\n{SAVE.format('model')}{BACK}"),
        case("run-there", *BY_HAND, after_epoch=f"print(model.module.cpu()(torch.ones(1, 4))){BACK}"),
        case(
            "to-whatever-there-is", "!Replica", after_epoch="model.to('cuda' if torch.cuda.is_available() else 'cpu')"
        ),
        case("an-output", "!Replica", "!deepcopy", after_epoch="print(out.cpu(), model.module.head.weight.to('cpu'))"),
        case("after-training", "!Replica", "!deepcopy", end=f"model.cpu()\n{SAVE.format('model')}"),
        case("halved-after-training", "!Replica", end=f"model.half()\n{SAVE.format('model')}"),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)
