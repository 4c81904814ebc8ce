"""The `attn-bench` command."""

# The commands import what they need when they run, so that a missing extra is reported in one line.

import importlib.util
import io
import math
import re
import sys
import time
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import NoReturn

from bench._src import results, suites
from bench._src.readers.records import plain
from bench._src.shape import MAX_BATCH, OPTIONAL_LIMITS
from bench._src.suites.suite import Field
from jax_attn._tools import cli, tuning

ABOUT = """Times jax_attn beside its peers, on the same inputs and with one clock.

Exit status: 0 success, 1 a wrong output, 2 bad input, 3 a fault of ours."""
SUITES = """Suites, with the flags that each takes. SIZES is --heads, --head_dim, --v_head_dim, --dtype,
--window_size, --softcap, --sinks and --alibi. MODEL is any flag from --heads to --backward.

  kvcache-steps       [--batch] [--length] [MODEL]
  decode-grid         [MODEL], or --published
  prefill-grid        [MODEL], or --published
  flashinfer-prefill
  rollouts            [MODEL]
  open-models
  training            [SIZES]
  invariant-decode    [SIZES] [--page_size] [--kv_dtype]
  sparse
  eight-bit
  wide-heads
  masks
  trace               --trace [MODEL]
  custom              --length [--queries] [--batch] [MODEL], or --cases"""
TEXT_FLAGS = {
    "published": "An aiconfigurator attention table, CSV or gzipped CSV. Each row becomes a case.",
    "trace": "A request trace in Azure's or Mooncake's format.",
    "cases": "A file of cases, in the form that `list` prints.",
    "batch": "Sequences in a call.",
    "length": "kvcache-steps: the last step. custom: the KV length, or one for each sequence (4096,77).",
    "queries": "custom: queries in a sequence, or a number for each (512,1). By default 1.",
    "heads": "Query heads and KV heads, such as 32/8.",
    "head_dim": "By default 128.",
    "v_head_dim": "V's, if it is not --head_dim.",
    "page_size": "By default 64.",
    "dtype": "bfloat16 (the default), float16, float32, or fp8 for FP8 queries and pools.",
    "kv_dtype": "The pool's, if it has 8 bits: int8, fp8 (which is float8_e4m3fn) or float8_e5m2.",
    "window_size": "The keys that a query sees to its left and to its right, such as 1023,0.",
    "softcap": "Caps the scores, such as 50.",
    "attention_chunk": "A query sees only its own chunk of so many tokens.",
    "range_block": "By key_range, a query sees to the end of its block of so many tokens.",
    "topk": "Each query sees so many blocks: its own, and earlier ones drawn at random.",
    "topk_block_size": "The tokens in such a block. By default 1.",
}
SWITCHES = {
    "sinks": "Give each query head an attention sink.",
    "alibi": "Give each query head an ALiBi slope.",
    "latent": "V is the first --v_head_dim channels of K, as in MLA.",
    "tree": "Each sequence's queries are a binary tree of drafts.",
    "token_scales": "An FP8 pool has a scale for each token and head, as an int8 pool always does.",
    "batch_invariant": "Give jax_attn that option.",
    "packed": "K and V lie end to end without pages, for varlen_attention.",
    "backward": "Time the backward pass alone. It implies --packed.",
}
SIDE = "(-1|0|N)"
DEADLINE_S = 570  # It leaves a command that may take ten minutes time to print and draw its record.


def list_cases(flags: Namespace) -> cli.Exit:
    """Prints a suite's cases, one JSON object a line."""
    for case in suites.choose(flags.suite, _fields(flags)).cases:
        print(cli.to_json(plain(case)))
    return cli.Exit.SUCCESS


def run_suites(flags: Namespace) -> cli.Exit:
    """Measures a suite, and writes results.json, results.csv and report.html."""
    fields = _fields(flags)
    suite = suites.choose(flags.suite, fields) if fields or flags.suite is not None else None
    _require_torch()
    from bench._src.run.command import run

    with cli.stoppable():
        return run(suite, Path(flags.out or "out"), budget_s=flags.budget, resume=flags.resume)


def redraw(flags: Namespace) -> cli.Exit:
    """Redraws saved results. Given an earlier run too, it shows regressions."""
    if len(flags.files) not in (1, 2):
        raise cli.BadInput(
            f"report takes a results file, or an earlier and a later one, and got {len(flags.files)}"
        )
    *earlier, latest = (results.load(file, results.Results) for file in flags.files)
    from bench._src import report
    from bench._src.report.changes import compare

    comparison = compare(earlier[0], latest) if earlier else None
    out = Path(flags.out or "out")
    paths = cli.claim(out, *report.FILES)
    report.publish(latest, out, comparison)
    print(f"Wrote {' and '.join(map(str, paths))}")
    return cli.Exit.MISMATCH if latest.having(results.Status.WRONG) else cli.Exit.SUCCESS


def qualify(flags: Namespace) -> cli.Exit:
    """Does everything that needs a GPU. Run it again for what is left."""
    deadline = time.monotonic() + flags.deadline
    published = suites.choose(None, fields) if (fields := _fields(flags)) else None
    from bench._src.qualify.command import qualify

    out = Path(flags.out or ("out" if flags.rehearse else "bench/results"))
    stages = flags.stages.replace(",", " ").split()
    with cli.stoppable():
        return qualify(out, deadline, rehearsal=flags.rehearse, published=published, only=stages)


def tune(flags: Namespace) -> cli.Exit:
    """Searches for faster settings on this GPU, and writes them to your tuning table."""
    _require_torch()
    from bench._src.tune.command import tune

    with cli.stoppable():
        return tune(Path(flags.out) if flags.out else None, _fields(flags).get("head_dim"), flags.budget)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} must be a number of seconds above 0")
    return float(text)


def _require_torch() -> None:
    if not importlib.util.find_spec("torch"):  # Only the child process imports it.
        raise ModuleNotFoundError(name="torch")


def _fields(flags: Namespace) -> dict[str, Field]:
    """The flags that were given to describe a suite."""
    given = {name: vars(flags).get(name) for name in (*TEXT_FLAGS, *SWITCHES)}
    return {name: _parse(name, text) for name, text in given.items() if text is not None}


def _parse(name: str, text: str) -> Field:
    def numbers(pattern: str, wanted: str) -> tuple[int, ...]:
        if not re.fullmatch(pattern.replace("N", r"[1-9][0-9]{0,11}"), text.replace(" ", "")):
            raise cli.BadInput(f"--{name}={text} must be {wanted}")
        return tuple(map(int, re.split("[,/]", text.replace(" ", ""))))

    if name in SWITCHES:
        return text
    match name:
        case "published" | "trace" | "cases":
            return Path(text).expanduser()
        case "dtype" | "kv_dtype":
            return text
        case "window_size":
            return numbers(f"{SIDE},{SIDE}", "the left side and the right, such as 1023,0; -1 is unbounded")
        case "softcap":
            try:
                return float(text)
            except ValueError:
                raise cli.BadInput(f"--softcap={text} must be a number") from None
        case "heads":
            return numbers("N/N", "query heads and KV heads, such as 32/8")
        case "length" | "queries":
            return numbers("N(,N)*", "a whole number above 0, or several with commas between them")
    (number,) = numbers("N", "a whole number above 0")
    if number > OPTIONAL_LIMITS.get(name, MAX_BATCH):
        raise cli.BadInput(f"--{name}={text} is too large")
    return number


def run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no µ.
    tool = cli.Tool("attn-bench", ABOUT)

    lister, runner = tool.add("list", list_cases, SUITES), tool.add("run", run_suites, SUITES)
    for command in (lister, runner):
        command.add_argument("--suite", help="Without it, `run` samples each suite that needs no file.")
        for name, about in TEXT_FLAGS.items():
            command.add_argument(f"--{name}", help=about)
        for name, about in SWITCHES.items():
            command.add_switch(name, about, None)
    runner.add_argument("--out", help="The folder for results. By default out.")
    runner.add_argument("--budget", type=seconds, help="Seconds to measure for. The cases span the suite.")
    runner.add_switch("resume", "Add to the results in --out, even if that run finished.")

    command = tool.add("report", redraw)
    command.add_argument("files", nargs="*", type=Path, metavar="FILE", help="[EARLIER.json] RESULTS.json")
    command.add_argument("--out", help="The folder for the report. By default out.")

    command = tool.add("qualify", qualify)
    command.add_argument("--out", help="The folder for the record. By default bench/results.")
    command.add_argument("--deadline", type=seconds, default=DEADLINE_S, help="Seconds in which it ends.")
    command.add_argument("--stages", default="", help="Take only these stages, with commas between them.")
    command.add_argument("--published", help=TEXT_FLAGS["published"])
    command.add_switch("rehearse", "Go through the stages on the CPU, and write to out.")

    command = tool.add("tune", tune)
    command.add_argument("--out", help="The folder for the table. By default the one that the kernels read.")
    command.add_argument("--budget", type=seconds, help="Seconds to search for. By default 500.")
    command.add_argument("--head_dim", help=TEXT_FLAGS["head_dim"])
    tool.run(tuning.BadTable)


if __name__ == "__main__":
    run()
