"""The kernels leave JAX as they found it, and give way to XLA on a JAX or a ptxas that cannot build them."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading
import types
import warnings

import jax
import pytest

import jax_attn
from jax_attn import Pallas
from jax_attn._src.kernels.jax_private import scoped, versions
from tests.gate import environments, worker
from tests.jax_attn.calls import DECODE, METADATA, arrays, assert_passes, pretend_gpu, program


def our_code_within_jax():
    """Each name in JAX's modules, in their classes and in their tables of rules, that leads to our code."""

    def is_ours(value):
        return isinstance(value, types.FunctionType) and "jax_attn/_src" in value.__code__.co_filename

    found = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("jax", "jaxlib"):
            for key, value in list(vars(module).items()):
                inner = vars(value) if isinstance(value, type) else value if type(value) is dict else {}
                rules = {str(each): rule for each, rule in inner.items() if is_ours(rule)}
                found += [f"{name}.{key}"] * is_ours(value) + [f"{name}.{key}[{each}]" for each in rules]
    return [each for each in found if not each.endswith("[on_host]")]  # That primitive is our own.


def after_lowering_for_an_a100(arguments):
    """Also says which card JAX would lower another's kernel for."""
    step = jax.jit(functools.partial(jax_attn.append_and_attend, implementation=Pallas(gpu="A100")))
    assert "paged_decode" in step.trace(**arguments).lower(lowering_platforms=("cuda",)).as_text()
    return our_code_within_jax(), getattr(*versions.architecture_guess())()


def appending():
    names = "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA
    return jax.device_get(arrays(dataclasses.replace(DECODE, append=True), *names))


@pytest.mark.full
def test_nothing_of_ours_stays_in_jax():
    assert_passes(DECODE, jax_attn.paged_attention(**arrays(DECODE), implementation="interpret"))
    assert after_lowering_for_an_a100(appending()) == ([], (9, 0))


@pytest.mark.full
@environments.needs_linux
@pytest.mark.parametrize("version", environments.JAX_VERSIONS)
def test_nor_in_another_version(version):
    assert worker.call(version, after_lowering_for_an_a100, appending()) == ([], (9, 0))


def test_a_replacement_is_for_one_thread_and_ends_with_its_block():
    owner, seen = types.SimpleNamespace(double=(double := lambda x: 2 * x)), []
    with pytest.raises(KeyError), scoped.replaced(owner, "double", lambda original, x: original(x) + 1):
        other = threading.Thread(target=lambda: seen.append(owner.double(3)))
        other.start()
        other.join()
        seen.append(owner.double(3))
        raise KeyError
    assert seen == [6, 7] and owner.double is double


def assert_gives_way(reason):
    with pytest.warns(UserWarning, match=f"using XLA.*{reason}"):
        assert "mosaic_gpu" not in program(DECODE, "cuda")
    with pytest.raises(NotImplementedError, match=reason):
        program(DECODE, "cuda", implementation="pallas")


def test_a_private_name_has_moved(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA H100", "9.0")
    monkeypatch.delattr("jax._src.pallas.mosaic_gpu.lowering._ensure_ir_value")
    assert_gives_way("a part of JAX .*_ensure_ir_value")
    monkeypatch.delattr("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks.cluster_finished")
    with pytest.raises(NotImplementedError, match=r"a part of JAX .*cluster_finished"):
        program(DECODE, "cpu", implementation="interpret")


def test_a_later_jax_is_refused_where_the_kernel_cannot_be_tried(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA H100", "9.0")
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    assert_gives_way("known to work up to JAX 0.12")


WITHOUT_MOSAIC = """
import sys, types, warnings
sys.modules["jax.experimental.mosaic"] = sys.modules["jax.experimental.pallas"] = None
import numpy as np, jax_attn

q, pool = np.ones((1, 2, 8), "float16"), np.full((1, 4, 1, 8), 3, "float16")
def attend(implementation=None):
    return jax_attn.paged_attention(q, pool, pool, [[0]], [2], implementation=implementation)

jax_attn._src.dispatch._host_device = lambda: types.SimpleNamespace(platform="gpu")
print(attend().mean())
attend(jax_attn.Pallas(gpu="H100"))
"""


def test_the_library_imports_and_attends_without_pallas():
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_MOSAIC], capture_output=True, text=True, timeout=200
    )
    assert child.stdout == "3.0\n", child.stderr
    assert "using XLA, which is slower than its Pallas kernels: the Pallas kernels cannot be" in child.stderr
    assert "NotImplementedError: the Pallas kernels cannot be imported with JAX" in child.stderr


# What ptxas 12.6 answers to the plugin's two questions.
OLD_PTXAS = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release 12.6, V12.6.85" && exit
echo "ptxas application ptx input, line 1; fatal   : Unsupported .version 99.99; current version is '8.5'" >&2
exit 255
"""


def route_on_an_h100(arguments):
    """The warnings, and whether a kernel is in the program."""
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        pretend_gpu(monkeypatch, "NVIDIA H100", "9.0")
        traced = jax.make_jaxpr(jax_attn.append_and_attend)(**arguments)
    return [str(each.message) for each in caught], "paged_decode" in str(traced)


@pytest.mark.full
@environments.needs_linux
@pytest.mark.parametrize("old", [True, False], ids=["12.6", "12.8"])
def test_a_ptxas_before_12_8_gives_way(old, tmp_path):
    ptxas = tmp_path / "ptxas" if old else environments.ptxas(environments.ASSEMBLERS[0])
    if old:
        ptxas.write_text(OLD_PTXAS)
        ptxas.chmod(0o755)
    own = worker.Worker(environments.JAX_VERSIONS[-1], PATH=f"{ptxas.parent}:{os.environ['PATH']}")
    try:
        messages, has_kernel = own.call(route_on_an_h100, appending())
    finally:
        own.close()
    assert has_kernel != old
    reason = "need ptxas 12.8 or later, and JAX finds an older one, for PTX 8.5"
    assert [reason in each for each in messages] == [True] * old
