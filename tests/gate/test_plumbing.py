"""The worker, the cache, and that the SASS which the gate judges is what a user gets."""

import concurrent.futures
import importlib
import os
import time

import pytest

from tests.gate import cache, environments, program, sass, worker
from tests.gate.__main__ import main
from tests.gate.assembler import FLAGS, assemble, disassemble
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import STEPS

pytestmark = needs_linux


def test_a_worker_lasts_through_errors_and_says_why_it_died():
    child = worker.Worker(JAX_VERSIONS[-1])
    process = child.call(os.getpid)
    with pytest.raises(ZeroDivisionError):
        child.call(divmod, 1, 0)
    assert child.call(os.getpid) == process != os.getpid()
    with pytest.raises(worker.Died, match="sleep took over 1 s"):
        child.call(time.sleep, 100, limit=1)
    child.close()


def test_of_those_who_ask_at_once_one_makes_the_value(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    with pytest.raises(ZeroDivisionError):
        cache.remembered("stage", "key", lambda: 1 / 0)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        values = set(
            pool.map(lambda _: cache.remembered("stage", "key", lambda: os.urandom(10**6)), range(8))
        )
    assert len(values) == 1


def versions():
    modules = ("jax", "jaxlib", "jax_cuda13_plugin.version")
    return {importlib.import_module(name).__version__ for name in modules}


@pytest.mark.parametrize("jax", JAX_VERSIONS)
def test_each_environment_has_its_own_jax(jax):
    assert worker.call(jax, versions) == {jax}


def compile_as_a_user(call):
    call.lower().compile()


# Stands first on PATH, and keeps what Mosaic GPU asks of the assembler and gets from it.
SPY = """#!/bin/sh
{ptxas} "$@" || exit
if [ -f "$1" ] && grep -q '{kernel}_mosaic_gpu_kernel(' "$1"; then
  cp "$3" {folder}/cubin; shift 3; echo "$@" >{folder}/flags
fi
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("jax", "assembler", "call"),
    [
        (JAX_VERSIONS[-1], ASSEMBLERS[-1], Call()),
        (JAX_VERSIONS[-1], ASSEMBLERS[0], Call(total_q=None, cache_dtype="float8_e4m3fn")),
        (JAX_VERSIONS[-2], "13.0.88", Call(gpu="L40S", total_q=None, cache_dtype="float8_e4m3fn")),
        (JAX_VERSIONS[0], ASSEMBLERS[1], STEPS),
    ],
    ids=str,
)
def test_a_user_gets_the_same_machine_code(jax, assembler, call, tmp_path):
    """The gate drops locations, makes the PTX once for all assemblers, and runs them itself."""
    kernel, spy = program.kernels(jax, call)[0], tmp_path / "ptxas"
    spy.write_text(SPY.format(ptxas=environments.ptxas(assembler), kernel=kernel.name, folder=tmp_path))
    spy.chmod(0o755)
    user = worker.Worker(jax, PATH=f"{tmp_path}:{os.environ['PATH']}")
    user.call(compile_as_a_user, call)
    user.close()
    judged = assemble(kernel.ptx, assembler)
    assert (tmp_path / "flags").read_text().split() == [f"-arch={judged.architecture}", *FLAGS]
    theirs = sass.parse(disassemble((tmp_path / "cubin").read_bytes()))
    assert list(map(str, theirs)) == list(map(str, judged.code))


def test_the_command_summarises_a_call_and_writes_its_code(tmp_path, capsys):
    fields = '{"total_q": null, "batch": 4, "q_heads": 32, "kv_heads": 8, "max_pages": 16, "append": true}'
    assert main([fields, "--launches", f"--dump={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert f"paged_decode, ptxas {ASSEMBLERS[-1]}: " in printed and "operands right\n  loop of " in printed
    assert "MMA" in (tmp_path / f"paged_decode.{ASSEMBLERS[-1]}.sass").read_text()
    with pytest.raises(SystemExit):
        main(['{"heads": 3}'])
    assert "unexpected keyword argument 'heads'" in capsys.readouterr().err
