"""The `attn-parity` command."""

from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from jax_attn._tools import DEFAULT_MODEL, DTYPES, cli, tuning

ABOUT = """Judges attention against a float64 PyTorch reference.

Exit status: 0 all agree, 1 a mismatch, 2 bad input or a bad flag, 3 a fault in this tool or the library."""
SUITES = ("steps", "grid", "prefill", "field", "options", "topk", "scaled", "training")
IMPLEMENTATIONS = ("xla", "pallas", "interpret")
MAX_SEED = 2**31 - 1
# What `check` takes in place of a file's own options.
OPTIONS = {
    "dtype": "The dtype that the inputs had, if they were widened for saving.",
    "out_dtype": "The dtype that out had, if it was widened for saving.",
    "scale": "A number.",
    "window_size": "left,right",
    "softcap": "A number.",
    "alibi_slopes": "A number for each query head, with commas.",
    "sinks": "A number for each query head, with commas.",
    "k_scale": "A number, or one for each KV head.",
    "v_scale": "A number, or one for each KV head.",
    "q_scale": "A number, or one for each KV head.",
    "topk_block_size": "The keys that one of topk_indices stands for.",
    "layer": "An index into the caches' first axis.",
    "layout": "NHD, HND, HPND or NH2D.",
    "q_offsets": "An integer for each sequence, with commas.",
}

# Each command imports its module when it starts, so that --help and a missing torch are handled first.


def _run(flags: Namespace) -> cli.Exit:
    """Judges jax_attn, or your --kernel, on the built-in cases."""
    if not 0 <= flags.seed <= MAX_SEED:
        raise cli.BadInput(f"--seed={flags.seed} must be from 0 to {MAX_SEED}")
    if flags.kernel is None:
        if flags.framework or flags.out:
            raise cli.BadInput("--framework and --out apply only with --kernel")
        from parity._src.commands import run as command

        return command.run(flags.suite, flags.implementation, flags.seed, flags.json)

    from parity._src import user_kernel
    from parity._src.commands import run_kernel

    subject = user_kernel.Kernel.load(flags.kernel, flags.framework)
    return run_kernel.run(subject, flags.suite, flags.seed, flags.json, Path(flags.out or "out"))


def _check(flags: Namespace) -> cli.Exit:
    """Judges saved calls, and says where and why an output is wrong."""
    from parity._src.commands import check

    options = {name: value for name in (*OPTIONS, "causal") if (value := getattr(flags, name)) is not None}
    return check.check(
        flags.files, options, flags.implementation, sample=flags.sample, as_json=flags.json, folder=flags.out
    )


def _diff(flags: Namespace) -> cli.Exit:
    """Finds the first call at which two recordings part."""
    from parity._src.commands import diff

    return diff.diff(flags.recordings, flags.json)


def _model(flags: Namespace) -> cli.Exit:
    """Compares a checkpoint in transformers and here, layer by layer."""
    implementation, *others = flags.implementation or [None]
    if others:
        raise cli.BadInput("model takes one --implementation")
    if flags.steps < 1:
        raise cli.BadInput(f"--steps={flags.steps} must be at least 1")
    from parity._src.commands import model

    return model.run(flags.model, flags.prompt, flags.steps, flags.dtype, implementation, flags.json)


def run() -> NoReturn:
    tool = cli.Tool("attn-parity", ABOUT)

    runner = tool.add("run", _run)
    about = "By default all. Without a GPU, the last four are sampled, and only some are interpreted."
    runner.add_argument("--suite", choices=SUITES, action="append", default=[], help=about)
    runner.add_argument("--seed", type=int, default=0, help="Seeds the values and the order of pages.")
    subject = runner.add_mutually_exclusive_group()
    about = "By default pallas and xla on a GPU, and xla and interpret elsewhere."
    subject.add_argument("--implementation", choices=IMPLEMENTATIONS, action="append", default=[], help=about)
    subject.add_argument("--kernel", help="A module:function that takes paged_attention's arguments.")
    about = "Whose arrays --kernel takes. By default torch's if its module imports torch and not JAX."
    runner.add_argument("--framework", choices=["jax", "torch"], help=about)
    runner.add_argument("--out", help="The folder for the inputs on which --kernel fails. By default out.")

    check = tool.add("check", _check)
    check.add_argument("files", nargs="*", metavar="FILE", help="safetensors, .npz or .pt, or a folder.")
    about = "What to run on a file that has no output."
    check.add_argument("--implementation", choices=IMPLEMENTATIONS, action="append", default=[], help=about)
    check.add_argument("--out", type=Path, help="The folder for report.html.")
    check.add_switch("sample", "Judge only some rows of a very large call, as by default.", True)
    check.add_switch("causal", "This and the flags below replace the file's options.", None)
    for name, about in OPTIONS.items():
        check.add_argument(f"--{name}", help=about)

    diff = tool.add("diff", _diff)
    diff.add_argument("recordings", nargs="*", metavar="A B", help="Two folders, or two files.")

    model = tool.add("model", _model)
    model.add_argument("--model", default=DEFAULT_MODEL, help="A folder, or a name on the Hugging Face hub.")
    model.add_argument("--prompt", default="The quick brown fox jumps over the lazy dog, and then")
    model.add_argument("--steps", type=int, default=16, help="The tokens to decode.")
    model.add_argument("--dtype", choices=DTYPES, help="The dtype to run in.")
    model.add_argument("--implementation", choices=IMPLEMENTATIONS, action="append")

    for command in (runner, check, diff, model):
        command.add_switch("json", "Print JSON; for check, one line a file.")
    tool.run(tuning.BadTable)


if __name__ == "__main__":
    run()
