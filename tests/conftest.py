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


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """For a test that writes a table."""
    (folder := tmp_path / "tuning").mkdir()
    monkeypatch.setenv("JAX_ATTN_TUNING_DIR", str(folder))
    return folder


def pytest_collection_finish():
    """JAX's leak checker collects after every trace, and would walk all of torch and transformers."""
    gc.freeze()
