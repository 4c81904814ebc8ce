import shutil

import pytest

from tests.jax_attn.models import checkpoints
from tests.parity.quick_compiles import quick_compiles  # noqa: F401


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=32)


@pytest.fixture
def own_copy(qwen3, tmp_path):
    return shutil.copytree(qwen3, tmp_path / "model")
