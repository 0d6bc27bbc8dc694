import pytest

from tests.helpers.tables import build_bird_table


@pytest.fixture(scope="module", autouse=True)
def unoptimized_compilation(quick_compilation):
    """The RBMs here are so small that compilation dominates their run time."""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def birds():
    return build_bird_table()
