import types

import pytest

from convolt.codegen import target
from convolt.kernels.common import base


@pytest.fixture(scope="module", autouse=True)
def unoptimized_xla(quick_compilation):
    """Speeds up the XLA references. The Keras integration's tests use XLA's default settings."""


@pytest.fixture
def use_isa(monkeypatch):
    """Returns a function that makes kernels use another ISA's vector width and register count."""
    return lambda isa: monkeypatch.setattr(
        base, "get_host_target", lambda: types.SimpleNamespace(isa=isa)
    )


@pytest.fixture(params=target.VECTOR_ISAS, ids=lambda isa: isa.name)
def every_isa(request, use_isa):
    use_isa(request.param)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    return tmp_path / "kernels"
