"""A gather makes copies. They may outlive it, and the originals may still be read or changed."""

import textwrap

import pytest

from tests.support import migrate
from tests.verify.scripts import OLD, fill

PAIRS = "apart = torch.cdist(o, o)\nalike = y[:, None] == y[None]\nloss = apart[alike].mean() - apart[~alike].mean()"
STEP = f"o = model(x)\n{PAIRS}"
SAVE = "torch.save({'model': model.state_dict(), 'figure': figure}, 'model.pt')"
HOLDER = "import functools, types\nheld = types.SimpleNamespace(y=torch.zeros(1).cuda())\n"


def program(loss, after_step="", figure="total", before=""):
    parts = {"loss": loss, "step": f"opt.step()\n{after_step}", "report": f"figure = {figure}", "save": SAVE}
    return fill(OLD | {"start": "", "new_epoch": "total, kept = 0, []", "before": HOLDER + before} | parts)


def function(header, *lines):
    return f"def {header}:\n" + textwrap.indent("\n".join(lines), "    ")


def in_step(result, extra="", **parts):
    """A function runs the model and compares the samples."""
    return program(
        "loss, more = run(x, y)", before=function("run(x, y)", STEP, extra, f"return loss, {result}"), **parts
    )


def in_loss(result, extra="", then="", **parts):
    """A function only compares them."""
    criterion = function("criterion(o, y)", extra, PAIRS, f"return loss, {result}")
    return program(f"o = model(x)\nloss, more = criterion(o, y)\n{then}", before=criterion, **parts)


def beside(first, original, **parts):
    return program(f"{first}\n{STEP}\nloss = loss + {original}.sum() * o.mean()", **parts)


PLAIN = "o = model(x)\nloss = F.cross_entropy(o, y)"
GATHERED = {
    "a-list-of-outputs": program(STEP, "kept.append(o.detach())", "torch.cat(kept).sum().item()"),
    "a-list-of-labels": program(STEP, "kept.append(y)", "torch.cat(kept).sum().item()"),
    "a-bank-of-the-epoch": program(f"{STEP}\nkept.append(o.detach())\nloss += (o @ torch.cat(kept).T).exp().mean()"),
    "arrays-joined-later": program(PLAIN, "kept.append(o.detach().cpu().numpy())", "float(np.concatenate(kept).std())"),
    "kept-by-the-loss": in_loss("None", "kept.append(y)", figure="torch.cat(kept).sum().item()"),
    "returned-by-the-loss": in_loss("o", after_step="total += more.sum().item()"),
    "changed-by-the-loss": in_loss("None", "y[y == 2] = 1", "loss = loss + F.cross_entropy(o, y)"),
    "clipped-by-the-loss": in_loss("None", "F.relu(o, inplace=True)", "loss = loss + F.cross_entropy(o, y)"),
    "the-caller-has-its-own": in_step("None", after_step="total += y.sum().item()"),
}
WHOLE = {
    "returned": in_step("o", after_step="total += more.sum().item()"),
    "returned-and-printed": in_step("o.argmax(1)", after_step="print((more == y).sum())"),
    "left-in-an-attribute": in_step("None", "held.o = o", after_step="total += held.o.sum().item()"),
    "left-in-a-global": in_step("None", "global last\nlast = o", after_step="total += last.sum().item()"),
    "changed-in-a-call": in_step("None", "y.clamp_(max=1)", after_step="total += y.sum().item()"),
    "read-after-the-loop": program(STEP, figure="y.sum().item()"),
    "read-in-the-next-round": program(f"weight = held.y.sum()\n{STEP}\nloss = loss + weight * o.mean()\nheld.y = y"),
    "kept-before-and-after": program(f"kept.append(y)\n{STEP}", "kept.append(y + 1)", "torch.cat(kept).sum().item()"),
    "an-inner-loop": program("for turn in range(2):\n" + textwrap.indent(STEP, "    ")),
    "an-unrolled-loop": program("for x in (x, x * 2):\n" + textwrap.indent(f"y = y + 0\n{STEP}", "    ")),
    "an-attribute-beside": beside("held.y = y", "held.y"),
    "a-default-beside": beside("get = lambda labels=y: labels", "get()"),
    "a-partial-beside": beside("get = functools.partial(torch.abs, y)", "get()"),
    "a-global-beside": beside("labels = y", "get()", before="def get(): return labels"),
    "a-view-beside": program(f"view = y[:]\n{STEP}\ny.clamp_(max=1)\nloss = loss + F.cross_entropy(o, view)"),
}


@pytest.mark.parametrize("name", GATHERED)
def test_a_gather_is_equivalent(trees, name):
    assert "DDP131" in migrate(GATHERED[name]).codes
    trees.expect_equivalent_rewrite(GATHERED[name])


@pytest.mark.parametrize("name", WHOLE)
def test_where_a_copy_could_be_confused_with_its_original_the_batch_stays_whole(name):
    assert {"DDP131", "DDP132"} & migrate(WHOLE[name]).codes == {"DDP132"}


def test_a_printed_count_of_the_whole_batch_is_divided_by_its_size():
    source = in_loss("(o.argmax(1) == y).sum().item()", after_step="print(more / len(y))")
    assert "print(more / (len(y) * get_world_size()))" in migrate(source).code()


def test_what_the_step_only_measures_is_not_gathered():
    assert "o, y = gather_equal(o, y)\n" in migrate(program(STEP, "total += x.size(0)")).code()


def test_what_a_call_is_given_whole_is_not_gathered_again_inside_it(trees):
    lines = ("seen += torch.bincount(y, minlength=3).cpu()", "print((o.argmax(1) == y).float().mean())", "return seen")
    before = "head, seen = nn.BatchNorm1d(3, affine=False).cuda(), torch.zeros(3)\n"
    before += function("count(seen, o, y)", *lines)
    loss = "o = head(model(x))\nloss = F.cross_entropy(o, y)"
    trees.expect_equivalent_rewrite(program(loss, "seen = count(seen, o, y)", "seen[0].item()", before))
