"""The verdict on a call's gradients: whether they pass, and if not, where and why."""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from parity._src import calls, gradient_rule
from parity._src.diagnosis.causes import Cause
from parity._src.diagnosis.gradient_mistakes import MISTAKES, Claim
from parity._src.diagnosis.judging import Progress
from parity._src.diagnosis.place import Place
from parity._src.dumps.dump import Dump
from torch_ref.backward import Cotangents
from torch_ref.reference import Call


@dataclasses.dataclass(frozen=True)
class Gradient:
    """What came of one of dq, dk, dv and dsinks."""

    shares: Tensor  # [rows judged, slots of the pool or 1, heads]
    worst: str  # Where, in words.

    @property
    def share(self) -> float:
        return float(self.shares.max())

    def record(self) -> dict[str, object]:
        return {"share": self.share, "failing": int((self.shares > 1).sum()), "worst": self.worst}


def rows_to_judge(dump: Dump, sample: Tensor) -> Tensor:
    """Adds the largest dq, and the last rows: under a causal mask, no others see the last keys."""
    assert dump.gradients is not None
    rows = [sample, torch.arange(int(calls.cu_q_lens(dump.call)[-1]))[-len(sample) :]]
    if (dq := dump.gradients.dq) is not None:
        rows.append(dq.abs().amax((1, 2)).float().nan_to_num(nan=torch.inf).argmax()[None])
    return torch.cat(rows).unique()


def examine(
    dump: Dump, rows: Tensor, progress: Progress | None = None, *, explain: bool = True
) -> tuple[dict[str, Gradient], list[Cause]]:
    """Judges dq in these rows, and dk and dv in the slots that no other row sees, a KV head at a time."""
    call, by_head = calls.canonical(dump.call), []
    worst: tuple[float, Claim | None] = 1.0, None
    for done, claim in enumerate(_claims(dump, call, rows), 1):
        by_head.append(claim.shares(claim.right))
        if (share := max((float(x.max()) for x in by_head[-1].values()), default=0)) > worst[0]:
            worst = share, claim
        if progress:
            progress(done / call.k_cache.shape[2])
    found = {}
    for name in by_head[0]:
        shares = torch.cat([shares[name] for shares in by_head], -1)
        place = _place(name, call, rows, gradient_rule.worst_of(shares).index)
        found[name] = Gradient(shares.reshape(-1, shares.shape[-1]).float(), place)
    return found, list(_causes(worst[1])) if explain and worst[1] else []


def _claims(dump: Dump, call: Call, rows: Tensor) -> Iterator[Claim]:
    assert dump.gradients is not None and dump.cotangents is not None
    gradients = calls.rearranged(dump.gradients, dump.call, calls.canonical)
    open_slots, kv_heads = _open_slots(call, rows), call.k_cache.shape[2]
    group = call.q.shape[1] // kv_heads
    for head in range(kv_heads):
        q_heads = slice(head * group, (head + 1) * group)
        of_head = functools.partial(calls.of_heads, q_heads=q_heads, kv_heads=slice(head, head + 1))
        d_out, d_lse = dump.cotangents
        cotangents = Cotangents(d_out[:, q_heads], None if d_lse is None else d_lse[:, q_heads])
        yield Claim(of_head(call), cotangents, calls.rearranged(gradients, call, of_head), rows, open_slots)


def _open_slots(call: Call, rows: Tensor) -> Tensor:
    (pages, page_size), ranges = call.k_cache.shape[:2], calls.key_ranges(call)
    others, slots = ranges.keys > 0, torch.zeros(pages, page_size, dtype=torch.bool)
    others[rows] = False
    for sequence in ranges.sequence[others].unique().tolist():
        own = others & (ranges.sequence == sequence)
        key = torch.arange(int(ranges.start[own].min()), int(ranges.end_index[own].max()))
        slots[call.page_table[sequence, key // page_size].clamp(0, pages - 1), key % page_size] = True
    return slots


def _causes(claim: Claim) -> Iterator[Cause]:
    before = claim.shares(claim.right)
    wrong = [name for name, shares in before.items() if (shares > 1).any()]
    for cause, guesses in MISTAKES.items():
        for phrase, expected in guesses(claim, wrong):
            after = claim.shares(expected)
            # Any change can nudge an error from just past the allowance to just under it.
            left, had = (
                sum(x[name][before[name] > 1].square().sum() for name in wrong) for x in (after, before)
            )
            if all((shares <= 1).all() for shares in after.values()) and left <= had / 2:
                yield Cause(cause, f"the gradients match a backward with {phrase}")
                return


def _place(name: str, call: Call, rows: Tensor, index: tuple[int, ...]) -> str:
    if name == "dsinks":
        return f"head {index[0]}"
    if name == "dq":
        return str(Place.of(call, int(rows[index[0]]), index[1]))
    (page, slot, head), page_size = index, call.k_cache.shape[1]
    key = torch.arange(call.page_table.shape[1]) * page_size + slot
    owners = ((call.page_table == page) & (key < call.kv_lens[:, None])).nonzero()
    if not len(owners):
        return f"page {page}, slot {slot}, which no sequence uses, KV head {head}"
    shared = f" (shared by {len(owners)} sequences)" if len(owners) > 1 else ""
    return f"sequence {int(owners[0, 0])}, key {int(key[owners[0, 1]])}{shared}, KV head {head}"
