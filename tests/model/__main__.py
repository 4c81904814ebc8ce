"""Prints modelled times for the H100's goals, worst first. None of them is a measurement."""

import argparse
import dataclasses
import json
import math
import pathlib

import numpy as np

from bench._src.suites import trace
from jax_attn._tools import BadInput
from tests.emulator import printing
from tests.model import fit, goals, timing


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--trace", type=pathlib.Path, help="requests to replay, in place of made-up ones")
    parser.add_argument("--only", default="", help="only the goals whose names hold this")
    commands = parser.add_subparsers(dest="command")
    explain = commands.add_parser("explain", help="what our time on a case is spent on, by source line")
    explain.add_argument("case", nargs="+", help="a name that the list of goals shows")
    explain.add_argument("--top", type=int, default=12, help="the length of each list")
    refit = commands.add_parser("fit", help=f"rewrite {timing.FITTED.name}, and print the errors")
    refit.add_argument("--published", type=pathlib.Path, required=True, help="the folder of the tables")
    return parser


def print_standings(standings):
    print("Times are in µs. A modelled time is not a measurement, and a published one is someone else's.")
    print("The gap is our modelled time over the longest that meets the goal.\n")
    row = "{:>5}  {:<30}{:>14}  {:<28}{:>17} {:<17}{:>10}".format
    print(row("gap", "", "ours, modelled", "our bottleneck", "outside, modelled", "", "published"))
    for standing in standings:
        print(f"{standing.gap:5.2f}  {standing.goal}")
        for each, gap in standing.cases:
            kernel, theirs = (each.outside[0], f"{each.outside[1].us:,.1f}") if each.outside else ("", "-")
            published = f"{each.published_us:,.1f}" if each.published_us else "-"
            name = f"  {each.case.name}" + (f" ({gap:.2f})" if len(standing.cases) > 1 else "")
            print(row("", name, f"{each.ours.us:,.1f}", each.ours.bottleneck, theirs, kernel, published))


def _explain(modelled, top):
    launches = modelled.launches(source_lines=True)
    call = timing.of_call(modelled.case, launches, timing.Constants.fitted())
    print(f"{modelled.case.name} ({modelled.case.outline}): {call.us:,.1f} µs, modelled")
    for launch, time in zip(launches, call.launches, strict=True):
        parts = sorted(time.parts.items(), key=lambda part: -part[1])
        spent = ", ".join(f"{name} {us:,.1f}" for name, us in parts if us > 0.01 * time.us)
        print(f"\n  {time.us:,.1f} µs, modelled, on {time.busy_sms:.0f} SMs: {spent}")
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
    suites = goals.suites(trace.read(trace=options.trace)) if options.trace else goals.suites()
    if options.command == "explain":
        cases = {each.case.name: each for suite in (*suites.values(), [goals.MIXED]) for each in suite}
        if unknown := set(options.case) - cases.keys():
            raise BadInput(f"there is no case {min(unknown)}; choose from: {', '.join(cases)}")
        for name in options.case:
            _explain(cases[name], options.top)
    elif standings := goals.standings(suites, options.only):
        print_standings(standings)
    else:
        raise BadInput(f"no goal's name holds {options.only!r}; docs/qualification.md lists them")


def main(arguments=None):
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except BadInput as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
