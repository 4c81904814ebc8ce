"""What the (query, head) pairs that fail have in common."""

from collections.abc import Iterator

import torch
from torch import Tensor

from parity._src import calls
from parity._src.diagnosis.judging import Claim, Shares

LISTED = 8


def describe(claim: Claim, shares: Shares) -> list[str]:
    wrong = shares.either > 1
    if not wrong.any():
        return []
    found = [*_parts(claim, shares), *_rows(claim, shares.rows, wrong.any(1))]
    if not wrong.any(0).all():
        found.append(f"only heads {_listed(wrong.any(0).nonzero().flatten())}")
    return found or ["everywhere" if wrong.float().mean() > 0.9 else "scattered over rows and heads"]


def _parts(claim: Claim, shares: Shares) -> Iterator[str]:
    if (shares.out <= 1).all():
        yield "only the LSE"
    elif not claim.out[shares.rows[shares.out.isinf().any(1)]].isfinite().all():
        yield "the output holds NaN or Inf"
    elif not claim.out[shares.rows][shares.out > 1].any():
        yield "the output is zero there, as if never written"


def _rows(claim: Claim, rows: Tensor, wrong: Tensor) -> Iterator[str]:
    call, ranges = claim.call, calls.key_ranges(claim.call)
    sequence, token, page_size = ranges.sequence[rows], ranges.token[rows], call.k_cache.shape[1]
    if (ranges.keys[rows][wrong] == 0).all():
        yield "only queries that see no key"
        return
    length = call.kv_lens[sequence]
    affected = torch.isin(sequence, sequence[wrong])
    live = ranges.keys[rows] > 0
    if not affected[live].all():
        partial = page_size > 1 and torch.equal(affected[live], (length % page_size != 0)[live])
        yield (
            f"only sequences {_listed(sequence[wrong].unique())}"
            + partial * ", whose last page is partly filled"
        )

    from_end = calls.cu_q_lens(call).diff()[sequence] - token
    in_last_page = ranges.end_index[rows] > (length - 1) // page_size * page_size

    def holds_them_all(region: Tensor) -> bool:
        """The region is mostly wrong, and the rest of those sequences is right."""
        return bool(
            region[wrong].all()
            and not region[affected].all()
            and wrong[region & affected].float().mean() > 0.5
        )

    if page_size > 1 and holds_them_all(in_last_page):
        yield "only queries that see the last page"
    elif holds_them_all(token <= token[wrong].max()):
        yield f"only the first {int(token[wrong].max()) + 1} rows of a sequence"
    elif holds_them_all(from_end <= from_end[wrong].max()):
        yield f"only the last {int(from_end[wrong].max())} rows of a sequence"
    elif wrong.sum() <= LISTED and not wrong[affected].all():
        yield f"only rows {_listed(rows[wrong])}"


def _listed(numbers: Tensor) -> str:
    more = f" and {len(numbers) - LISTED} more" if len(numbers) > LISTED else ""
    return ", ".join(map(str, numbers[:LISTED].tolist())) + more
