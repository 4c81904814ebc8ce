"""The three recorded workloads, at full size and scaled down for a CPU and for the Pallas interpreter."""

import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from typing import Literal

from parity._src.cases.case import Case

Size = Literal["full", "cpu", "interpreter"]

# The axes of aiconfigurator's decode tables: head_dim 128, 64-token pages, up to 4 GiB of KV.
GRID_BATCHES = tuple(2**power for power in range(12))
GRID_KV_LENS = tuple(2**power for power in range(1, 18))
GRID_Q_HEADS = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 64, 96, 128)
GRID_KV_HEADS = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 64)
GRID_HEADS = tuple(
    (q, kv)
    for q, kv in itertools.product(GRID_Q_HEADS, GRID_KV_HEADS)
    if q == kv or (kv <= 8 and q % kv == 0)
)
GRID_MAX_KV_BYTES = 4 * 2**30

# (batch, kv_len, q_heads, kv_heads): four points with well-known H100 timings, then the grid's corners.
GRID_LANDMARKS = (
    (1, 1024, 32, 8),
    (4, 1024, 32, 8),
    (1, 32768, 32, 8),
    (64, 4096, 32, 8),
    (1, 2, 1, 1),
    (2048, 128, 8, 1),
    (1, 131072, 128, 1),
    (128, 8192, 64, 8),
)

# (total_q, batch, pages in the pool) of FlashInfer-Bench's gqa_paged_prefill_causal_h20_kv4_d128_ps64.
PREFILL_CALLS = (
    (6, 1, 70),
    (154, 1, 218),
    (81, 1, 1297),
    (48, 1, 2800),
    (291, 1, 1728),
    (342, 7, 3250),
    (567, 1, 631),
    (874, 3, 2368),
    (1243, 15, 9235),
    (48, 1, 13552),
    (567, 1, 8768),
    (291, 1, 13475),
    (5576, 63, 17920),
    (4393, 15, 9280),
    (1117, 1, 1216),
    (1722, 3, 17918),
    (2527, 3, 3595),
    (7825, 7, 9247),
    (12658, 15, 14350),
)


def decode_steps(size: Size) -> tuple[Case, ...]:
    """Batch 4 decoded from an empty cache to 1,024 tokens. The record gives no heads; 32/8 is our choice."""
    full = Case(name="steps/b4", kv_lens=(1024,) * 4, q_heads=32, kv_heads=8, append=True, steps=1024)
    if size == "full":
        return (full,)
    one_head = dataclasses.replace(full, q_heads=4, kv_heads=1, scaled="4/1 heads for 32/8")
    if size == "cpu":
        return (one_head,)
    scaled = f"{one_head.scaled}; only steps 127 to 130"
    return (dataclasses.replace(one_head, kv_lens=(130,) * 4, steps=4, scaled=scaled),)


def grid_points(
    heads: Sequence[tuple[int, int]] = GRID_HEADS, head_bytes: int = 128 * 2
) -> list[tuple[int, int, int, int]]:
    """Each (batch, kv_len, q_heads, kv_heads) within the cap. One head of a key takes `head_bytes`."""
    return [
        (batch, kv_len, q_heads, kv_heads)
        for batch, kv_len, (q_heads, kv_heads) in itertools.product(GRID_BATCHES, GRID_KV_LENS, heads)
        if 2 * batch * kv_len * kv_heads * head_bytes <= GRID_MAX_KV_BYTES
    ]


def decode_grid(size: Size) -> tuple[Case, ...]:
    """The landmarks and a fixed sample of the other points. As in the tables, each call appends."""
    others = [point for point in grid_points() if point not in GRID_LANDMARKS]
    cases = [
        Case(
            name=f"grid/b{batch}-kv{kv_len}-h{q_heads}x{kv_heads}",
            kv_lens=(kv_len,) * batch,
            q_heads=q_heads,
            kv_heads=kv_heads,
            append=True,
        )
        for batch, kv_len, q_heads, kv_heads in (*GRID_LANDMARKS, *random.Random(0).sample(others, 6))
    ]
    if size == "full":
        return tuple(cases)
    if size == "cpu":
        return tuple(_cap_decode(case, batch=4, kv_len=2048, kv_heads=8) for case in cases)
    return tuple(_cap_decode(case, batch=2, kv_len=256, kv_heads=2) for case in (cases[1], cases[6]))


def prefill(size: Size) -> tuple[Case, ...]:
    """The 19 calls as served (kv_len = q_len), then as recorded (a page for each query token)."""
    calls = (0, 7) if size == "interpreter" else range(len(PREFILL_CALLS))
    return tuple(_prefill_call(call, replay, size) for replay in ("served", "recorded") for call in calls)


def _cap_decode(case: Case, *, batch: int, kv_len: int, kv_heads: int) -> Case:
    """Shrinks whatever passes its cap, and keeps the GQA group."""
    full = len(case.kv_lens), case.kv_lens[0], case.kv_heads
    batch, kv_len, kv_heads = capped = tuple(map(min, full, (batch, kv_len, kv_heads)))
    changes = zip(("batch", "length", "KV heads"), capped, full, strict=True)
    return dataclasses.replace(
        case,
        kv_lens=(kv_len,) * batch,
        q_heads=case.q_heads // case.kv_heads * kv_heads,
        kv_heads=kv_heads,
        scaled="; ".join(f"{what} {new} for {old}" for what, new, old in changes if new != old),
    )


def _prefill_call(call: int, replay: str, size: Size) -> Case:
    total_q, batch, pages = PREFILL_CALLS[call]
    about_total_q = {
        "full": {"served": total_q, "recorded": total_q},
        "cpu": {"served": 512, "recorded": 48},
        "interpreter": {"served": 160, "recorded": 6},
    }[size][replay]
    divisor = math.ceil(total_q / about_total_q)
    q_lens = tuple(math.ceil(length / divisor) for length in _split(total_q, batch, seed=call))
    kv_lens = q_lens if replay == "served" else tuple(64 * (length - 1) + 1 for length in q_lens)
    case = Case(name=f"prefill/{replay}-{call:02}-q{total_q}-b{batch}", q_lens=q_lens, kv_lens=kv_lens)
    if size == "full":
        return dataclasses.replace(case, spare_pages=pages - sum(case.page_counts))

    changes = [f"query lengths / {divisor}"] if divisor > 1 else []
    changes.append("small pool")
    if size == "interpreter":
        case = dataclasses.replace(case, q_heads=5, kv_heads=1)
        changes.append("5/1 heads for 20/4")
    return dataclasses.replace(case, scaled="; ".join(changes))


def _split(total: int, parts: int, seed: int) -> list[int]:
    """The record has no per-sequence lengths, so the total is cut at distinct points drawn uniformly."""
    cuts = sorted(random.Random(seed).sample(range(1, total), parts - 1))
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]
