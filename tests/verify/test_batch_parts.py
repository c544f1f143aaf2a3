"""Batches that hold more than tensors of rows, and a loss that compares their samples."""

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

DATA = """
import collections
class Named(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, at):
        return {kind}(x=X[at], at=at, name=str(int(Y[at])))
train_set, table, weights = Named(), Y.numpy(), torch.ones(3)
def criterion(z, more):
    return ((z @ z.T).mean(1) * {factor}).mean()
"""
BY_NAME = "torch.tensor([float(each) for each in {}]).cuda()"
EXTRA = "more['x'].std().cuda() * torch.as_tensor(more['extra']).float().flatten()[::2].sum().cuda() / 9"


def program(factor, given="batch", change="", kind="dict", **parts):
    data = DATA.format(kind=kind, factor=factor)
    loss = f"{change}\nloss = criterion(model(batch['x'].cuda()), {given})"
    source = fill(OLD | {"start": "", "save": "", "data": data, "loss": loss} | parts)
    return source.replace("x, y in loader:\n        x, y = x.cuda(), y.cuda()", "batch in loader:")


GATHERED = {
    "names": program(BY_NAME.format("more"), "batch['name']"),
    "names-in-equal-parts": program(
        BY_NAME.format("more"), "batch['name']", loader="loader = DataLoader(train_set, 12, True, drop_last=True)"
    ),
    "a-count-of-names": program("more['name'].count('1')"),
    "an-array-from-a-table": program(BY_NAME.format("more"), "table[batch['at']]"),
    "a-user-dict": program(BY_NAME.format("more['name']"), kind="collections.UserDict"),
    "tensors-in-a-user-dict": program("more['x'].std().cuda()", kind="collections.UserDict"),
    "tensors-in-a-default-dict": program(
        "more['x'].std().cuda()", kind="(lambda **fields: collections.defaultdict(list, fields))"
    ),
    "more-rows": program(EXTRA, change="batch.update(extra=batch['x'] * 2)"),
}
WHOLE = {
    "weights-beside-rows": program(EXTRA, "{'x': batch['x'], 'extra': weights}"),
    "keys-beside-rows": program("sum(more[k].std() for k in more['keys']).cuda()", "{'x': batch['x'], 'keys': ['x']}"),
    "stored-weights": program(EXTRA, change="batch['extra'] = weights"),
    "weights-by-update": program(EXTRA, change="batch.update(extra=weights)"),
    "merged-weights": program(EXTRA, "batch | {'extra': weights}"),
    "weights-in-a-copy": program(EXTRA, "{k: v for k, v in batch.items()}", change="batch['extra'] = weights"),
    "a-stored-mean": program(EXTRA, change="batch['extra'] = batch['x'].abs().mean()"),
    "stored-columns": program(EXTRA, change="batch['extra'] = batch['x'].T"),
}


@pytest.mark.parametrize("name", GATHERED | WHOLE)
def test_the_rewrite_is_equivalent(trees, name):
    old = (GATHERED | WHOLE)[name]
    assert ("WholeBatchDDP" in migrate(old).code()) == (name in WHOLE)
    trees.expect_equivalent_rewrite(old)
