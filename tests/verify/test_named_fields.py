"""An entry of a dict batch has an element for each sample, or holds several tensors."""

import pytest

from tests.support import migrate
from tests.verify.test_changed_batches import program

SAMPLE = "{'x': X[at], 'y': Y[at], 'name': 'ab'[at % 5 == 0], 'views': [X[at], -X[at]], 'meta': {'w': X[at]}}"


def step(change):
    return program(f"gain = 1\n{change}", SAMPLE, "model(b['x'].cuda()) * gain, b['y'].cuda()")


PICKS = {
    "a-text-searched": "gain = 2 if 'b' in b['name'] else 1",
    "a-text-compared": "gain = 2 if b['name'][0] == 'b' else 1",
    "a-text-by-its-start": "gain = 2 if b['name'][-1].startswith('b') else 1",
    "a-number": "gain = 1 + b['y'][0].item()",
    "a-target": "gain = 1 + b['y'][0].cuda()",
    "a-row": "gain = b['x'][0].mean().cuda()",
    "a-row-stored": "b['x'] = b['x'] - b['x'][0]",
    "a-row-once-moved": "x = b['x'].cuda()\ngain = x[0].mean()",
}


@pytest.mark.parametrize("name", PICKS)
def test_a_pick_among_the_samples_is_equivalent(trees, name):
    trees.expect_equivalent_rewrite(step(PICKS[name]))


@pytest.mark.parametrize(
    "change",
    [
        "gain = b['views'][0].cuda()[:, :3] + b['views'][1].cuda()[:, :3]",
        "v = b['views']\nif torch.is_tensor(v):\n    v = v.cuda()\ngain = v[0].cuda()[:, :3]",
        "if 'w' in b['meta']:\n    gain = b['meta']['w'].cuda()[:, :3]",
        "gain = 2 if 'x' in b else 1",
        "print(b['name'][0], b['x'][0].max())",
    ],
)
def test_containers_and_reports_keep_the_shards(change):
    assert {"DDP130", "DDP132"}.isdisjoint(migrate(step(change)).codes)
