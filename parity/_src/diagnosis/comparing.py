"""Compares two calls by what they mean, so that a dense one can be set against a paged one."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from parity._src import calls, rule
from parity._src.diagnosis import finding, judging
from parity._src.diagnosis.finding import Finding
from parity._src.diagnosis.judging import Claim
from parity._src.dumps.dump import Dump
from torch_ref.reference import Call

# Two inputs agree if no head's vector differs by more than this, relative to its length.
EPSILONS = 2
FLOAT32_DRIFT = 2**-16  # What the projections before attention may add.


@dataclasses.dataclass(frozen=True)
class Difference:
    kind: Literal["inputs", "attention", "length"]
    explanation: str
    findings: dict[str, Finding] = dataclasses.field(default_factory=dict)


def compare(a: Dump, b: Dump) -> Difference | None:
    claims = finding.claim_of(a), finding.claim_of(b)
    if different := list(_different_inputs(claims[0].call, claims[1].call)):
        return Difference(
            "inputs", f"The inputs differ, so look before this attention: {'; '.join(different)}."
        )
    backward = a.gradients is not None and b.gradients is not None
    if backward and (different := list(_different_cotangents(a, b))):
        return Difference(
            "inputs", f"The cotangents differ, so look after this attention: {'; '.join(different)}."
        )
    if not (_outputs_differ(*claims) or (backward and _gradients_differ(a, b))):
        return None
    findings = {"A": finding.examine(a), "B": finding.examine(b)}
    wrong = [side for side, found in findings.items() if not found.passed]
    if not wrong:  # Each is right for its own inputs, whose rounding attention has magnified.
        return None
    return Difference(
        "attention", f"The inputs agree, and the attention of {' and '.join(wrong)} is wrong.", findings
    )


def _live(call: Call) -> Tensor:
    return calls.key_ranges(call).keys.nonzero().flatten()


def _outputs_differ(a: Claim, b: Claim) -> bool:
    """By more than the allowance, on the rows that see a key."""
    rows, others = _live(a.call), _live(b.call)
    lses = None if a.lse is None or b.lse is None else (a.lse[rows].double(), b.lse[others].double())
    if torch.equal(a.out[rows], b.out[others]) and (lses is None or torch.equal(*lses)):
        return False
    judged = torch.isin(rows, judging.rows_to_judge(a))
    allowance = judging.judge(a, rows[judged]).allowance
    gap = rule.error_of(a.out[rows[judged]], b.out[others[judged]].double()).norm(dim=-1)
    lse_differs = lses is not None and rule.error_of(*lses).max() > torch.finfo(a.call.dtype).eps / 2
    return bool((gap > allowance).any() or lse_differs)


def _different_cotangents(a: Dump, b: Dump) -> Iterator[str]:
    assert a.cotangents is not None and b.cotangents is not None
    eps = max(torch.finfo(dump.call.dtype).eps for dump in (a, b))
    first, second = a.cotangents.of(_live(a.call)), b.cotangents.of(_live(b.call))
    if gap := _gap("d_out", first[0], second[0], eps):
        yield f"d_out {gap}"
    if (first[1] - second[1]).norm() > (EPSILONS * eps + FLOAT32_DRIFT) * first[1].norm():
        yield "d_lse has other values"


def _gradients_differ(a: Dump, b: Dump) -> bool:
    """Each is compared as the array that it belongs to."""
    assert a.gradients is not None and b.gradients is not None
    first, second = (
        calls.canonical(calls.holding(x.call, y)) for x, y in ((a, a.gradients), (b, b.gradients))
    )
    return any(_different_inputs(first, second))


def _different_inputs(a: Call, b: Call) -> Iterator[str]:
    for name, x, y in zip(_shape(a), _shape(a).values(), _shape(b).values(), strict=True):
        if x != y:
            yield f"{name}: {x} against {y}"
            return
    eps = max(torch.finfo(call.dtype).eps for call in (a, b))
    reported = set()
    for (sequence, first), (_, second) in zip(_sequences(a), _sequences(b), strict=True):
        for name in (name for name in first if name not in reported):
            if gap := _gap(name, first[name], second[name], eps):
                # Another selection has other keys, which says nothing more.
                reported |= {name, "K", "V"} if name == "topk_indices" else {name}
                yield f"{name} in sequence {sequence} {gap}"


def _shape(call: Call) -> dict[str, object]:
    ranges = calls.key_ranges(call)
    counts = ranges.sequence[ranges.keys > 0].unique_consecutive(return_counts=True)[1]
    return {
        "(q_heads, kv_heads, head_dim)": (call.q.shape[1], *call.k_cache.shape[2:]),
        "V's head_dim": call.out_shape[-1],
        "sequences": len(counts),
        "queries of each sequence": counts.tolist(),
    }


def _sequences(call: Call) -> Iterator[tuple[int, dict[str, Tensor | None]]]:
    """What each sequence's answer depends on. Keys are counted from the first one that it sees."""
    ranges, page_size = calls.key_ranges(call), call.k_cache.shape[1]
    starts, ends = calls.spans(call)
    for sequence in ranges.sequence[ranges.keys > 0].unique().tolist():
        rows = (ranges.sequence == sequence) & (ranges.keys > 0)
        token, first = ranges.token[rows], int(calls.first_positions(call)[sequence])
        key = call.seen_keys(rows.nonzero()[:, 0], token, first, int(call.kv_lens[sequence]))
        origin = ranges.start[rows].min()
        tree = None if call.tree_mask is None else call.tree_mask[rows][:, token].tril().float()
        slots = call.page_table[sequence, key // page_size], key % page_size
        k, v = call.real_kv(*slots, torch.float32)
        selected = None
        if call.topk_indices is not None:
            unseen = ~call.seen_by_head(rows.nonzero()[:, 0], token, first, key).T[..., None]
            k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
            selected = _selected(starts[rows] - origin, ends[rows] - origin, call).expand(-1, k.shape[1], -1)
        slopes = call.alibi_slopes
        yield (
            sequence,
            {
                "the mask": torch.stack([ranges.start[rows], ranges.stop[rows]], 1) - origin,
                "tree_mask": tree,
                "topk_indices": selected,
                "scale": torch.tensor(call.softmax_scale),
                "softcap": None if call.softcap is None else torch.tensor(call.softcap),
                "alibi_slopes": None if slopes is None else slopes.expand(len(call.kv_lens), -1)[sequence],
                "sinks": call.sinks,
                "q": call.real_q(call.q[rows], torch.float32),
                "K": k,
                "V": v,
            },
        )


def _selected(starts: Tensor, ends: Tensor, call: Call) -> Tensor:
    """The keys in these spans, last first, and then -1: [rows, heads, n]."""
    key = starts[..., None] + torch.arange(min(call.topk_block_size, int((ends - starts).max()) + 1))
    return torch.where(key < ends[..., None], key, -1).flatten(2).sort(descending=True).values


def _gap(name: str, x: Tensor | None, y: Tensor | None, eps: float) -> str | None:
    if x is None or y is None:
        return None if x is y else f"is given only in {'B' if x is None else 'A'}"
    if name == "the mask":
        if torch.equal(x, y):
            return None
        row = int((x != y).any(1).nonzero()[0])
        return f"shows query {row} " + " against ".join(
            f"keys {z[row, 0]} to {z[row, 1] - 1}" for z in (x, y)
        )
    if name == "topk_indices" and x.shape[:2] == y.shape[:2]:
        width = max(x.shape[2], y.shape[2])
        x, y = (torch.nn.functional.pad(z, (0, width - z.shape[2]), value=-1) for z in (x, y))
        if torch.equal(x, y):
            return None
        row, head = (x != y).any(2).nonzero()[0].tolist()
        return f"selects other keys for query {row}, KV head {head}"
    if x.shape != y.shape:  # Then the masks differ too, and that says more.
        return None
    if x.ndim < 3:
        if torch.allclose(x, y, rtol=eps / 2 + 2**-22, atol=0):
            return None
        return f"is {float(x):.5g} against {float(y):.5g}" if x.ndim == 0 else "has other values"
    size = torch.maximum(x.norm(dim=-1), y.norm(dim=-1))
    relative = rule.share_of(rule.error_of(x, y.double()).norm(dim=-1), size)
    if relative.max() <= EPSILONS * eps + FLOAT32_DRIFT:
        return None
    token, head = divmod(int(relative.argmax()), relative.shape[1])
    amount = (
        "holds NaN or Inf on one side"
        if relative.max().isinf()
        else f"differs by {100 * relative.max():.3g}%"
    )
    return f"{amount} at token {token}, head {head}"
