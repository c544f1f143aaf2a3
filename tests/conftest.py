import pytest

pytest.register_assert_rewrite("tests.support", "tests.rules.support")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="verify every fixture, and generate many more programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
