"""Prints modelled times for each card's goals, worst first. None of them is a measurement."""

import argparse
import dataclasses
import json
import math
import pathlib

import numpy as np

from bench._src import work
from bench._src.qualify import timed_cases
from bench._src.suites import trace
from jax_attn._tools import BadInput
from tests.emulator import printing
from tests.model import fit, goals, timing


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--trace", type=pathlib.Path, help="requests to replay, in place of made-up ones")
    parser.add_argument("--only", default="", help="only the goals whose names hold this")
    parser.add_argument(
        "--card", choices=timing.CARDS, help="only its goals. `explain` takes an H100 without"
    )
    commands = parser.add_subparsers(dest="command")
    explain = commands.add_parser("explain", help="what our time on a case is spent on, by source line")
    explain.add_argument("case", nargs="+", help="a name that the list of goals shows")
    explain.add_argument("--top", type=int, default=12, help="the length of each list")
    refit = commands.add_parser("fit", help=f"rewrite {timing.FITTED.name}, and print the errors")
    refit.add_argument("--published", type=pathlib.Path, required=True, help="the folder of the tables")
    return parser


def print_standings(standings, card):
    print(f"The {card.name}. The gap is our modelled time over the longest that meets the goal.")
    print("Times are in µs. A modelled time is not a measurement, and a published one is someone else's.")
    if card != timing.H100:
        print(
            f"The model is not fitted on the {card.name}: it scales an H100's constants by published rates."
        )
    row = "{:>5}  {:<56}{:>14}{:>9}  {:<34}{:>17} {:<17}{:>10}".format
    print(
        "\n"
        + row("gap", "", "ours, modelled", "TFLOP/s", "our bottleneck", "outside, modelled", "", "published")
    )
    for standing in standings:
        if standing.obstacle:
            print(f"    -  {standing.goal}; {standing.obstacle}")
        else:
            print(f"{standing.gap:5.2f}  {standing.goal}")
        for each, gap in standing.cases:
            kernel, theirs = (each.outside[0], f"{each.outside[1].us:,.1f}") if each.outside else ("", "-")
            published = f"{each.published_us:,.1f}" if each.published_us else "-"
            name = f"  {each.case.name}" + (f" ({gap:.2f})" if gap and len(standing.cases) > 1 else "")
            ours = f"{each.ours.us:,.1f}", f"{work.useful(each.case).flops / each.ours.us / 1e6:,.0f}"
            print(row("", name, *ours, each.ours.bottleneck, theirs, kernel, published))


def _explain(modelled, top):
    launches = modelled.launches(source_lines=True)
    call = modelled.time_of(launches)
    print(f"{modelled.case.name} ({modelled.case.outline}): {call.us:,.1f} µs, modelled")
    for launch, time in zip(launches, call.launches, strict=True):
        parts = sorted(time.parts.items(), key=lambda part: -part[1])
        spent = ", ".join(f"{name} {us:,.1f}" for name, us in parts if us > 0.01 * time.us)
        print(f"\n  {time.us:,.1f} µs, modelled, on {time.busy * modelled.card.sms:.0f} SMs: {spent}")
        print(f"  The counts are of {len(launch.meter.blocks)} blocks of {math.prod(launch.grid)}.")
        printing.show(launch, "line", top)


def _fit(folder):
    fitted, left_out = fit.observe(folder)
    constants = fit.solve(fitted)
    timing.FITTED.write_text(json.dumps(dataclasses.asdict(constants), indent=2) + "\n")
    print(constants)
    for name, rows in {"in the fit": fitted, "left out": left_out}.items():
        ratios = fit.ratios(rows, constants)
        median, worst = np.quantile(abs(ratios - 1), [0.5, 1])
        print(f"{len(rows)} rows {name}: off by {median:.1%} in the median, and {worst:.1%} at worst")
        for (case, _, us), ratio in zip(rows, ratios, strict=True):
            print(f"  {case.name:<26}{us:>9,.1f} µs published{ratio * us:>9,.1f} modelled")


def _run(options):
    if options.command == "fit":
        return _fit(options.published)
    requests = trace.read(trace=options.trace) if options.trace else timed_cases.TRACE
    if options.command == "explain":
        suites = goals.suites(requests, timing.CARDS[options.card or timing.H100.name])
        cases = {each.case.name: each for suite in (*suites.values(), [goals.MIXED]) for each in suite}
        if unknown := set(options.case) - cases.keys():
            raise BadInput(f"there is no case {min(unknown)}; choose from: {', '.join(cases)}")
        for name in options.case:
            try:
                _explain(cases[name], options.top)
            except NotImplementedError as refusal:
                print(f"{name}: no kernel serves it: {refusal}")
        return
    shown = False
    for card in (card for card in timing.CARDS.values() if options.card in (None, card.name)):
        if standings := goals.standings(goals.suites(requests, card), options.only, card):
            print("\n" * shown, end="")
            print_standings(standings, card)
            shown = True
    if not shown:
        raise BadInput(f"no goal's name holds {options.only!r}; docs/qualification.md lists them")


def main(arguments=None):
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except BadInput as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
