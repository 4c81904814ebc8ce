"""The mask as a bit for each of a thread's scores, which halves its instructions.

ptxas turns seven bits into predicates with one `R2P`, but only if each bit's test is followed by its use, and
a row's bits come in order. LLVM keeps neither, so this is inline PTX.
`common/wgmma/mask.py` is its plain twin.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_attn._src.core.mask import Mask
from jax_attn._src.core.softmax import by_row
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.refs import Fragment, Index, PerRow

_GROUP = 8  # keys, of which each thread of a row holds 2
_GROUPS_A_WORD = 16


def masked(scores: Fragment, first_key: Index, position: PerRow, end_key: Index, mask: Mask) -> Fragment:
    """Puts -inf where a key is not seen. `first_key` is a multiple of 8."""
    bounds = [
        mask.end_key(position, end_key),
        *([mask.first_key(position)] if mask.hides_earlier_keys else []),
    ]
    counts = [_held_before(key) - (first_key >> 2) for key in bounds]
    return plgpu.inline_mgpu(
        arg_types=(fragments.MATRIX,) * (1 + len(counts)),
        return_type=plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, layout=fragments.MATRIX),
    )(_emit)(scores, *counts)


def _held_before(key: PerRow) -> Fragment:
    """How many of a row's scores before this key fall to each thread. It is the same for every tile."""
    column = plgpu.broadcasted_iota(jnp.int32, (fragments.ROWS, _GROUP), 1, layout=fragments.MATRIX)
    key = by_row(key, column)
    return (key >> 3) * 2 + jnp.clip((key & 7) - (column & 6), 0, 2)


def _emit(_: object, scores: mgpu.FragmentedArray, *counts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    pairs = scores.registers.reshape(-1, 2).copy()  # [group, which of the thread's two rows]
    lanes = [mgpu.c(lane, ir.IntegerType.get_signless(32)) for lane in range(2)]
    for row, word in np.ndindex(2, -(-len(pairs) // _GROUPS_A_WORD)):
        groups = range(len(pairs))[word * _GROUPS_A_WORD : (word + 1) * _GROUPS_A_WORD]
        places = [(group, lane) for group in groups for lane in lanes]
        inputs = [llvm.extractelement(pairs[group, row], lane) for group, lane in places]
        bounds = [llvm.extractelement(count.registers.flat[row], lanes[0]) for count in counts]
        outputs = llvm.inline_asm(
            llvm.StructType.get_literal([each.type for each in inputs]),
            inputs + bounds,
            _ptx(len(inputs), 32 * word, windowed=len(bounds) > 1),
            ",".join(["=&f"] * len(inputs) + ["f"] * len(inputs) + ["r"] * len(bounds)),
        )
        for index, (group, lane) in enumerate(places):
            output = llvm.extractvalue(inputs[0].type, outputs, [index])
            pairs[group, row] = llvm.insertelement(pairs[group, row], output, lane)
    registers = pairs.reshape(scores.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=scores.layout, _is_signed=None)


def _ptx(scores: int, earlier: int, *, windowed: bool) -> str:
    """Its operands are the results, the scores, and the counts before the end and before the window."""

    def bits_from(target: str, count: int) -> str:
        """A shift by 32 or more gives 0."""
        return f"sub.s32 n, ${count}, {earlier}; max.s32 n, n, 0; shl.b32 {target}, -1, n;"

    lines = ["{ .reg .b32 n, hidden; .reg .pred p;", bits_from("hidden", 2 * scores)]
    if windowed:
        lines += [bits_from("n", 2 * scores + 1), "not.b32 n, n; or.b32 hidden, hidden, n;"]
    for bit in range(scores):
        test = f"and.b32 n, hidden, {1 << bit:#x}; setp.ne.b32 p, n, 0;"
        lines.append(f"{test} selp.f32 ${bit}, 0fFF800000, ${scores + bit}, p;")
    return "\n".join([*lines, "}"])
