"""Programs that already use DDP, whose ranks may take different ways."""

import pytest

from tests.rules.support import case
from tests.rules.test_distributed import OPTIONS, assert_warnings, distributed
from tests.support import assert_sound, migrate

SKIP = "if {}:\n    continue\nout = model(x)"
STOP = "if {}:\n    break"
WAIT = "if {}:\n    dist.barrier()"
SAVE = "if {}:\n    torch.save(model.state_dict(), {})"
UPDATE = "def update(loss):\n    if loss.isnan():\n        {}\n        return\n    loss.backward()"
CAUGHT = "try:\n    loss.backward()\nexcept {}:\n    continue\nopt.step()"
OR_NONE = "def loss_of(out, y):\n    if {}:\n        return None\n    return F.cross_entropy(out, y)"
IF_ANY = {"loss": "loss = loss_of(out, y)", "update": "if loss is not None:\n    loss.backward()\nopt.step()"}
LEAKING = "dist.get_rank() == 0 and epoch % 5 == 0 or epoch == 2"
STARTED = "start = time.time()"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("skip-by-the-samples", "DDP332", forward=SKIP.format("y.sum() == 0")),
        case("skip-by-the-shape", forward=SKIP.format("len(y) < 2 or x.ndim != 2 or x.shape[0] < 2")),
        case("skip-by-chance", "DDP332", forward=SKIP.format("random.random() < 0.1")),
        case("skip-by-a-common-chance", top="random.seed(0)", forward=SKIP.format("random.random() < 0.1")),
        case("stop-by-the-clock", "DDP332", setup=STARTED, after_epoch=STOP.format("time.time() > start")),
        case("stop-by-a-sum-on-rank-0", "DDP332", after_epoch="dist.reduce(loss, 0)\n" + STOP.format("loss < 1")),
        case("stop-by-a-sum-on-all", after_epoch="dist.all_reduce(loss)\n" + STOP.format("loss < 1")),
        case("exit-when-done", "DDP332", top="import sys", after_epoch="if loss < 1:\n    sys.exit()"),
        case(
            "exit-on-an-error",
            top="import sys",
            update="if loss.isnan():\n    sys.exit(1)\nloss.backward()\nopt.step()",
        ),
        case(
            "repeat-a-step",
            "DDP332",
            update="while loss > 1:\n    loss = model(x).sum()\n    loss.backward()\nopt.step()",
        ),
        case("backward-if-finite", "DDP332", update="if loss.isfinite():\n    loss.backward()\nopt.step()"),
        case(
            "backward-either-way",
            update="if loss.isfinite():\n    loss.backward()\nelse:\n    (out.sum() * 0).backward()\nopt.step()",
        ),
        case("return-before-backward", "DDP332", top=UPDATE.format("pass"), update="update(loss)\nopt.step()"),
        case(
            "backward-before-the-return", top=UPDATE.format("(loss * 0).backward()"), update="update(loss)\nopt.step()"
        ),
        case("no-loss-for-some-samples", "DDP332", top=OR_NONE.format("y.sum() == 0"), **IF_ANY),
        case("no-loss-for-a-short-batch", top=OR_NONE.format("len(y) < 2"), **IF_ANY),
        case("step-by-the-loss", "DDP332", update="loss.backward()\nif loss < 9:\n    opt.step()"),
        case(
            "step-by-the-averaged-gradient",
            update="loss.backward()\nif nn.utils.clip_grad_norm_(model.parameters(), 1) < 9:\n    opt.step()",
        ),
        case("rate-by-the-loss", "DDP332", after_epoch="if loss > 1:\n    opt.param_groups[0]['lr'] /= 2"),
        case("roll-back-by-the-loss", "DDP332", after_epoch="if loss > 1:\n    model.load_state_dict({})"),
        case("wait-by-the-loss", "DDP332", after_epoch=WAIT.format("loss < 1")),
        case("wait-by-the-clock", "DDP332", setup=STARTED, after_epoch=WAIT.format("time.time() - start > 60")),
        case("wait-if-there-is-a-folder", setup="folder = time.strftime('%H')", after_epoch=WAIT.format("folder")),
        case("wait-if-there-are-figures", after_epoch="figures = {'loss': loss}\n" + WAIT.format("figures")),
        case("caught-error", "DDP332", update=CAUGHT.format("RuntimeError")),
        case("caught-interrupt", update=CAUGHT.format("KeyboardInterrupt")),
        case(
            "scaled-step-on-rank-0",
            "DDP332",
            setup="scaler = torch.cuda.amp.GradScaler()",
            update="scaler.scale(loss).backward()\nif dist.get_rank() == 0:\n    scaler.step(opt)\nscaler.update()",
            forward="with torch.autocast('cuda'):\n    out = model(x)",
        ),
        case("or-lets-all-save", "DDP170", after_epoch=SAVE.format(LEAKING, "'m.pt'")),
        case("or-lets-each-save-its-own", after_epoch=SAVE.format(LEAKING, "f'm{dist.get_rank()}.pt'")),
        case("or-in-brackets", after_epoch=SAVE.format("dist.get_rank() == 0 and (epoch % 5 or epoch == 2)", "'m.pt'")),
        case("or-an-option", top=OPTIONS, after_epoch=SAVE.format("not args.many or dist.get_rank() == 0", "'m.pt'")),
        case("or-lets-rank-0-wait", "DDP330", after_epoch=WAIT.format(LEAKING)),
    ],
)
def test_warnings(slots, expected):
    assert_warnings(slots, expected)


def test_a_write_that_an_or_lets_through_is_left_to_rank_zero():
    outcome = migrate(distributed(after_epoch=SAVE.format(LEAKING, "'m.pt'")))
    assert_sound(outcome)
    assert "epoch == 2:\n        if is_main_process():\n            torch.save(" in outcome.code()
    assert {each.severity for each in migrate(outcome.after).findings} <= {"note"}
