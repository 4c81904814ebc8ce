"""The decoder and the engine against transformers."""

import random

import jax.numpy as jnp
import pytest
import transformers

from jax_attn import models
from jax_attn._src.models import engine
from jax_attn.cache import PageAllocator, StepBuilder
from tests.jax_attn.models import checkpoints
from tests.jax_attn.models.checkpoints import SMOL
from tests.marks import full

pytestmark = pytest.mark.optimised
_rng = random.Random(0)
PROMPTS = [[_rng.randrange(256) for _ in range(length)] for length in (21, 1, 9, 14)]
PROMPTS.append(PROMPTS[0][:17])  # It can reuse the first one's pages.
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 3.0}
BIASES = {"mlp_bias": True, "attention_bias": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
SMALL_STEPS = {"max_batch": 4, "max_tokens": 16}


@pytest.mark.parametrize(
    ("kind", "fields", "devices"),
    [
        full("qwen2", {"shard": "20KB", "tie_word_embeddings": True, "rope_scaling": YARN} | SLIDING, 1),
        ("qwen3", {"head_dim": 16, "attention_bias": True}, 2),
        full("mistral", {"sliding_window": 5, "head_dim": 16}, 2),
        full("mistral", {"sliding_window": None, "rope_theta": 500.0}, 1),
        full("llama", {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 128}}, 1),
        full("llama", {"rope_scaling": LINEAR, "rms_norm_eps": 0.1, "intermediate_size": 47} | BIASES, 2),
    ],
)
def test_a_tiny_checkpoint_gives_transformers_tokens_in_a_pool_that_preempts(kind, fields, devices, tmp_path):
    folder = checkpoints.save(tmp_path, kind, **fields)
    decoder = models.load(folder, dtype=jnp.float32, tensor_parallel=devices)
    assert decoder.layers["self_attn.q_proj.weight"].addressable_shards[0].data.size * devices == (
        decoder.layers["self_attn.q_proj.weight"].size
    )
    requests = checkpoints.finish(
        models.Engine(decoder, num_pages=12, page_size=4, **SMALL_STEPS), PROMPTS, 20
    )
    assert [request.generated for request in requests] == checkpoints.greedy(folder, PROMPTS, 20)
    gives_every_page_back = kind == "mistral" and fields["sliding_window"] is not None
    assert any(request.preemptions for request in requests) != gives_every_page_back


@pytest.mark.full
def test_smollm2_gives_transformers_tokens_with_and_without_preemption():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say hi."}], add_generation_prompt=True, tokenize=False
    )
    texts = ["The capital of France is", "def fibonacci(n):\n    ", chat, "Once upon a time, " * 9, "1"]
    prompts = [tokenizer(text).input_ids for text in texts]
    expected = checkpoints.greedy(SMOL, prompts, 14)
    assert expected[2][-1] == tokenizer.eos_token_id
    decoder = models.load(SMOL, dtype=jnp.float32)
    for num_pages, preempts in (64, False), (10, True):
        served = models.Engine(decoder, num_pages=num_pages, page_size=8, max_batch=4, max_tokens=32)
        requests = checkpoints.finish(served, prompts, 14)
        assert [request.generated for request in requests] == expected
        assert any(request.preemptions for request in requests) == preempts


def test_a_decode_step_allocates_nothing_by_the_pool(qwen3):
    decoder, allocator = models.load(qwen3), PageAllocator(1, 16)
    allocator.add(0)
    allocator.grow(0)
    step = StepBuilder(8).build(allocator, {0: [5]})
    small, large = (
        engine.next_tokens.lower(decoder, decoder.new_cache(pages, 16), step, None)
        .compile()
        .memory_analysis()
        for pages in (8, 2048)
    )
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    assert large.alias_size_in_bytes == 2 * 2 * 2048 * 16 * 2 * 32 * 2


@pytest.mark.full
def test_two_hundred_steps_of_arrivals_compile_at_most_ten_programs(qwen3, compilations):
    served, rng, requests = (
        models.Engine(models.load(qwen3), num_pages=150, page_size=16),
        random.Random(0),
        [],
    )
    compilations.clear()
    for step in range(200):
        for _ in range(30 if step == 100 else rng.random() < 0.2):
            prompt = [rng.randrange(256) for _ in range(rng.choice([1, 9, 40, 200]))]
            requests.append(served.add(prompt, rng.randrange(1, 40)))
        served.step()
    assert sum(request.finished for request in requests) > 50
    assert 5 <= len(compilations) <= 10


def test_a_shared_prefix_is_computed_once(qwen3, monkeypatch):
    served, computed, build = (
        models.Engine(models.load(qwen3), num_pages=12, page_size=4),
        [],
        StepBuilder.build,
    )

    def counted(builder, allocator, tokens):
        computed.extend(map(len, tokens.values()))
        return build(builder, allocator, tokens)

    monkeypatch.setattr(StepBuilder, "build", counted)
    for prompt in PROMPTS[0], [*PROMPTS[0][:17], 0, 0]:
        checkpoints.finish(served, [prompt], 1)
    assert computed == [21, 3]
