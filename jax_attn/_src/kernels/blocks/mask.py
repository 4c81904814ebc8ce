"""What the kernels make of `QueryRow.sees`: the keys that a tile of queries can touch, and faster forms."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.softmax import by_row
from jax_attn._src.kernels.ops import ptx, registers
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import Fragment, Index, PerRow, Predicate
from jax_attn._src.scheduler.tiles import KeyBounds, QueryTile

_OFF_THE_PATH = 2  # as `KeyBounds.gaps`: the tile is one node of a tree, and other branches count as gaps
_GROUP = 8  # keys, of which each thread of a row holds 2
_GROUPS_A_WORD = 16


def query_row(meta: Metadata, mask: Mask, queries: QueryTile, token: Index) -> QueryRow:
    return QueryRow.of(
        meta, mask, queries.seq, queries.first_row + token, queries.position + token, queries.end_key
    )


def with_bounds(meta: Metadata, mask: Mask, queries: QueryTile) -> QueryTile:
    if not meta.has_row_masks:
        return queries

    def widen(row: QueryRow, bounds: KeyBounds) -> KeyBounds:
        sees_any, had_any = row.first < row.end_index, bounds.first < bounds.end
        apart = sees_any & had_any & ((row.first > bounds.end) | (row.end_index < bounds.first))
        return KeyBounds(
            first=jnp.where(sees_any, jnp.minimum(bounds.first, row.first), bounds.first),
            inner_first=jnp.maximum(bounds.inner_first, row.first),
            inner_end=jnp.minimum(bounds.inner_end, row.plain_end),
            end=jnp.where(sees_any, jnp.maximum(bounds.end, row.end_index), bounds.end),
            gaps=bounds.gaps | apart.astype(jnp.int32),
        )

    zero, far = jnp.int32(0), jnp.int32(MAX_POSITION)
    bounds = _fold(meta, mask, queries, widen, KeyBounds(far, zero, far, zero, zero))
    return dataclasses.replace(queries, bounds=bounds)


def narrowed(meta: Metadata, mask: Mask, queries: QueryTile, token: Index) -> QueryTile:
    """To one of its tokens, unless that is negative. Its range and gaps then leave out all that is hidden."""
    skipped = jnp.maximum(token, 0)
    tokens = jnp.where(token < 0, queries.tokens, jnp.int32(1))
    own = dataclasses.replace(
        queries, first_row=queries.first_row + skipped, position=queries.position + skipped, tokens=tokens
    )
    if queries.bounds is None:
        return own

    def alone() -> KeyBounds:
        row = query_row(meta, mask, own, jnp.int32(0))
        off_the_path = jnp.int32(0 if meta.tree is None else _OFF_THE_PATH)
        return KeyBounds(row.first, row.first, row.plain_end, row.end_index, off_the_path)

    return dataclasses.replace(own, bounds=lax.cond(token < 0, lambda: queries.bounds, alone))


def gaps(meta: Metadata, mask: Mask, queries: QueryTile) -> Callable[[Index], Predicate] | None:
    """Tells whether a key within the tile's bounds is one that no query sees."""
    if (bounds := queries.bounds) is None:
        return None

    def is_unseen(key: Index) -> Predicate:
        unseen = ~any_sees(meta, mask, queries, key, key + 1)
        if meta.tree is None:
            return unseen
        row = query_row(meta, mask, queries, jnp.int32(0))
        return unseen | ((bounds.gaps == _OFF_THE_PATH) & ~row.sees(row.key_position(key)))

    return lambda key: lax.cond(bounds.gaps != 0, lambda: is_unseen(key), lambda: jnp.bool_(False))


def any_sees(meta: Metadata, mask: Mask, queries: QueryTile, first: Index, end: Index) -> Predicate:
    """Whether the keys from index `first` to before `end` meet the range of any query. It takes a loop."""

    def meets(row: QueryRow, found: Predicate) -> Predicate:
        return found | (jnp.maximum(row.first, first) < jnp.minimum(row.end_index, end))

    return _fold(meta, mask, queries, meets, jnp.bool_(False))


def _fold[T](meta: Metadata, mask: Mask, queries: QueryTile, body: Callable[[QueryRow, T], T], carry: T) -> T:
    def visit(token: Index, carry: T) -> T:
        return body(query_row(meta, mask, queries, token), carry)

    return lax.fori_loop(jnp.int32(0), queries.tokens, visit, carry)


# On a tile of scores in a warpgroup's registers.


@dataclasses.dataclass(frozen=True)
class RowRanges:
    """Stands in for a `Mask` where each row has bounds of its own."""

    first: PerRow
    end: PerRow
    hides_earlier_keys = True

    def first_key(self, position: PerRow) -> PerRow:
        return self.first

    def end_key(self, position: PerRow, kv_len: Index) -> PerRow:
        return self.end


# For every 32 of a thread's scores in a row, a word for each of its two rows, with a bit for each hidden one.
type Hidden = list[list[Index]]


def hidden_by_the_tree(rows: list[QueryRow], first_key: Index, keys: int, t: Index) -> Hidden:
    """Of so many keys from `first_key` on, in lane 4g + t. The loop is empty before the tree's first node."""

    def word(start: Index, count: int) -> list[Index]:
        def add(bit: Index, words: list[Index]) -> list[Index]:
            key = start + (bit >> 1) * _GROUP + 2 * t + (bit & 1)
            unseen = (~row.sees(row.key_position(key)) for row in rows)
            return [word | x.astype(jnp.int32) << bit for word, x in zip(words, unseen, strict=True)]

        assert rows[0].prefix is not None
        plain = 2 * (jnp.maximum(rows[0].prefix - start, 0) >> 3)
        return lax.fori_loop(plain, jnp.int32(count), add, [jnp.int32(0)] * 2)

    span = _GROUP * _GROUPS_A_WORD
    return [word(first_key + at, min(keys - at, span) // 4) for at in range(0, keys, span)]


def hidden_by_the_selection(query: QueryRow, kv_head: Index, first_place: Index, lane: Index) -> Hidden:
    """Of 64 places. A half-warp looks up the 16 of one t, so that a vote puts their bits in order."""
    bit, half = lane & 15, lane >> 4
    place = first_place + (bit >> 1) * _GROUP + 2 * half + (bit & 1)
    low, high = map(ptx.ballot, [query.selected(kv_head, place + more) < 0 for more in (0, 4)])
    return [[jnp.where(lane & 2 == 0, low, high) >> 16 * (lane & 1)] * 2]


def masked(
    scores: Fragment, first_key: Index, position: PerRow, end_key: Index, mask: Mask | RowRanges
) -> Fragment:
    """Puts -inf where a key is not seen. `position` may be a scalar for all rows."""
    of_register, of_thread = _columns(scores)
    seen = of_register < by_row(mask.end_key(position, end_key) - first_key, scores) - of_thread
    if mask.hides_earlier_keys:
        seen &= of_register >= by_row(mask.first_key(position) - first_key, scores) - of_thread
    return jnp.where(seen, scores, jnp.float32(-jnp.inf))


def distance(scores: Fragment, first_key: Index, position: PerRow) -> Fragment:
    """`position - key` for each score."""
    of_register, of_thread = _columns(scores)
    of_row = (by_row(position - first_key, scores) - of_thread).astype(jnp.float32)
    return of_row - of_register.astype(jnp.float32)


def _columns(scores: Fragment) -> tuple[Fragment, Fragment]:
    """Two terms that add up to each element's column.

    Bits 1 and 2 come from the thread and the rest from the register. With the thread's term moved into what
    the row shares, each element costs one operation with a constant.
    """
    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=wg.MATRIX)
    return column & ~6, column & 6


def masked_by_bits(
    scores: Fragment,
    first_key: Index,
    position: PerRow,
    end_key: Index,
    mask: Mask | RowRanges,
    hidden: Hidden,
) -> Fragment:
    """`masked` in half the instructions, for a `first_key` that is a multiple of 8.

    ptxas turns seven bits into predicates with one `R2P`, but only if each bit's test is followed by its use,
    and a row's bits come in order. LLVM keeps neither, so this is inline PTX.
    """
    bounds = [
        mask.end_key(position, end_key),
        *([mask.first_key(position)] if mask.hides_earlier_keys else []),
    ]
    counts = [_held_before(key) - (first_key >> 2) for key in bounds]
    more = [registers.from_words([upper, upper, lower, lower], jnp.int32) for upper, lower in hidden]
    return plgpu.inline_mgpu(
        arg_types=(wg.MATRIX,) * (1 + len(counts) + len(more)),
        return_type=plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, layout=wg.MATRIX),
    )(functools.partial(_emit, len(counts)))(scores, *counts, *more)


def _held_before(key: PerRow) -> Fragment:
    """How many of a row's scores before this key fall to each thread. It is the same for every tile."""
    column = plgpu.broadcasted_iota(jnp.int32, (wg.ROWS, _GROUP), 1, layout=wg.MATRIX)
    key = by_row(key, column)
    return (key >> 3) * 2 + jnp.clip((key & 7) - (column & 6), 0, 2)


def _emit(
    ends: int, _: object, scores: mgpu.FragmentedArray, *rest: mgpu.FragmentedArray
) -> mgpu.FragmentedArray:
    pairs = scores.registers.reshape(-1, 2).copy()  # [group, which of the thread's two rows]
    lanes = [mgpu.c(lane, ir.IntegerType.get_signless(32)) for lane in range(2)]
    for row, word in np.ndindex(2, -(-len(pairs) // _GROUPS_A_WORD)):
        groups = range(len(pairs))[word * _GROUPS_A_WORD : (word + 1) * _GROUPS_A_WORD]
        places = [(group, lane) for group in groups for lane in lanes]
        inputs = [llvm.extractelement(pairs[group, row], lane) for group, lane in places]
        bounds = [
            llvm.extractelement(count.registers.flat[row], lanes[0])
            for count in rest[:ends] + rest[ends + word :][:1]
        ]
        outputs = llvm.inline_asm(
            llvm.StructType.get_literal([each.type for each in inputs]),
            inputs + bounds,
            _ptx(len(inputs), 32 * word, windowed=ends > 1, more=len(bounds) > ends),
            ",".join(["=&f"] * len(inputs) + ["f"] * len(inputs) + ["r"] * len(bounds)),
        )
        for index, (group, lane) in enumerate(places):
            output = llvm.extractvalue(inputs[0].type, outputs, [index])
            pairs[group, row] = llvm.insertelement(pairs[group, row], output, lane)
    registers = pairs.reshape(scores.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=scores.layout, _is_signed=None)


def _ptx(scores: int, earlier: int, *, windowed: bool, more: bool) -> str:
    """Its operands are the results, the scores, the counts before the end and the window, and `Hidden`."""

    def bits_from(target: str, count: int) -> str:
        """A shift by 32 or more gives 0."""
        return f"sub.s32 n, ${count}, {earlier}; max.s32 n, n, 0; shl.b32 {target}, -1, n;"

    lines = ["{ .reg .b32 n, hidden; .reg .pred p;", bits_from("hidden", 2 * scores)]
    if windowed:
        lines += [bits_from("n", 2 * scores + 1), "not.b32 n, n; or.b32 hidden, hidden, n;"]
    if more:
        lines.append(f"or.b32 hidden, hidden, ${2 * scores + 1 + windowed};")
    for bit in range(scores):
        test = f"and.b32 n, hidden, {1 << bit:#x}; setp.ne.b32 p, n, 0;"
        lines.append(f"{test} selp.f32 ${bit}, 0fFF800000, ${scores + bit}, p;")
    return "\n".join([*lines, "}"])
