"""Runs one case in the emulator against the float64 rule, and prints each launch's counts."""

import argparse
import json
import sys

from jax_attn._tools import CARDS
from parity._src.cases import suites
from parity._src.cases.case import Case
from tests.emulator import cases, printing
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
                printing.show(launch, options.profile, options.top)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
