"""Makes a failing call smaller for as long as it fails with the same cause."""

import dataclasses
from collections.abc import Callable, Iterator

import torch

from parity._src import calls
from parity._src.diagnosis.finding import Finding
from parity._src.dumps.dump import Dump
from torch_ref.reference import Call

MAX_ATTEMPTS = 60

Attempt = Callable[[Call], tuple[Dump, Finding] | None]  # None if the kernel cannot take the call.


def shrink(dump: Dump, finding: Finding, attempt: Attempt) -> tuple[Dump, Finding]:
    candidates = _smaller(dump.call, finding)
    for _ in range(MAX_ATTEMPTS):
        if (call := next(candidates, None)) is None:
            break
        result = attempt(call)
        if result and not result[1].passed and result[1].cause == finding.cause:
            dump, finding = result
            candidates = _smaller(dump.call, finding)
    return dump, finding


def _smaller(call: Call, finding: Finding) -> Iterator[Call]:
    """Larger cuts come first. A fault of one layout or table form survives none of them."""
    call = calls.canonical(call)
    batch, q_heads, kv_heads = len(call.kv_lens), call.q.shape[1], call.k_cache.shape[2]
    q_lens, group, worst = calls.cu_q_lens(call).diff(), q_heads // kv_heads, finding.worst
    assert worst is not None
    sequence, head = worst.sequence or 0, worst.head // group

    def cut(sequences: slice, q_lens: torch.Tensor = q_lens, kv_lens: torch.Tensor = call.kv_lens) -> Call:
        return _cut(call, torch.arange(batch)[sequences], q_lens, kv_lens)

    for count in (count for count in (1, 2) if count < batch and q_lens[sequence]):
        yield cut(slice(max(0, sequence + 1 - count), max(count, sequence + 1)))
    for count in (count for count in (1, 2) if count < kv_heads):
        first = min(head, kv_heads - count)
        yield calls.of_heads(call, slice(first * group, (first + count) * group), slice(first, first + count))
    for count in (count for count in (1, 2) if count < group):
        yield calls.of_heads(call, torch.arange(q_heads).reshape(-1, group)[:, :count].flatten(), slice(None))
    for divisor in (8, 2):
        if (q_lens > 1).any() and call.tree_mask is None:  # A tree would lose its root.
            yield cut(slice(None), q_lens=-(-q_lens // divisor))
        kv_lens = torch.maximum(-(-call.kv_lens // divisor), q_lens.minimum(call.kv_lens)).int()
        if not torch.equal(kv_lens, call.kv_lens):
            yield cut(slice(None), kv_lens=kv_lens)
    if len((whole := cut(slice(None))).k_cache) < len(call.k_cache):
        yield whole


def _cut(call: Call, sequences: torch.Tensor, q_lens: torch.Tensor, kv_lens: torch.Tensor) -> Call:
    """Keeps those sequences' last queries and first keys, and only the pages that they name."""
    ends, counts = calls.cu_q_lens(call)[1:][sequences], q_lens[sequences]
    rows = torch.cat(
        [torch.arange(end - count, end) for end, count in zip(ends.tolist(), counts.tolist(), strict=True)]
    )
    slopes = call.alibi_slopes
    call = dataclasses.replace(
        calls.of_rows(call, rows),
        kv_lens=kv_lens[sequences],
        cu_q_lens=None
        if call.cu_q_lens is None
        else torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int(),
        q_offsets=None if call.q_offsets is None else call.q_offsets[sequences],
        alibi_slopes=slopes[sequences] if slopes is not None and slopes.ndim > 1 else slopes,
    )
    width = max(1, int(calls.page_counts(call).max()))
    return calls.compacted(dataclasses.replace(call, page_table=call.page_table[sequences, :width]))
