import json

import pytest

from tests.cli.support import CLASSIFIER, example, snapshot, write

IMPORTS, _, REST = CLASSIFIER.decode().partition("net = nn.Sequential")
TRAINING = "net = nn.Sequential" + REST  # the wrap is its fourth line


def notebook(*cells):
    cells = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# DataParallel"}, *cells], "nbformat": 4})


def findings(result):
    return [(item["code"], item["cell"], item["line"]) for item in json.loads(result.out)["findings"]]


def test_findings_name_the_cell(run):
    magics = "!pip list\n%matplotlib inline\nfiles = !ls\nif files:\n    !ls\ntorch.ones?"
    write({"a.ipynb": notebook(magics, "%%bash\nfor a in b; do :; done", IMPORTS, "%%time\n" + TRAINING)})
    result = run("check", ".", "--format", "json")
    assert result.status == 1
    assert ("RUN503", 5, 5) in findings(result)
    assert len({code for code, _, _ in findings(result)} - {"RUN503"}) > 1
    assert "RUN504" not in result.out
    assert not any(item["fixed"] for item in json.loads(result.out)["findings"])
    assert "a.ipynb:cell 5:5:" in run("check", ".").out
    assert "file=a.ipynb::RUN503 cell 5, line 5: DDP needs a script" in run("check", ".", "--format", "github").out


def test_a_notebook_is_never_rewritten_and_blocks_nothing(run):
    write({"a.ipynb": notebook(IMPORTS, TRAINING)})
    before = snapshot()
    result = run("rewrite", ".")
    assert (result.status, snapshot()) == (0, before)
    assert "RUN503" in result.out


def test_a_notebook_that_trains_nothing_is_clean(run):
    write({"a.ipynb": notebook("import torch\nprint('DataParallel(net)')")})
    assert run("check", ".").status == 0


@pytest.mark.parametrize(
    ("text", "cell"), [("<<<<<<< DataParallel", None), ('{"apex": 1}', None), (notebook("print 'a'"), 2)]
)
def test_what_cannot_be_read_is_named(run, text, cell):
    write({"a.ipynb": text})
    assert findings(run("check", ".", "--format", "json")) == [("RUN504", cell, 1)]


@pytest.mark.parametrize("code", ["RUN503", "RUN504"])
def test_the_examples_are_true(run, code):
    for cell, is_found in zip(example(code), (True, False), strict=True):
        write({"a.ipynb": notebook("import torch", cell)})
        assert (code in run("check", ".").out) == is_found
