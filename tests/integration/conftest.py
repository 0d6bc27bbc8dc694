import pytest


@pytest.fixture(autouse=True)
def isolate_test(training_environment):
    """Applies `training_environment` to every test in this directory."""
