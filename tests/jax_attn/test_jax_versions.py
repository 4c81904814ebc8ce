"""A sample of the library's tests on the older JAX versions that serving stacks pin."""

import functools
import os
import pathlib
import subprocess

import jax
import pytest

import jax_attn
from tests.jax_attn.calls import DECODE, arrays

ROOT = pathlib.Path(__file__).parents[2]
SAMPLE = [
    "test_xla.py::test_a_mixed_step_is_right_however_it_is_blocked[0]",
    "test_xla.py::test_an_fp8_append_reaches_every_window_of_its_map[NHD]",
    "test_memory.py::test_a_donated_append_returns_the_buffers_it_was_given",
    "test_sharding.py::test_the_two_separate_calls_with_positional_and_host_arguments",
    "test_vmap.py::test_check_metadata",
    "test_vmap.py::test_compat[flash_attn_with_kvcache]",
    "test_vmap.py::test_the_cache_and_sharded_heads",
    "test_strict_settings.py::test_compat_traces",
    "test_jax_versions.py::test_the_interpreter_is_served_or_names_the_version_that_it_needs",
]


def test_the_interpreter_is_served_or_names_the_version_that_it_needs():
    interpreted = functools.partial(jax_attn.paged_attention, implementation="interpret")

    def attend():
        return jax.eval_shape(interpreted, **arrays(DECODE))

    if jax.__version_info__ >= (0, 12, 1):
        assert attend().shape == (3, 4, 64)
    else:
        with pytest.raises(NotImplementedError, match=rf"JAX 0\.12\.1 or later.* {jax.__version__}"):
            attend()


@pytest.mark.full
@pytest.mark.parametrize("version", ["0.10.2", "0.11.2"])
def test_the_sample_passes_on(version):
    python = ROOT / ".venv-gate" / version / "bin/python"
    assert python.exists(), f"{python} is missing; `make gate` creates it"
    tests = [f"tests/jax_attn/{test}" for test in SAMPLE]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stdout + run.stderr
