import jax
import pytest

from bench._src.process.finding import Result
from bench._src.qualify import assembler, code_hash

KERNEL = """
import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
{comment}
def {name}(x_ref, out_ref):
    out_ref[...] = x_ref[...] + {inside}

@jax.jit
def call_{name}(x):
    return plgpu.kernel({name}, out_type=x, kernel_name="kernel")(x) * {outside}

program = jax.jit(lambda x: call_{name}(x))
"""


def generated(file="a.py", comment="", name="add", inside=1, outside=2):
    module = {}
    exec(compile(KERNEL.format(**locals()), file, "exec"), module)
    return code_hash.generated(module["program"].trace(jax.ShapeDtypeStruct((128,), "float32")))


def test_the_generated_code_follows_the_arithmetic_and_not_comments_names_or_files():
    original = generated()
    assert generated(file="moved/b.py", comment="# Two\n# lines.", name="renamed") == original
    assert len({original, generated(inside=3), generated(outside=3)}) == 3


@pytest.mark.full
def test_another_process_finds_the_same_hash_of_the_real_kernels():
    assert code_hash.find("H100", ["decode"]).value.sha256 == code_hash.of_calls("H100", ["decode"])
    assert code_hash.find("H100", ["unknown"]).result == Result.CRASHED


def test_the_assembler_is_the_one_that_the_log_says_was_used():
    log = """
I0101 00:00:00.000000       1 subprocess_compilation.cc:182] Looking for ./cuda_sdk_lib/bin/ptxas
I0101 00:00:00.000000       1 subprocess_compilation.cc:201] Using /example/a b/ptxas with version 13.0.88
I0101 00:00:00.000000       1 subprocess_compilation.cc:201] Using /example/a b/nvlink with version 13.0.88
"""
    assert assembler.from_log(2 * log).value == [assembler.Assembler("/example/a b/ptxas", "13.0.88")]
    assert assembler.from_log(log.replace("Using", "Found")).result == Result.NOT_RUN
