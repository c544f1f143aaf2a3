import pytest

from tests.rules.support import assert_refused, assert_rewritten, case

STEP = "try:\n    opt.zero_grad()\n    loss.backward()\n    opt.step()\n"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("error-is-raised-again", "!DDP191", update=STEP + "except RuntimeError:\n    print(epoch)\n    raise"),
        case("interrupt", "!DDP191", update=STEP + "except KeyboardInterrupt:\n    break"),
        case("everything-is-seen", "!DDP192"),
        case("unseen-model", "DDP192", top="import zoo", model="model = nn.DataParallel(zoo.build().cuda())"),
        case("unseen-loss-gets-the-whole-batch", "DDP131", top="import zoo", loss="loss = zoo.loss(out, y)"),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("out-of-memory-is-skipped", "DDP191", update=STEP + "except RuntimeError:\n    continue"),
        case("bare-except", "DDP191", update=STEP + "except:\n    pass"),
        case(
            "suppressed",
            "DDP191",
            top="import contextlib",
            update="with contextlib.suppress(RuntimeError):\n    loss.backward()\n    opt.step()",
        ),
        case("a-framework-steps", "DDP190", top="import zoo", forward="", loss="", update="zoo.step(model, opt, x, y)"),
        case(
            "update-by-hand",
            "DDP190",
            optimizer="",
            update="model.zero_grad()\nloss.backward()\nfor p in model.parameters():\n    p.data -= 0.1 * p.grad",
        ),
        case(
            "sum-of-what-a-hook-kept",
            "DDP196",
            setup="kept = []\nmodel.module.body.register_forward_hook(lambda layer, given, made: kept.append(made))",
            loss="loss = F.cross_entropy(out, y) + sum(each.pow(2).sum() for each in kept)",
        ),
    ],
)
def test_refused(slots, expected):
    assert_refused(slots, expected)
