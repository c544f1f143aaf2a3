"""Scripts that count their GPUs, or ask which one they are on, train the same once they are rewritten."""

import pytest

from tests.support import assert_sound, migrate
from tests.verify.scripts import OLD, fill


def losing(body, loss):
    """The model is given `x` and `y`, and `body` ends its `forward`."""
    net = f"class Net(nn.Sequential):\n    def forward(self, x, y):\n        out = super().forward(x)\n        {body}\n"
    return {"net": net + "net = Net(*net)", "loss": f"loss = {loss}", "evaluate": "pass", "report": ""}


EACH = "return F.cross_entropy(out, y)[None]"
OWN_PART = "return F.cross_entropy(out, out.new_tensor([*map(int, y[x.get_device() * 6 :][:6])]).long())"
NAMED = "train_set = [(x, str(y.item())) for x, y in train_set]"
SCRIPTS = {
    "first-of-the-losses": losing(EACH, "model(x, y)[0]"),
    "losses-over-the-listed-gpus": losing(EACH, "model(x, y).sum() / len(model.device_ids)"),
    "rate-by-the-listed-gpus": {"before": "opt.param_groups[0]['lr'] *= len(model.device_ids)"},
    "devices-of-the-wrapper": {
        "loss": "loss = F.cross_entropy(model(x.to(model.src_device_obj)), y.cuda(model.output_device))",
        "new_epoch": "torch.zeros(1, device=model.device_ids[0])",
    },
    "losses-over-their-number": losing("return F.cross_entropy(out, y)", "(each := model(x, y)).sum() / len(each)"),
    "losses-over-their-shape": losing("return F.cross_entropy(out, y)", "(each := model(x, y)).sum() / each.shape[0]"),
    "setting-for-each-gpu": losing("return out * y[x.device.index]", "F.cross_entropy(model(x, [1.0, 2.0]), y)"),
    "names-by-the-gpu": {**losing(OWN_PART, "model(x, y).mean()"), "data": NAMED},
    "latest-checkpoint": {
        "data": "import glob\nos.makedirs('runs', exist_ok=True)",
        "new_epoch": "for name in sorted(glob.glob('runs/*.pt'))[-1:]:\n    model.load_state_dict(torch.load(name))",
        "save": "time.sleep(0.1)\ntorch.save(model.state_dict(), f'runs/{epoch}.pt')",
    },
}


@pytest.mark.parametrize("parts", SCRIPTS.values(), ids=SCRIPTS)
def test_the_rewrite_is_equivalent(trees, parts):
    old = fill({**OLD, "start": "", "save": "", **parts})
    if NAMED in old:
        old = old.replace("x, y = x.cuda(), y.cuda()", "x = x.cuda()")
    outcome = migrate(old)
    assert outcome.status == "migrated", outcome.findings
    assert_sound(outcome)
    trees.write(old, outcome.after["train.py"].decode()).expect(0)
