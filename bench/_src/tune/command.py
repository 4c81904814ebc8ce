"""Takes the two kernels' searches in turn, and writes the table after every trial."""

import dataclasses
import importlib.util
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench._src import archive, jobs
from bench._src.process.finding import Finding, Result
from bench._src.process.supervisor import Supervisor
from bench._src.results import Environment
from bench._src.tune import space
from bench._src.tune.search import Search, Verdict
from jax_attn._tools import CARDS, cli, tuning

BUDGET_S = 500
HEAD_DIM = 128
TRIAL_LIMIT_S = 150  # A new child compiles the incumbent too, for every case.


def tune(out: Path | None, head_dim: int | None, budget_s: float | None) -> cli.Exit:
    head_dim = head_dim or HEAD_DIM
    if head_dim not in tuning.HEAD_DIMS:
        raise cli.BadInput(f"--head_dim={head_dim} must be one of {', '.join(map(str, tuning.HEAD_DIMS))}")
    if out is None and not importlib.util.find_spec("pydantic"):
        raise cli.BadInput("the kernels need pydantic to read your table; install it, or write to --out")
    with Supervisor() as supervisor:
        environment, _ = jobs.identify(supervisor)
        card = _card(environment, supervisor)
        (path,) = cli.claim(out or tuning.path_of(card).parent, f"{card}.json")
        with archive.sole_writer(path):
            table = tuning.read(path)
            start = tuning.overridden(tuning.look_up(card, head_dim), table, head_dim)
            target = dataclasses.replace(CARDS[card], candidate=start)
            searches: list[Search] = []
            for workload in space.WORKLOADS:
                cases = space.cases(workload, head_dim)
                kernel = jobs.kernel(supervisor, card, cases[0])
                entry, moves = space.ENTRIES[kernel], space.moves(kernel, target, head_dim)
                if all(search.entry != entry for search in searches):
                    searches.append(Search(kernel, entry, cases, dataclasses.asdict(start)[entry], moves))
            for saved, search in enumerate(_progress(searches, supervisor, budget_s or BUDGET_S)):
                if not saved and path.exists():
                    archive.keep(path, path.parent)
                entries = table["head_dim"].setdefault(str(head_dim), {})
                entries[search.entry] = _entry(search, environment)
                cli.save(path, json.dumps(table, indent=2) + "\n")
    _show(searches, path)
    return _exit_status(searches, environment)


def _progress(searches: Sequence[Search], supervisor: Supervisor, budget_s: float) -> Iterator[Search]:
    """Runs the trials, and yields a search each time that it has something new to save."""
    deadline = time.monotonic() + budget_s

    def ask(job: Callable[[], Finding]) -> Finding | None:
        if (left_s := deadline - time.monotonic()) <= 0:
            return None
        finding = supervisor.ask(job, min(left_s, TRIAL_LIMIT_S))
        return None if finding.result == Result.HUNG and left_s < TRIAL_LIMIT_S else finding

    turns = list(searches)
    while turns:
        search = turns.pop(0)
        if done := search.step(ask):
            cli.progress(f"{search.kernel}: {done}")
            turns.append(search)
            if search.measured:
                yield search


def _card(environment: Environment, supervisor: Supervisor) -> str:
    if not environment.on_gpu:
        raise cli.BadInput(f"tune needs a GPU and JAX sees only a {environment.platform}")
    card = jobs.card(supervisor)
    # The kernels fall back on another card's table, which this card's times must not replace.
    if card not in environment.device_kind.replace(" ", ""):
        raise cli.BadInput(f"tune does not support the {environment.device_kind}, which has no tuning table")
    return card


def _entry(search: Search, environment: Environment) -> dict[str, object]:
    return {
        "basis": "measured",
        "values": search.values,
        "device": environment.device_kind,
        "date": environment.date,
        "versions": environment.versions,
        "latency_us": {case: round(us, 2) for case, us in search.latency_us.items()},
        "trials": [dataclasses.asdict(each) for each in search.trials[1:]],
        "untried": search.untried,
    }


def _show(searches: Sequence[Search], path: Path) -> None:
    for search in searches:
        state = "measured" if search.measured else "left as it was, since no candidate was timed"
        print(f"{search.kernel}: {state}: {json.dumps(search.values)}")
        for each in search.trials:
            print(f"  {each}")
        if search.untried:
            print(f"  {len(search.untried)} untried")
    print(f"Wrote {path}" if any(search.measured for search in searches) else "Wrote nothing")


def _exit_status(searches: Sequence[Search], environment: Environment) -> cli.Exit:
    verdicts = {each.verdict for search in searches for each in search.trials}
    if Verdict.WRONG in verdicts:
        return cli.Exit.MISMATCH
    if Verdict.FAULT in verdicts:
        return cli.Exit.OUR_FAULT
    for search in searches:
        if search.trials and not search.latency_us:
            raise cli.BadInput(
                f"{search.kernel} does not run on the {environment.device_kind}: {search.trials[0].reason}"
            )
    if not any(search.measured for search in searches):
        raise cli.BadInput("no candidate was timed within the budget; raise --budget")
    return cli.Exit.SUCCESS
