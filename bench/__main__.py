"""attn-bench: times jax_attn beside its peers, on the same inputs and with one clock.

  attn-bench list --suite=NAME                   the suite's cases, one JSON object a line
  attn-bench run [--suite=NAME] [--budget=S]     writes results.json, results.csv and report.html
  attn-bench report [EARLIER.json] RESULTS.json  redraws saved results, and shows regressions
  attn-bench qualify [--deadline=S]              everything that needs a GPU; run it again for what is left
  attn-bench tune [--budget=S] [--head_dim=N]    searches on the GPU, and writes the card's tuning table

Suites, with the flags that each takes. MODEL is --heads, --head_dim, --page_size, --dtype, --kv_dtype,
--window_size, --softcap, --sinks and --alibi.

  kvcache-steps       [--batch] [--length] [MODEL]
  decode-grid         [MODEL], or --published
  prefill-grid        [MODEL], or --published
  flashinfer-prefill
  rollouts            [MODEL]
  open-models
  trace               --trace [MODEL]
  custom              --length [--queries] [--batch] [MODEL], or --cases

Exit status: 0 success, 1 a wrong output, 2 bad input, 3 a fault of ours.
"""

# The commands import what they need when they run, so that a missing extra is reported in one line.

import importlib.util
import io
import math
import re
import signal
import sys
import time
from pathlib import Path

from absl import flags

from bench._src import results, suites
from bench._src.readers.records import plain
from bench._src.shape import MAX_BATCH
from bench._src.suites.suite import Field
from jax_attn._tools import cli

FLAGS = flags.FlagValues()
TEXT_FLAGS = {
    "published": "An aiconfigurator attention table, CSV or gzipped CSV. Each row becomes a case.",
    "trace": "A request trace in Azure's or Mooncake's format.",
    "cases": "A file of cases, in the form that `list` prints.",
    "batch": "Sequences in a call.",
    "length": "kvcache-steps: the last step. custom: the KV length, or one for each sequence (4096,77).",
    "queries": "custom: queries in a sequence, or a number for each (512,1). By default 1.",
    "heads": "Query heads and KV heads, such as 32/8.",
    "head_dim": "By default 128.",
    "page_size": "By default 64.",
    "dtype": "bfloat16 (the default), float16 or float32.",
    "kv_dtype": "The pool's, if it is FP8: fp8 (which is float8_e4m3fn) or float8_e5m2.",
    "window_size": "The keys that a query sees to its left and to its right, such as 1023,0.",
    "softcap": "Caps the scores, such as 50.",
}
SWITCHES = {
    "sinks": "Give each query head an attention sink.",
    "alibi": "Give each query head an ALiBi slope.",
}
SIDE = "(-1|0|N)"
DEADLINE_S = 570  # It leaves a command that may take ten minutes time to print and draw its record.
for _name, _help in {
    "suite": "Without it, `run` takes a short sample of each suite that needs no file.",
    "out": "The folder for results: by default out; bench/results for qualify; jax_attn's tables for tune.",
    **TEXT_FLAGS,
}.items():
    flags.DEFINE_string(_name, None, _help, flag_values=FLAGS)
for _name, _help in SWITCHES.items():
    flags.DEFINE_bool(_name, False, _help, flag_values=FLAGS)
SUITE_FLAGS = (*TEXT_FLAGS, *SWITCHES)
flags.DEFINE_float(
    "deadline", DEADLINE_S, "Seconds in which `qualify` ends all that it starts.", flag_values=FLAGS
)
flags.DEFINE_float(
    "budget", None, "Seconds to measure for. The cases taken span the suite.", flag_values=FLAGS
)
flags.DEFINE_bool(
    "resume", False, "Add to the results in --out, even if that run finished.", flag_values=FLAGS
)
flags.DEFINE_list("stages", [], "`qualify` takes only these stages.", flag_values=FLAGS)
flags.DEFINE_bool("rehearse", False, "Take `qualify` through its stages on the CPU.", flag_values=FLAGS)


def list_cases() -> cli.Exit:
    _accept("list", "suite", *SUITE_FLAGS)
    for case in _suite().cases:
        print(cli.to_json(plain(case)))
    return cli.Exit.SUCCESS


def run_suites() -> cli.Exit:
    _accept("run", "suite", "out", "budget", "resume", *SUITE_FLAGS)
    budget_s = _seconds("budget")
    suite = _suite() if _given("suite", *SUITE_FLAGS) else None
    _require_torch()
    from bench._src.run.command import run

    _unwind_on_signals()
    return run(suite, Path(FLAGS.out or "out"), budget_s=budget_s, resume=FLAGS.resume)


def redraw(*files: str) -> cli.Exit:
    _accept("report", "out")
    if len(files) not in (1, 2):
        raise cli.BadInput(
            f"report takes a results file, or an earlier and a later one, and got {len(files)}"
        )
    *earlier, latest = (results.load(Path(file), results.Results) for file in files)
    from bench._src import report
    from bench._src.report.changes import compare

    comparison = compare(earlier[0], latest) if earlier else None
    out = Path(FLAGS.out or "out")
    paths = cli.claim(out, *report.FILES)
    report.publish(latest, out, comparison)
    print(f"Wrote {' and '.join(map(str, paths))}")
    return cli.Exit.MISMATCH if latest.having(results.Status.WRONG) else cli.Exit.SUCCESS


def qualify() -> cli.Exit:
    _accept("qualify", "out", "rehearse", "published", "stages", "deadline")
    deadline = time.monotonic() + (_seconds("deadline") or DEADLINE_S)
    published = _suite() if _given("published") else None
    from bench._src.qualify.command import qualify

    _unwind_on_signals()
    out = FLAGS.out or ("out" if FLAGS.rehearse else "bench/results")
    return qualify(Path(out), deadline, rehearsal=FLAGS.rehearse, published=published, only=FLAGS.stages)


def tune() -> cli.Exit:
    _accept("tune", "out", "budget", "head_dim")
    budget_s, head_dim = (
        _seconds("budget"),
        _parse("head_dim", FLAGS.head_dim) if _given("head_dim") else None,
    )
    _require_torch()
    from bench._src.tune.command import tune

    _unwind_on_signals()
    return tune(Path(FLAGS.out) if FLAGS.out else None, head_dim, budget_s)


def _seconds(name: str) -> float | None:
    if (value := FLAGS[name].value) is not None and not 0 < value < math.inf:
        raise cli.BadInput(f"--{name}={value:g} must be a number of seconds above 0")
    return value


def _require_torch() -> None:
    if not importlib.util.find_spec("torch"):  # Only the child process imports it.
        raise ModuleNotFoundError(name="torch")


def _suite() -> suites.Suite:
    return suites.choose(
        FLAGS.suite, {name: _parse(name, getattr(FLAGS, name)) for name in _given(*SUITE_FLAGS)}
    )


def _parse(name: str, text: str) -> Field:
    def numbers(pattern: str, wanted: str) -> tuple[int, ...]:
        if not re.fullmatch(pattern.replace("N", r"[1-9][0-9]{0,11}"), text.replace(" ", "")):
            raise cli.BadInput(f"--{name}={text} must be {wanted}")
        return tuple(map(int, re.split("[,/]", text.replace(" ", ""))))

    match name:
        case "published" | "trace" | "cases":
            return Path(text).expanduser()
        case "dtype" | "kv_dtype" | "sinks" | "alibi":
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
    if number > MAX_BATCH:
        raise cli.BadInput(f"--{name}={text} is too large")
    return number


def _given(*names: str) -> list[str]:
    return [name for name in names if FLAGS[name].present]


def _accept(command: str, *names: str) -> None:
    for name in _given(*FLAGS):
        if name not in names:
            raise cli.BadInput(f"{command} does not take --{name}")


def _unwind_on_signals() -> None:
    """Unwinding saves the results and ends the child processes."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # Leave `nohup` in force.
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII terminal has no µ.
    cli.run(
        "attn-bench",
        __doc__,
        FLAGS,
        {"list": list_cases, "run": run_suites, "report": redraw, "qualify": qualify, "tune": tune},
    )


if __name__ == "__main__":
    run()
