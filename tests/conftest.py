import gc
import os
import tempfile

import pytest

# Torch's threads spin as they wait, which makes small operations 20 times slower on busy cores.
# Set in the environment, this reaches the commands that tests start too.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map

# No test, and no process that one starts, sees the user's own tuning tables or cache.
_EMPTY = tempfile.TemporaryDirectory()
os.environ["JAX_ATTN_TUNING_DIR"] = os.environ["JAX_ATTN_CACHE_DIR"] = _EMPTY.name

# Tracing makes millions of small objects, and the usual threshold costs a twentieth of the time.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def llvm_passes(request):
    """Nearly every call is compiled to run once, so LLVM's passes are off, also in commands. XLA's stay on.

    They are on in a module that is marked `optimised`, and for the kernels and all that the gate compiles.
    """
    import jax

    off = request.node.get_closest_marker("optimised") is None
    if not off and jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", off)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(off)


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """For a test that writes a table."""
    (folder := tmp_path / "tuning").mkdir()
    monkeypatch.setenv("JAX_ATTN_TUNING_DIR", str(folder))
    return folder


def pytest_collection_finish():
    """JAX's leak checker collects after every trace, and would walk all of torch and transformers."""
    gc.freeze()
