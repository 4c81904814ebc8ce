"""Runs one case in the emulator against the float64 rule, and prints each launch's counts."""

import argparse
import itertools
import json
import math
import sys

from jax_attn._tools import CARDS
from parity._src.cases import suites
from parity._src.cases.case import Case
from tests.emulator import cases
from tests.emulator.faults import Fault
from tests.gate import environments


def _case(text):
    if not text.lstrip().startswith("{"):
        return suites.all_cases("interpreter")[text]
    fields = {
        name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()
    }
    return Case(**{"name": "command line"} | fields)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.emulator", description=__doc__)
    add = parser.add_argument
    add("case", nargs="+", help="a built-in case's name, or a Case's fields: '{\"kv_lens\": [300, 171]}'")
    add("--gpu", choices=CARDS, default="H100")
    add("--jax", choices=environments.JAX_VERSIONS, default=cases.NEWEST_JAX)
    add("--seeds", type=int, default=1, help="how many orders of execution to try")
    add("--num-sms", type=int, help="plan for this many SMs")
    add("--tuned", type=json.loads, help='changes to the tuning table: \'{"decode": {"stages": 2}}\'')
    add("--settings", type=json.loads, default={}, help='the emulator\'s: \'{"garbage": "random"}\'')
    add(
        "--profile", choices=("line", "opcode"), help="list the warp instructions by source line or by opcode"
    )
    add("--meter", action="store_true", help="count bank conflicts, sectors, pipes and trips to memory too")
    add("--top", type=int, default=30, help="the length of that list")
    return parser


def _print(launch, profile, top):
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    print(f"  {launch.name}: {blocks} blocks of {threads}, {launch.instructions:,} warp instructions")
    for name, read, written in zip(launch.arguments, launch.bytes_read, launch.bytes_written, strict=True):
        if read or written:
            print(f"    {read:>12,} bytes read {written:>12,} written  {name}")
    for name, count in getattr(launch, f"by_{profile}").most_common(top) if profile else ():
        print(f"    {count:>12,} {count / launch.instructions:6.1%}  {name}")
    if launch.meter:
        _print_meter(launch.meter, profile or "opcode", top)


def _print_meter(reading, field, top):
    total, parts = reading.total, reading.by(field)

    def worst(excess, describe):
        for name in sorted(parts, key=lambda name: -excess(parts[name]))[:top]:
            if excess(parts[name]):
                print(f"      {describe(parts[name])}  {name}")

    print(f"    pipes: {total.issue:,} issued, {total.special:,} special, {total.tensor:,} tensor FLOPs")
    print(f"    an SM: {reading.blocks_an_sm} blocks fit, with {reading.bytes_in_flight:,} bytes in flight")
    print(f"    shared memory: {total.wavefronts:,} wavefronts for an ideal {total.ideal_wavefronts:,}")
    worst(
        lambda each: each.conflicts, lambda each: f"{each.wavefronts:>10,} for {each.ideal_wavefronts:<10,}"
    )
    print(f"    global memory: {total.bytes_moved:,} bytes of sectors for {total.bytes_used:,} used")
    worst(lambda each: each.bytes_wasted, lambda each: f"{each.bytes_moved:>10,} for {each.bytes_used:<10,}")
    chain = [getattr(load, field) if load else "a release" for load in reading.chain]
    print(f"    the longest chain of trips to global memory: {len(chain)}")
    for name, trips in itertools.islice(itertools.groupby(chain), top):
        print(f"      {len(list(trips)):>10,}  {name}")


def main(arguments=None):
    options = _parser().parse_args(arguments)
    settings = {"jax": options.jax, "num_sms": options.num_sms, "tuned": options.tuned, **options.settings}
    passed = True
    for text in options.case:
        for seed in range(options.seeds):
            lines = options.profile == "line" and seed == 0
            try:
                result, launches = cases.run_case(
                    _case(text),
                    options.gpu,
                    seed=seed,
                    source_lines=lines,
                    meter=options.meter and seed == 0,
                    **settings,
                )
            except Fault as fault:
                print(f"{text}, seed {seed}: {fault}")
                passed = False
                break
            record = result.record()
            passed &= result.status == "passed"
            detail = (
                f"{max(record['share_by_step']):.2f} of the allowance"
                if result.status == "passed"
                else record
            )
            print(f"{text}, seed {seed}: {result.status}, {detail}")
            for launch in launches if seed == 0 else ():
                _print(launch, options.profile, options.top)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
