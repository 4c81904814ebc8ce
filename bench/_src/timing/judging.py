"""The pass rules, as an outcome that has no time yet."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from bench._src.results import Outcome, Status
from parity._tools import rule, runner
from torch_ref.backward import Cotangents, Gradients
from torch_ref.reference import Call

type Judge = Callable[[Any], Outcome]  # It takes what `Prepared.output` gives.


def of_output(expectation: rule.Expectation) -> Judge:
    def judge(out: Tensor) -> Outcome:
        verdict = expectation.judge(out)
        place = f"row {verdict.out.row}, head {verdict.out.head}"
        return _outcome(verdict.share, place, verdict.max_error, verdict.max_error_ratio)

    return judge


def of_gradients(call: Call, cotangents: Cotangents, slots: tuple[Tensor, Tensor]) -> Judge:
    """It judges dq, dk and dv. `slots` are where the call's pools hold the packed K and V."""

    def packed(paged: Gradients) -> Gradients:
        return Gradients(paged.dq, *(None if x is None else x[slots] for x in (paged.dk, paged.dv)))

    paged = runner.gradient_rule.expect(call, cotangents)
    expectation = runner.gradient_rule.Expectation(packed(paged.gradients), packed(paged.allowances))

    def judge(found: Sequence[Tensor]) -> Outcome:
        dq, dk, dv = found
        verdicts = expectation.judge(Gradients(dq, dk, dv))
        name, worst = max(verdicts.items(), key=lambda item: item[1].share)
        return _outcome(worst.share, f"{name} at row {worst.index[0]}, head {worst.index[1]}")

    return judge


def _outcome(share: float, place: str, error: float | None = None, ratio: float | None = None) -> Outcome:
    passed = share <= 1
    return Outcome(
        Status.OK if passed else Status.WRONG,
        "" if passed else f"{place} is off by {share:.3g} times the allowance",
        allowance_used=share,
        max_error=error,
        max_error_ratio=ratio,
    )
