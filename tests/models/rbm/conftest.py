import pytest


@pytest.fixture(scope="module", autouse=True)
def unoptimized_compilation(quick_compilation):
    """The RBMs here are so small that compilation dominates their run time."""
