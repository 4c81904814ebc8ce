"""The `attn-parity` command."""

from pathlib import Path
from typing import NoReturn

from absl import flags

from jax_attn._tools import DEFAULT_MODEL, DTYPES, cli

USAGE = """
Usage: attn-parity run [flags]              Judges jax_attn, or your --kernel, on the built-in cases.
       attn-parity check FILE... [flags]    Judges saved calls, and says where and why an output is wrong.
       attn-parity diff A B [--json]        Finds the first call at which two recordings part.
       attn-parity model [flags]            Compares a checkpoint in transformers and here, layer by layer.

The judge is a float64 PyTorch reference. A FILE is safetensors, .npz or .pt, or a folder of them.
Exit status: 0 all agree, 1 a mismatch, 2 bad input or a bad flag, 3 a fault in this tool or the library.
"""

FLAGS = flags.FlagValues()
SUITE = flags.DEFINE_multi_enum(
    "suite",
    None,
    ["steps", "grid", "prefill", "field", "options"],
    "run: the cases. By default all; without a GPU, options is sampled and field is not interpreted",
    flag_values=FLAGS,
)
IMPLEMENTATION = flags.DEFINE_multi_enum(
    "implementation",
    None,
    ["xla", "pallas", "interpret"],
    "run, model, and check of a file with no out: what to judge. By default pallas and xla on a GPU, and xla"
    " and interpret elsewhere; for model, one of pallas and xla",
    flag_values=FLAGS,
)
SEED = flags.DEFINE_integer(
    "seed", 0, "run: seeds the values and the order of pages.", 0, 2**31 - 1, flag_values=FLAGS
)
KERNEL = flags.DEFINE_string(
    "kernel",
    None,
    "run: judge this module:function, which takes paged_attention's arguments.",
    flag_values=FLAGS,
)
FRAMEWORK = flags.DEFINE_enum(
    "framework",
    None,
    ["jax", "torch"],
    "run: whose arrays --kernel takes. By default torch's if its module imports torch and not JAX",
    flag_values=FLAGS,
)
OUT = flags.DEFINE_string(
    "out",
    None,
    "check: the folder for report.html. run --kernel: the folder for failing inputs, by default out.",
    flag_values=FLAGS,
)
JSON = flags.DEFINE_bool("json", False, "Print JSON; for check, one line a file.", flag_values=FLAGS)
SAMPLE = flags.DEFINE_bool(
    "sample", True, "check: judge only some rows of a very large call.", flag_values=FLAGS
)
MODEL = flags.DEFINE_string(
    "model", DEFAULT_MODEL, "model: a folder, or a name on the Hugging Face hub.", flag_values=FLAGS
)
PROMPT = flags.DEFINE_string(
    "prompt", "The quick brown fox jumps over the lazy dog, and then", "model: step 0.", flag_values=FLAGS
)
STEPS = flags.DEFINE_integer("steps", 16, "model: the tokens to decode.", 1, flag_values=FLAGS)
DTYPE = flags.DEFINE_string(
    "dtype",
    None,
    "check: the dtype that the inputs had, if they were widened for saving. model: the dtype to run in.",
    flag_values=FLAGS,
)
OPTIONS = [
    DTYPE,
    flags.DEFINE_bool("causal", None, "check: in place of the file's option.", flag_values=FLAGS),
    *(
        flags.DEFINE_string(name, None, f"check: in place of the file's option; {form}.", flag_values=FLAGS)
        for name, form in {
            "scale": "a number",
            "window_size": "left,right",
            "softcap": "a number",
            "alibi_slopes": "a number for each query head, with commas",
            "sinks": "a number for each query head, with commas",
            "k_scale": "a number, or one for each KV head",
            "v_scale": "a number, or one for each KV head",
            "layer": "an index into the caches' first axis",
            "layout": "NHD, HND, HPND or NH2D",
            "q_offsets": "an integer for each sequence, with commas",
            "out_dtype": "the dtype that out had, if it was widened for saving",
        }.items()
    ),
]

# Each command imports its module when it starts, so that --help and a missing torch are handled first.


def _run() -> cli.Exit:
    if KERNEL.value is None:
        _takes_only("run without --kernel", SUITE, IMPLEMENTATION, SEED)
        from parity._src.commands import run as command

        return command.run(SUITE.value or (), IMPLEMENTATION.value or (), SEED.value, JSON.value)

    _takes_only("run --kernel", SUITE, SEED, KERNEL, FRAMEWORK, OUT)
    from parity._src import user_kernel
    from parity._src.commands import run_kernel

    subject = user_kernel.Kernel.load(KERNEL.value, FRAMEWORK.value)
    return run_kernel.run(subject, SUITE.value or (), SEED.value, JSON.value, Path(OUT.value or "out"))


def _check(*names: str) -> cli.Exit:
    _takes_only("check", IMPLEMENTATION, OUT, SAMPLE, *OPTIONS)
    from parity._src.commands import check

    return check.check(
        names,
        {option.name: option.value for option in OPTIONS if option.value is not None},
        IMPLEMENTATION.value or (),
        sample=SAMPLE.value,
        as_json=JSON.value,
        folder=None if OUT.value is None else Path(OUT.value),
    )


def _diff(*names: str) -> cli.Exit:
    _takes_only("diff")
    from parity._src.commands import diff

    return diff.diff(names, JSON.value)


def _model() -> cli.Exit:
    _takes_only("model", MODEL, PROMPT, STEPS, DTYPE, IMPLEMENTATION)
    implementation = IMPLEMENTATION.value[0] if IMPLEMENTATION.value else None
    if len(IMPLEMENTATION.value or ()) > 1:
        raise cli.BadInput("model takes one --implementation")
    if DTYPE.value not in (None, *DTYPES):
        raise cli.BadInput(f"--dtype is {DTYPE.value!r}; choose from: {', '.join(DTYPES)}")
    from parity._src.commands import model

    return model.run(MODEL.value, PROMPT.value, STEPS.value, DTYPE.value, implementation, JSON.value)


def _takes_only(command: str, *taken: flags.FlagHolder) -> None:
    for name in set(FLAGS) - {flag.name for flag in (JSON, *taken)}:
        if FLAGS[name].present:
            raise cli.BadInput(f"--{name} does not apply to {command}")


def run() -> NoReturn:
    cli.run("attn-parity", USAGE, FLAGS, {"run": _run, "check": _check, "diff": _diff, "model": _model})


if __name__ == "__main__":
    run()
