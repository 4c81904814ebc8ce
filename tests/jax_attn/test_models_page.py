"""Runs each row of docs/models.md against transformers' own attention."""

import functools
import pathlib
import re
import sys

import jax
import numpy as np
import pytest
import torch
import transformers

from jax_attn.cache import PageAllocator, PagedKVCache, StepBuilder

PAGE = (pathlib.Path(__file__).parents[2] / "docs/models.md").read_text()
ROWS = {
    name: cells for name, *cells in re.findall(r"(?m)^\| (.+?) \| `(head_dim.*?)` \| (?:`(.*)` )?\|$", PAGE)
}
PROMPT, TOKENS, IMAGE = 29, 34, range(9, 24)

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
DEEPSEEK = "deepseek_v3", {"num_key_value_heads": 4, "q_lora_rank": 16, "first_k_dense_replace": 2}
INDEXER = {"index_topk": 6, "index_n_heads": 4}
V4_LAYERS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
MODELS = {
    "DeepSeek-V3, latent": DEEPSEEK,
    "DeepSeek-V3, expanded": DEEPSEEK,
    "DeepSeek-V3.2": ("deepseek_v32", DEEPSEEK[1] | INDEXER),
    "DeepSeek-V4": (
        "deepseek_v4",
        {"num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 11}
        | {"layer_types": list(V4_LAYERS), "compress_rates": V4_LAYERS, "index_topk": 3, "index_n_heads": 4}
        | {"mlp_layer_types": ["moe"] * 2, "n_routed_experts": 2, "num_experts_per_tok": 1},
    ),
    "GLM-5": ("glm_moe_dsa", DEEPSEEK[1] | INDEXER | {"indexer_types": ["full", "shared"]}),
    "MiniMax-M3": (
        "minimax_m3_vl_text",
        {"layer_types": ["indexed_attention"] * 2, "index_n_heads": 2, "index_block_size": 3}
        | {"index_topk_blocks": 3, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 16},
    ),
    "Qwen4": (
        "qwen4_text",
        {"layer_types": ["indexed_attention"] * 2, "indexer_budget": 8, "indexer_n_heads": 4},
    ),
    "Gemma 2": ("gemma2", MIXED | {"query_pre_attn_scalar": 144}),
    "Gemma 3 with an image": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 168}),
    "gpt-oss": ("gpt_oss", MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "Llama 4": (
        "llama4_text",
        {"attention_chunk_size": 10, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 16},
    ),
    "Mistral": ("mistral", {"head_dim": 128, "sliding_window": 11}),
    "Phi-3": ("phi3", {"hidden_size": 4 * 96, "sliding_window": 11, "initializer_range": 0.08}),
    "Qwen3": ("qwen3", {}),
}
QUICK = ("DeepSeek-V3.2", "Gemma 3 with an image")


def recorded(name, monkeypatch):
    """The config, and for each layer of one pass over all the tokens: the module, and its arrays by token."""
    kind, fields = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | fields)
    model = transformers.AutoModel.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    ).eval()
    source, layers, latest = sys.modules[type(model).__module__], [], {}
    eager = source.eager_attention_forward

    def recording(module, *arguments, **options):
        out, weights = eager(module, *arguments, **options)
        q, k, v = (x[0].transpose(0, 1).numpy() for x in arguments[:3])
        layers.append((module, {"q": q, "k": k, "v": v, "out": out[0].numpy()} | latest))
        if kind == "deepseek_v4":  # Only GLM-5 passes a selection on to the next layer.
            latest.clear()
        return out, weights

    def keep(array, _module, _inputs, result):
        latest[array] = (result[0][0].transpose(0, 1) if isinstance(result, tuple) else result[0]).numpy()

    monkeypatch.setattr(source, "eager_attention_forward", recording)
    for path, module in model.named_modules():
        if array := {"kv_a_layernorm": "latent", "indexer": "selected"}.get(path.rpartition(".")[2]):
            module.register_forward_hook(functools.partial(keep, array))
        if hasattr(module, "sinks"):
            torch.nn.init.normal_(module.sinks, std=2)
    with torch.no_grad():
        embeds, masks = torch.randn(1, TOKENS, config.hidden_size), None
        if "image" in name:
            blocks = source.get_block_sequence_ids_for_mask(
                torch.tensor([[t in IMAGE for t in range(TOKENS)]])
            )
            masks = source.create_masks_for_vision_model(model.config, embeds, None, None, None, blocks)
        model(inputs_embeds=embeds, attention_mask=masks, use_cache=False)
    return config, layers


def test_every_row_has_a_model():
    assert ROWS.keys() == MODELS.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.full) for x in MODELS]
)
def test_the_rows_call_gives_what_transformers_gives(name, monkeypatch):
    (config, layers), page = recorded(name, monkeypatch), {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), page)
    pool = eval(f"dict({ROWS[name][0]})")
    kv_heads = 1 if "latent" in pool else config.num_key_value_heads
    cache = PagedKVCache.create(
        num_layers=2, kv_heads=kv_heads, num_pages=9, page_size=4, dtype="float32", **pool
    )
    scaling = layers[0][0].scaling

    @jax.jit(static_argnames=("chunk", "rate"))
    def attention(cache, step, layer, rows, values, chunk, rate):
        names = page | values | rows | {"config": config, "step": step, "chunk": chunk, "scaling": scaling}
        attend = functools.partial(
            cache.attend, step=step, layer=layer, **eval(f"dict({ROWS[name][1]})", names)
        )
        if "latent" not in pool:
            return attend(rows["q"], rows["k"], rows["v"])
        if rate:  # Its second pool is in pages of two, backwards.
            pool_and_table = (
                values["compressed"].reshape(-1, 2, 1, 512)[::-1],
                np.arange(16 // rate)[None, ::-1],
            )
            return page["two_pools"](
                attend, rows["q"], rows["k"], step, *pool_and_table, rate, rows.get("selected")
            )
        k_rope = rows["k"][:, 0, -64:]
        return page["latent_attention"](attend, rows["q"], rows["latent"], k_rope, values["kv_b_proj"])

    allocator, builder = PageAllocator(9, 4), StepBuilder(9, batch_sizes=(1,), token_counts=(PROMPT,))
    allocator.add("a")
    kinds = (
        getattr(config, "layer_types", None)
        or ["sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"] * 2
    )
    for tokens in [range(PROMPT), *([token] for token in range(PROMPT, TOKENS))]:
        allocator.grow("a", len(tokens))
        step = builder.build(allocator, {"a": tokens})
        for layer, ((module, arrays), kind) in enumerate(zip(layers, kinds, strict=True)):
            values = {path.removesuffix(".weight"): x.numpy() for path, x in module.state_dict().items()}
            values["left"] = config.sliding_window - 1 if kind == "sliding_attention" else -1
            values["block_ends"] = np.where(np.isin(tokens, IMAGE), IMAGE.stop, 0)
            chunk = config.attention_chunk_size if kind == "chunked_attention" else None
            rows = {array: x[list(tokens)] for array, x in arrays.items()}
            values["compressed"] = arrays["k"][TOKENS : TOKENS + TOKENS // V4_LAYERS.get(kind, 1)]
            out, cache = attention(cache, step, layer, rows, values, chunk, V4_LAYERS.get(kind))
            np.testing.assert_allclose(out, rows["out"], atol=1e-4 * np.abs(rows["out"]).max())
