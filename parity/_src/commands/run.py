"""`attn-parity run`: chooses the cases, runs them and reports."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence

import jax
import torch

from jax_attn._tools import cli
from parity._src import bridge, runner
from parity._src.cases.case import Case
from parity._src.cases.suites import SUITES
from parity._src.cases.workloads import Size
from parity._src.commands import run_json, run_table
from parity._src.result import Result

SAMPLED_OPTIONS = {"cpu": 6, "interpreter": 2}  # The suite ends with its combinations.
FEATURES, SAMPLED_FEATURES = ("topk", "scaled", "training"), 3


@dataclasses.dataclass(frozen=True)
class Group:
    """One suite on one implementation."""

    title: str
    implementation: str
    cases: tuple[Case, ...]


def run(suites: Sequence[str], implementations: Sequence[str], seed: int, as_json: bool) -> cli.Exit:
    if bridge.default_device() == "cuda" and not torch.cuda.is_available():
        raise cli.BadInput("JAX uses a GPU that torch cannot; install a CUDA torch or set JAX_PLATFORMS=cpu")
    torch.set_num_threads(1)  # The reference's operations are too small to gain from more.

    def show(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    results: list[Result] = []
    records: list[run_json.Record] = []
    with run_json.collecting({"environment": _environment()}, records, printed=as_json) as add:
        for group in plan(suites, implementations):
            cli.progress(f"Running {len(group.cases)} case(s) of {group.title}")
            show(f"\n{group.title}\n{run_table.header()}")
            for case in group.cases:
                results.append(runner.run_case(dataclasses.replace(case, seed=seed), group.implementation))
                add(results[-1].record())
                show(run_table.row(results[-1]))
    show(f"\n{run_table.LEGEND}\n\n{run_table.summary(results)}")
    return cli.Exit.SUCCESS if run_json.passed(records) else cli.Exit.MISMATCH


def plan(suites: Sequence[str], implementations: Sequence[str]) -> Iterator[Group]:
    """An empty argument means the default. Without a GPU, that leaves out the slowest cases."""
    on_gpu = bridge.default_device() == "cuda"
    for implementation in implementations or (("pallas", "xla") if on_gpu else ("xla", "interpret")):
        size: Size
        if implementation == "interpret":
            size, where = "interpreter", "Hopper's prefill kernel, interpreted on the CPU"
        elif on_gpu:
            size, where = "full", f"{implementation}, on {jax.devices()[0].device_kind}"
        else:
            size, where = "cpu", f"{implementation}, on the CPU"
        left_out = ("field", *FEATURES) if size == "interpreter" else ()
        for suite in suites or [name for name in SUITES if name not in left_out]:
            cases = SUITES[suite](size)
            if suite in ("options", *FEATURES) and not suites and size != "full":
                spread = cases[:: -(-len(cases) // SAMPLED_FEATURES)]
                sample = spread if suite in FEATURES else cases[-SAMPLED_OPTIONS[size] :]
                yield Group(f"{suite} ({len(sample)} of {len(cases)}): {where}", implementation, sample)
            else:
                yield Group(f"{suite}: {where}", implementation, cases)


def _environment() -> dict[str, str]:
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "jax": jax.__version__,
        "torch": torch.__version__,
    }
