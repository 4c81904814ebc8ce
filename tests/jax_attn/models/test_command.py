import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import transformers

from jax_attn._src.models import checkpoint, command
from jax_attn._src.models import generate as generate_module
from jax_attn._src.models.engine import Request
from jax_attn._src.models.text import Text
from tests.jax_attn.models import checkpoints, tokenizer_files

PROMPTS = ["naïve, <b>", "x"]


@pytest.fixture
def generate(monkeypatch, capsys):
    def run(model, *flags):
        monkeypatch.setattr(sys, "argv", ["attn-generate", f"--model={model}", *flags])
        command.FLAGS.unparse_flags()
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            command.run()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(generate):
    def run(model, *flags):
        status, out, err = generate(model, *flags or ["--prompt=x"])
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return run


def test_json_and_streamed_text_are_transformers_and_stop_at_the_end_of_sequence(own_copy, generate):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(own_copy)
    prompts = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    stop = checkpoints.greedy(own_copy, prompts[1:], 4)[0][-1]
    checkpoints.edit(own_copy / "generation_config.json", eos_token_id=[256, stop])
    expected = checkpoints.greedy(own_copy, prompts, 24)
    texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in expected]
    assert len(expected[0]) > len(expected[1]) and expected[1][-1] == stop

    flags = [*(f"--prompt={prompt}" for prompt in PROMPTS), "--max_new_tokens=24"]
    status, out, err = generate(own_copy, *flags, "--json")
    assert status == 0 and "tokens/s" in err
    assert [json.loads(line) for line in out.splitlines()] == [
        {"prompt": prompt, "text": text, "token_ids": tokens}
        for prompt, text, tokens in zip(PROMPTS, texts, expected, strict=True)
    ]
    assert generate(own_copy, *flags)[1] == "".join(f"{text}\n" for text in texts)


@pytest.mark.parametrize("kv_dtype", ["int8", pytest.param("float8_e4m3fn", marks=pytest.mark.full)])
def test_a_scaled_pool(qwen3, generate, monkeypatch, kv_dtype):
    engines, make = [], generate_module.Engine
    monkeypatch.setattr(
        generate_module, "Engine", lambda *args, **named: engines.append(make(*args, **named)) or engines[0]
    )
    status, out, err = generate(
        qwen3, "--prompt=naïve", "--max_new_tokens=1", f"--kv_dtype={kv_dtype}", "--json"
    )
    assert status == 0 and f"with a scaled {kv_dtype} cache" in err
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(qwen3)("naïve").input_ids
    assert [json.loads(out)["token_ids"]] == checkpoints.greedy(qwen3, [prompt], 1)
    pool = engines[0]._cache.k
    assert pool.dtype == kv_dtype and np.all(pool.scales[:, 0, : len(prompt)] > 0)


def test_the_stream_and_the_json_keep_the_space_after_the_prompt(own_copy, generate, monkeypatch):
    vocabulary = tokenizer_files.llama_2(own_copy)
    checkpoints.edit(own_copy / "config.json", vocab_size=len(vocabulary))

    class Scripted:
        def __init__(self, *_, **__):
            pass

        def add(self, prompt, count):
            tokens = [vocabulary[token] for token in ("▁b", "<0xC3>", "<0xA9>", "<0xE4>")]
            return Request(prompt, count, tokens, finished=True)

    monkeypatch.setattr(checkpoint, "load", lambda *_, **__: None)
    monkeypatch.setattr(generate_module, "Engine", Scripted)
    assert generate(own_copy, "--prompt=a")[1] == " bé\ufffd\n"
    assert json.loads(generate(own_copy, "--prompt=a", "--json")[1])["text"] == " bé\ufffd"


CHECK = "--prompt=a", "--max_new_tokens=2", "--implementation=interpret", "--check"
WRONG_KERNEL = """
import sys
from jax_attn._src.kernels import select
from jax_attn._src.models import command
from jax_attn._src.xla import attention

def attend(call, target):
    out, lse = attention.attend(call := call.appended())
    return out * 1.05, lse, call.cache

select.attend, sys.modules["torch"] = attend, None
command.run()
"""


@pytest.mark.full
def test_check_fails_a_wrong_kernel_with_one_line_and_no_torch(qwen3):
    """In a process of its own, because JAX would repeat the error at exit."""
    child = subprocess.run(
        [sys.executable, "-c", WRONG_KERNEL, f"--model={qwen3}", *CHECK], capture_output=True, text=True
    )
    assert (child.returncode, child.stdout, child.stderr.count("\n")) == (1, "", 1), child.stderr
    assert "in step 0, the Pallas kernels and XLA differ: the output is worst at row 0" in child.stderr


@pytest.mark.full
def test_it_checks_the_interpreted_kernels_and_imports_no_torch(qwen3):
    program = (
        "import sys; sys.modules['torch'] = None; from jax_attn._src.models import command; command.run()"
    )
    flags = (
        f"--model={qwen3}",
        "--prompt=ab",
        "--max_new_tokens=2",
        "--implementation=interpret",
        "--json",
        "--check",
    )
    child = subprocess.run(
        [sys.executable, "-c", program, *flags], capture_output=True, text=True, timeout=400
    )
    assert child.returncode == 0, child.stderr
    assert (
        "interpreted on the host, agree with XLA" in child.stderr and "all 4 attention calls" in child.stderr
    )
    assert [json.loads(child.stdout)["token_ids"]] == checkpoints.greedy(qwen3, [Text(qwen3).encode("ab")], 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "architectures is"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor is '4'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention'"),
        (
            {"layer_types": None, "use_sliding_window": True, "sliding_window": -8, "max_window_layers": 1},
            "sliding_window is -8",
        ),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"num_key_value_heads": 3}, "4/3 heads"),
        ({"intermediate_size": 64}, "it must be (32, 64)"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
    ],
)
def test_what_the_decoder_lacks_is_refused(changes, words, own_copy, refusal):
    checkpoints.edit(own_copy / "config.json", **changes)
    assert words in refusal(own_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(name, own_copy, refusal):
    (own_copy / name).write_bytes((own_copy / name).read_bytes()[:-9])
    assert f"{name} cannot be read" in refusal(own_copy)
    (own_copy / name).unlink()
    assert f"has no {name}" in refusal(own_copy)


def test_damaged_weights_give_no_text(own_copy, refusal):
    weights = safetensors.numpy.load_file(own_copy / "model.safetensors")
    safetensors.numpy.save_file(
        weights | {"model.norm.weight": np.full(32, np.nan, np.float32)}, own_copy / "model.safetensors"
    )
    # The shapes of test_a_shared_prefix_is_computed_once, which then compiles nothing.
    flags = "--prompt=xy", "--max_new_tokens=47", "--page_size=4", "--dtype=bfloat16"
    assert "not finite" in refusal(own_copy, *flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--json"], "at least one --prompt"),
        (["--prompt="], "no tokens"),
        (["--prompt=\udcff"], "not UTF-8"),
        (["--prompt=x", "y"], "takes only flags"),
        (["--prompt=x", "--dtype=int8"], "--dtype"),
        (["--prompt=x", "--max_new_tokens=0"], "--max_new_tokens"),
        (["--prompt=x", "--max_new_tokens=257"], "context of 256"),
        (["--prompt=x", "--page_size=4", "--num_pages=15"], "needs 16 pages of 4"),
        (["--prompt=x", "--tensor_parallel=3"], "2 KV heads"),
        (["--prompt=x", "--implementation=interpret", "--dtype=float32"], "bfloat16 or float16"),
        (["--prompt=x", "--check", "--implementation=xla"], "runs no kernel"),
        (["--prompt=x", "--check", "--dtype=float32"], "--check has no kernel to check: "),
    ],
)
def test_a_bad_flag_is_one_line(flags, words, qwen3, refusal):
    assert words in refusal(qwen3, *flags)


def test_a_path_that_is_no_folder(refusal, tmp_path):
    assert "is no folder" in refusal(tmp_path / "absent")


def test_a_bad_stop_token_is_traced_to_its_file(own_copy, refusal):
    checkpoints.edit(own_copy / "generation_config.json", eos_token_id="7")
    assert "generation_config.json" in refusal(own_copy)
