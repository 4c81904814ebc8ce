"""The kernels' conversion of every 8-bit value, in the emulator."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn._src.kernels.blocks.kv_format import _ByteReader
from jax_attn._src.kernels.cards import CARDS
from jax_attn._src.kernels.jax_private.lowering import with_kernels
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = needs_linux
CODES = np.tile(np.arange(256, dtype=np.uint8), 2)
SCALES = np.float32(np.random.default_rng(0).lognormal(-4, 3, 128))


def widen(readers, gpu):
    """Each thread takes a word, without its scale and with it."""

    def kernel(block, words_ref, scales_ref, out_ref, scratch):
        thread = ptx.thread()
        for i, reader in enumerate(readers):
            pairs = [reader.widened([words_ref[thread]], scale) for scale in (None, scales_ref[thread])]
            for j, words in enumerate(pairs):
                ptx.store(Pointer(out_ref).plus(thread, 8), words, (2 * i + j) * 1024)

    out = jax.ShapeDtypeStruct((len(readers), 2, 256), jnp.int32)
    launch = CARDS[gpu].launch(kernel, name="widen", blocks=1, out_type=out)
    return np.asarray(with_kernels(lambda x: launch(*x), (CODES.view(np.int32), SCALES), interpret=False))


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_widened_values_are_exact_and_scaled_ones_are_rounded_from_float32(gpu):
    types = itertools.product((jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2), (jnp.bfloat16, jnp.float16))
    readers = [_ByteReader(*map(np.dtype, each), CARDS[gpu].converts_fp8) for each in types]
    results, _ = emulator.call(widen, readers, gpu, gpu=gpu)
    for reader, words in zip(readers, results, strict=True):
        plain, scaled = words.view(reader.q_dtype).astype(np.float32)
        stored = CODES.view(reader.dtype).astype(np.float32)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(plain * reader.unit, stored)
            real = (stored * np.repeat(SCALES, 4)).astype(reader.q_dtype)
        np.testing.assert_array_equal(scaled, real.astype(np.float32))
