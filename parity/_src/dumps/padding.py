"""Takes out the padding queries whose output the call's library leaves undefined."""

import dataclasses

import torch

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.calls import Arguments
from parity._src.dumps.dump import Dump
from parity._src.dumps.shapes import take


def removed(dump: Dump, given: Arguments) -> Dump:
    """`given` may have `judged`, a flag for each row of q, and `needs_keys`."""
    call, ranges = dump.call, calls.key_ranges(dump.call)
    batch, kept = len(call.kv_lens), given.get("judged", torch.ones(len(call.q), dtype=torch.bool))
    if "query_seq_lengths" in given:
        kept = kept & (ranges.token < take(given, "query_seq_lengths", batch)[ranges.sequence])
    if given.get("needs_keys") or given.get("convention") == "jax.nn":
        kept = kept & (ranges.keys > 0)
    if kept.all():
        return dump
    if not kept.any():
        raise BadInput("every query is padding or sees no key, so there is nothing to judge")
    sequence = ranges.sequence[kept]
    position = calls.first_positions(call)[sequence] + ranges.token[kept]
    if call.tree_mask is not None and (kept & (ranges.token > 0) & ~kept.roll(1)).any():
        raise BadInput("there is padding before a node of tree_mask, which is not supported")
    if ((sequence.diff() == 0) & (position.diff() != 1)).any():
        raise BadInput("there is padding between the queries of a sequence, which is not supported")
    bounds = torch.searchsorted(sequence, torch.arange(batch + 1))
    q_offsets = position[bounds[:-1].clamp(max=len(position) - 1)]
    return dataclasses.replace(
        dump,
        call=dataclasses.replace(
            calls.of_rows(call, kept), cu_q_lens=bounds.int(), q_offsets=q_offsets.int()
        ),
        out=None if dump.out is None else dump.out[kept],
        lse=None if dump.lse is None else dump.lse[kept],
        notes=(*dump.notes, f"{int((~kept).sum())} padding row(s) are neither judged nor counted"),
    )
