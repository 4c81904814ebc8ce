"""What joins the emulator to JAX: buffers from launch to launch, errors, and the command line."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests import emulator
from tests.emulator import __main__ as command
from tests.gate.environments import needs_linux

pytestmark = needs_linux
X = np.arange(128, dtype=np.float32)


@jax.jit
def fill_first_row(x):
    def kernel(x_ref, out_ref):
        out_ref[0] = x_ref[...]

    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct((2, 128), x.dtype))(x)


@functools.partial(jax.jit, static_argnums=1)
def narrow_a_row(x, row):
    def kernel(rows_ref, out_ref):
        out_ref[...] = rows_ref[row].astype(jnp.float16)  # the line at fault

    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct((128,), jnp.float16))(fill_first_row(x))


def narrowed(row):
    return np.asarray(narrow_a_row(X, row))


def unwritten_row():
    return np.asarray(fill_first_row(X)[1]).view(np.uint8)


def test_an_undefined_value_stays_so_in_the_next_kernel():
    result, launches = emulator.call(narrowed, 0)
    np.testing.assert_array_equal(result, X)
    assert [(sum(each.bytes_read), sum(each.bytes_written)) for each in launches] == [(512, 512), (512, 256)]
    with pytest.raises(emulator.Fault, match=r"(?s)undefined.*test_session\.py:\d+"):
        emulator.call(narrowed, 1, garbage=0)


def test_the_choice_of_garbage():
    def garbage(choice, seed=0):
        return emulator.call(unwritten_row, garbage=choice, seed=seed)[0].tolist()

    assert garbage(7) == [7] * 512
    assert garbage("random") == garbage("random") == garbage("previous") != garbage("random", seed=1)
    assert garbage(lambda number, size: np.full(size, number + 3, np.uint8)) == [3] * 512


def test_the_command(capsys):
    case = {"kv_lens": [130, 0, 0, 0], "spare_pages": 1, "spare_columns": 1}
    assert command.main([json.dumps(case), "--profile", "opcode", "--seeds", "2"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("passed") == 2 and "warp instructions" in printed and "ex2.approx" in printed
    assert command.main([json.dumps(case), "--settings", '{"instruction_limit": 10}']) == 1
    assert "deadlock" in capsys.readouterr().out
