"""The README's example, from the checkout and from the two kinds of installation."""

import pathlib
import re
import subprocess
import sys
import tomllib

import pytest

from jax_attn._tools import cli
from tests.gate import worker
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
INTERPRETED = (
    EXAMPLE
    + """
import importlib.util
assert importlib.util.find_spec("torch") is None
same = jax_attn.paged_attention(q, k_cache, v_cache, page_table, kv_lens + 1, implementation="interpret")
assert jnp.allclose(same, out, atol=0.01)
"""
)


def run(*command, cwd, status=0):
    child = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=500)
    assert child.returncode == status, child.stderr
    return child


def test_the_example_prints_what_it_says(capsys):
    exec(EXAMPLE, {})
    assert EXAMPLE.endswith(f"# {capsys.readouterr().out}")


@needs_linux
@pytest.mark.parametrize(
    "jax", [JAX_VERSIONS[0], *(pytest.param(x, marks=pytest.mark.full) for x in JAX_VERSIONS[1:])]
)
def test_the_example_runs_on_every_minor_version_of_jax(jax, capsys):
    worker.call(jax, exec, EXAMPLE, {})
    assert EXAMPLE.endswith(f"# {capsys.readouterr().err.splitlines()[-1]}\n")


def test_the_commands_start_without_any_extra():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    modules = ", ".join(script.partition(":")[0] for script in scripts.values())
    code = f"import sys; sys.modules.update(dict.fromkeys({cli.EXTRA_MODULES})); import {modules}"
    run(sys.executable, "-c", code, cwd=ROOT)


def test_the_lower_bounds_are_the_oldest_versions_that_the_gate_checks():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = " ".join(project["dependencies"] + extras["cuda"] + extras["cuda12"])
    bounds = dict(re.findall(r"(\S+)>=([\d.]+)", requirements))
    assert {bounds[name] for name in ("jax", "jaxlib", "jax[cuda12]", "jax[cuda13]")} == {JAX_VERSIONS[0]}
    for name, cuda in [("nvidia-cuda-nvcc-cu12", "12."), ("nvidia-cuda-nvcc", "13.")]:
        assert bounds[name] == next(version for version in ASSEMBLERS if version.startswith(cuda))


@pytest.mark.full
def test_an_installation_works_without_torch_outside_the_checkout(tmp_path):
    """Installs what is committed: from its git URL, and then as a wheel."""
    url, install = f"git+{ROOT.as_uri()}", ("env/bin/pip", "install", "--no-compile")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(*install, "--constraint", ROOT / "constraints.txt", url, cwd=tmp_path)
    assert run("env/bin/python", "-c", INTERPRETED, cwd=tmp_path).stdout == "(2, 8, 128)\n"
    assert "[generate]" in run("env/bin/attn-generate", "--prompt=x", cwd=tmp_path, status=2).stderr
    for tool in ("attn-parity", "attn-bench"):
        assert "[all]" in run(f"env/bin/{tool}", "run", cwd=tmp_path, status=2).stderr

    run("env/bin/pip", "wheel", "--no-deps", url, cwd=tmp_path)
    run("env/bin/pip", "uninstall", "--yes", "jax-attn", cwd=tmp_path)
    pins = (f"{name}=={JAX_VERSIONS[0]}" for name in ("jax", "jaxlib"))  # as a serving stack has them
    run(*install, *tmp_path.glob("*.whl"), *pins, cwd=tmp_path)
    assert run("env/bin/python", "-c", EXAMPLE, cwd=tmp_path).stdout == "(2, 8, 128)\n"
