import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.verify.conftest import python, server  # noqa: F401  (fixtures)


@pytest.fixture
def examples(request):
    """Settings for a property: the same few examples in every run, or with --long many new ones."""
    is_long = request.config.getoption("--long")

    def examples(count):
        return settings(
            max_examples=count * (20 if is_long else 1),
            derandomize=not is_long,
            database=None,
            deadline=None,
            phases=[Phase.explicit, Phase.generate, *[Phase.shrink] * is_long],
            suppress_health_check=list(HealthCheck),
        )

    return examples
