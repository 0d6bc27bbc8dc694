"""What every test may count on: Keras on JAX on the CPU, and a cache that is not the user's."""

import os

import pytest

os.environ["KERAS_BACKEND"] = "jax"
# On a GPU the kernels would step aside.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A failed rewrite falls back to XLA, which would pass every comparison with stock Keras.
os.environ["CONVOLT_STRICT"] = "1"

pytest_plugins = ["tests.helpers.training_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVOLT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def quick_compilation():
    """For models so small that optimising their code takes longer than running it."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    # JAX would reuse these programs in later tests, and they round differently.
    jax.clear_caches()
