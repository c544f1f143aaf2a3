"""One loop for training and evaluation, where the evaluation must not become one rank's part."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

TOP = fill(OLD | {"data": "on = len(sys.argv) < 9"}).partition("for epoch in")[0]
PHASES = """
def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()

loaders = {{'train': loader, 'val': val_loader}}
for epoch in range(2):
    for phase in {phases}:
        model.train(phase == 'train')
        total = 0
        for x, y in loaders[phase]:
            with torch.set_grad_enabled(phase == 'train'):
                {step}
            total += loss.item()
        if phase == 'val':
            print(total)
"""
LOSS = "loss = F.cross_entropy(model(x.cuda()), y.cuda())"
WRITTEN = "['train', 'val']"


def phased(phases=WRITTEN, test="phase == 'train'", step=None):
    step = step or f"{LOSS}\nif {test}:\n    update(loss)"
    return TOP + PHASES.format(phases=phases, step=step.replace("\n", "\n" + " " * 16))


UNCLEAR = {
    "an-optional-phase": phased(f"{WRITTEN} if on else ['train']"),
    "a-phase-now-and-then": phased(f"{WRITTEN}[: epoch + 1]"),
    "phases-from-outside": phased("os.getenv('PHASES', 'train,val').split(',')"),
    "a-test-with-another-term": phased("sorted(loaders)", "phase == 'train' and torch.isfinite(loss)"),
    "the-model-s-mode": phased(test="model.training"),
    "the-loss-s-mode": phased(test="loss.requires_grad"),
    "a-function-for-each-phase": phased(
        "sorted(loaders)",
        step=f"def look():\n    {LOSS}\n    return loss\ndef learn():\n    {LOSS}\n    update(loss)\n    return loss\n"
        "loss = {'train': learn, 'val': look}[phase]()",
    ),
}
CLEAR = {
    "written-phases": phased(),
    "an-optimizer-or-none": phased(
        step=f"given = opt if phase == 'train' else None\n{LOSS}\nif given:\n    update(loss)"
    ),
    "one-of-several-losses": fill(OLD | {"backward": "if epoch == 0: loss.backward()\nelif epoch: loss.backward()"}),
    "a-dry-run": fill(OLD | {"backward": "if len(sys.argv) > 9:\n    break\nloss.backward()"}),
}


@pytest.mark.parametrize("name", UNCLEAR | CLEAR)
def test_the_rewrite_is_equivalent(trees, name):
    old = (UNCLEAR | CLEAR)[name]
    trees.expect_equivalent_rewrite(old)
    assert ("DDP132" in migrate(old).codes) == (name in UNCLEAR)
