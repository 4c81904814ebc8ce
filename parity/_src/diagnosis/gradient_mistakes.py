"""The usual mistakes of a backward, each as the gradients that a kernel which makes it really gives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parity._src import calls, gradient_rule, rule
from parity._src.gradient_rule import Expectation
from torch_ref import backward
from torch_ref.backward import Cotangents, Gradients
from torch_ref.reference import Block, Call

# A phrase that follows "a backward with", and what would be right if that were the mistake.
type Guesses = Iterator[tuple[str, Expectation]]


@dataclasses.dataclass(frozen=True)
class Claim:
    """That a canonical call of one KV head has these gradients. Only `rows` of q are worked out."""

    call: Call
    cotangents: Cotangents
    gradients: Gradients
    rows: Tensor
    open_slots: Tensor  # bool [pages, page_size]; those that other rows may add to

    @functools.cached_property
    def right(self) -> Expectation:
        return self.expect(self.cotangents)

    def expect(self, cotangents: Cotangents, rows: Tensor | None = None, kind: type = Block) -> Expectation:
        blocks = backward.blocks(self.call, self.rows if rows is None else rows)
        return gradient_rule.expect(self.call, cotangents, (kind(**vars(block)) for block in blocks))

    def shares(self, expected: Expectation) -> dict[str, Tensor]:
        """dq's are those of `rows`. A slot that other rows add to need only be finite."""
        shares = expected.shares(self.gradients)
        if len(self.rows) < len(self.call.q):
            shares.pop("dsinks", None)
        if "dq" in shares:
            shares["dq"] = shares["dq"][self.rows]
        for name in shares.keys() & {"dk", "dv"}:
            finite = getattr(self.gradients, name).isfinite().all(-1)
            shares[name] = shares[name].masked_fill(self.open_slots[..., None] & finite, 0)
        return shares


def _factor(claim: Claim, wrong: list[str]) -> Guesses:
    scale, group = claim.call.softmax_scale, claim.call.q.shape[1]
    familiar = {
        "as if never written": 0.0,
        "of the opposite sign": -1.0,
        "as without the softmax's scale": 1 / (scale or math.nan),
        "as with the softmax's scale once too often": scale,
        "as a mean over the group's query heads": 1 / group,
        "a factor of log2(e)": 1 / math.log(2),
        "a factor of ln 2": math.log(2),
    }
    gradients, allowances = claim.right.gradients._asdict(), claim.right.allowances._asdict()
    names: dict[str, list[str]] = {}
    for name in wrong:
        index = claim.rows if name == "dq" else slice(None) if name == "dsinks" else ~claim.open_slots
        got, want = getattr(claim.gradients, name)[index].double(), gradients[name][index].nan_to_num(0)
        factor = float((got * want).sum() / want.square().sum())
        near = [
            (f", {x}", f) for x, f in familiar.items() if f != 1 and math.isclose(f, factor, rel_tol=5e-3)
        ]
        remark, factor = [*near, ("", factor)][0]
        gradients[name], allowances[name] = gradients[name] * factor, allowances[name] * abs(factor)
        names.setdefault(f"{factor:.4g} times the right one{remark}", []).append(name)
    if wrong == ["dsinks"] and group == 1 and not near:  # Some factor fits any one number.
        return
    phrase = "; ".join(f"{' and '.join(which)} {what}" for what, which in names.items())
    yield phrase, Expectation(Gradients(**gradients), Gradients(**allowances))


def _lse_cotangent(claim: Claim, _: list[str]) -> Guesses:
    d_out, d_lse = claim.cotangents
    if d_lse is not None:
        yield "d_lse ignored", claim.expect(Cotangents(d_out))
        yield "d_lse of the opposite sign", claim.expect(Cotangents(d_out, -d_lse))


def _row_sum(claim: Claim, _: list[str]) -> Guesses:
    """The term enters as the opposite of `d_lse` does."""
    d_out, d_lse = claim.cotangents.of(torch.arange(len(claim.call.q)))
    out = rule.expect_call(claim.call, claim.rows, plain=False).out
    d_lse = d_lse.index_add(0, claim.rows, (d_out[claim.rows] * out).sum(-1))
    yield "the softmax's term sum(d_out * out) left out", claim.expect(Cotangents(d_out, d_lse))


class _FlatCap(Block):
    def capped(self, products: Tensor) -> Tensor:
        return products + (super().capped(products) - products).detach()


def _softcap_derivative(claim: Claim, _: list[str]) -> Guesses:
    if claim.call.softcap:
        yield "the softcap's derivative left out", claim.expect(claim.cotangents, kind=_FlatCap)


def _gqa_sum(claim: Claim, _: list[str]) -> Guesses:
    d_out, d_lse = claim.cotangents.of(torch.arange(len(claim.call.q)))
    group = d_out.shape[1]
    for name, head in {"first": 0, "last": group - 1}.items() if group > 1 else ():
        kept = torch.arange(group) == head
        one = claim.expect(Cotangents(d_out * kept[:, None], d_lse * kept))
        yield f"dk and dv from only the {name} query head of each group", _with_pools(claim.right, one)


def _forks(claim: Claim, _: list[str]) -> Guesses:
    call = claim.call
    used = call.page_table[torch.arange(call.page_table.shape[1]) < calls.page_counts(call)[:, None]]
    if call.is_quantised or len(used[used >= 0].unique()) == len(used[used >= 0]):
        return
    sequence = calls.key_ranges(call).sequence[claim.rows]
    for name, order in {"last": sequence.unique(), "first": sequence.unique().flip(0)}.items():
        kept = Expectation(
            *(Gradients(*(x if x is None else 0 * x for x in xs)) for xs in vars(claim.right).values())
        )
        for number in order.tolist():
            own = claim.expect(claim.cotangents, claim.rows[sequence == number])
            assert own.allowances.dk is not None
            reached = own.allowances.dk > 0
            for total, part in zip(vars(kept).values(), vars(own).values(), strict=True):
                for x, y in zip(total[1:3], part[1:3], strict=True):
                    if x is not None:
                        x[reached] = y[reached]
        yield (
            f"forks not added: a shared page has only its {name} sequence's part",
            _with_pools(claim.right, kept),
        )


def _unused_slots(claim: Claim, _: list[str]) -> Guesses:
    """An undefined gradient is not judged."""
    gradients, allowances, closed = (
        claim.right.gradients,
        claim.right.allowances,
        ~claim.open_slots[..., None],
    )
    pools = {
        name: x.masked_fill((closed & (getattr(allowances, name) == 0))[..., None], math.nan)
        for name in ("dk", "dv")
        if (x := getattr(gradients, name)) is not None
    }
    yield "slots that no query sees left other than 0", Expectation(gradients._replace(**pools), allowances)


def _with_pools(base: Expectation, other: Expectation) -> Expectation:
    pairs = zip(vars(base).values(), vars(other).values(), strict=True)
    return Expectation(*(own._replace(dk=theirs.dk, dv=theirs.dv) for own, theirs in pairs))


# By cause, in the order of precedence. Each takes the claim and the names of the gradients that fail.
MISTAKES: dict[str, Callable[[Claim, list[str]], Guesses]] = {
    "unused_slots": _unused_slots,
    "lse_cotangent": _lse_cotangent,
    "row_sum": _row_sum,
    "softcap_derivative": _softcap_derivative,
    "gqa_sum": _gqa_sum,
    "forks": _forks,
    "gradient_factor": _factor,
}
