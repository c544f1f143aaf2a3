"""Generated training programs. `pytest --long tests/properties` tries every shape, and many more mixtures."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, note

from tests.properties.programs import SHAPES, Recipe, recipes, renamings
from tests.support import assert_sound, migrate, write
from tests.verify.conftest import Trees

EVERY_SHAPE = {f"{kind}-{name}": Recipe(**{kind: name}) for kind, table in SHAPES.items() for name in table}


def assert_trains_the_same(outcome, server):
    assert outcome.status == "migrated", outcome.findings
    with tempfile.TemporaryDirectory() as scratch:
        trees = Trees(server, Path(scratch).resolve())
        write(outcome.before, trees.old)
        write(outcome.after, trees.new)
        trees.expect(0)


def shown(files):
    note("".join(f"# {path}\n{data.decode()}" for path, data in files.items()))
    return files


def test_the_rewrite_is_sound_whatever_the_names(examples):
    @examples(25)
    @given(recipes, renamings)
    def check(recipe, names):
        plain, renamed = migrate(recipe.files()), migrate(shown(recipe.files(names)))
        assert plain.status == "migrated", plain.findings
        assert renamed.decisions == plain.decisions
        assert_sound(renamed)

    check()


def test_mixtures_train_the_same(examples, server):
    @examples(5)
    @given(recipes, renamings)
    def check(recipe, names):
        assert_trains_the_same(migrate(shown(recipe.files(names))), server)

    check()


@pytest.mark.long
@pytest.mark.parametrize("name", EVERY_SHAPE)
def test_each_shape_trains_the_same(name, server):
    outcome = migrate(EVERY_SHAPE[name].files())
    assert_sound(outcome)
    assert_trains_the_same(outcome, server)
