"""The `attn-generate` command."""

from typing import NoReturn

from absl import flags

from jax_attn._src import cli

USAGE = """
Usage: attn-generate [--model=ID_OR_DIR] --prompt=TEXT [--prompt=TEXT ...] [flags]

Generates greedily from a Llama, Mistral, Qwen2 or Qwen3 checkpoint, through the paged cache.
Exit status: 0 success, 1 --check failed, 2 bad input or a bad flag, 3 a fault in this tool or the library.
"""
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("bfloat16", "float16", "float32")
KV_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")

FLAGS = flags.FlagValues()
MODEL = flags.DEFINE_string(
    "model", DEFAULT_MODEL, "A folder, or a model's name on the Hugging Face hub.", flag_values=FLAGS
)
PROMPT = flags.DEFINE_multi_string(
    "prompt", None, "The text to continue. Up to 64 run at once", flag_values=FLAGS
)
MAX_NEW_TOKENS = flags.DEFINE_integer(
    "max_new_tokens",
    64,
    "The most for each prompt. Both must fit the model's context and the pool.",
    1,
    flag_values=FLAGS,
)
DTYPE = flags.DEFINE_enum(
    "dtype",
    None,
    DTYPES,
    "Of the weights. By default float32 with XLA on a CPU, and otherwise bfloat16.",
    flag_values=FLAGS,
)
KV_DTYPE = flags.DEFINE_enum(
    "kv_dtype",
    None,
    KV_DTYPES,
    "Of a cache with a scale for each token and head. By default the cache has the weights' dtype.",
    flag_values=FLAGS,
)
PAGE_SIZE = flags.DEFINE_integer("page_size", 64, "Tokens in a page.", 1, 2**14, flag_values=FLAGS)
NUM_PAGES = flags.DEFINE_integer(
    "num_pages",
    None,
    "The most pages in the pool. By default, enough never to preempt.",
    1,
    flag_values=FLAGS,
)
IMPLEMENTATION = flags.DEFINE_enum(
    "implementation",
    None,
    ["xla", "pallas", "interpret"],
    "Of the attention. By default Pallas where it can run.",
    flag_values=FLAGS,
)
TENSOR_PARALLEL = flags.DEFINE_integer(
    "tensor_parallel",
    1,
    "Devices that share the heads and the MLP, a divisor of the KV heads. On a CPU, set JAX_NUM_CPU_DEVICES.",
    1,
    flag_values=FLAGS,
)
CHECK = flags.DEFINE_bool(
    "check",
    False,
    "Compute every attention call with XLA too, and fail if the kernels differ.",
    flag_values=FLAGS,
)
CHAT = flags.DEFINE_bool(
    "chat", False, "Put each prompt in the model's chat template, as one user message.", flag_values=FLAGS
)
JSON = flags.DEFINE_bool("json", False, "Print a line of JSON for each prompt, in order.", flag_values=FLAGS)


def _generate() -> cli.Exit:
    if not PROMPT.value:
        raise cli.BadInput("give at least one --prompt=TEXT")
    from jax_attn._src.models.generate import generate  # After --help, and where a missing extra is caught.

    return generate(
        MODEL.value,
        PROMPT.value,
        max_new_tokens=MAX_NEW_TOKENS.value,
        dtype=DTYPE.value,
        kv_dtype=KV_DTYPE.value,
        page_size=PAGE_SIZE.value,
        num_pages=NUM_PAGES.value,
        implementation=IMPLEMENTATION.value,
        tensor_parallel=TENSOR_PARALLEL.value,
        checked=CHECK.value,
        chat=CHAT.value,
        as_json=JSON.value,
    )


def run() -> NoReturn:
    cli.run("attn-generate", USAGE, FLAGS, _generate, extra="generate")
