"""A Llama of two layers with seeded weights, large enough that its tokens depend on attention."""

import json

import numpy as np
from safetensors.numpy import save_file

PROMPTS = [[5, 17, 42, 9, 88, 3, 61, 20, 7, 33, 101], [64, 2, 19], [11, 70, 23, 23, 90, 4]]
NEW_TOKENS = 12


def write(folder, head_dim=64):
    hidden = 4 * head_dim
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128,
        "hidden_size": hidden,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head_dim,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (2 * head_dim, hidden),
        "self_attn.v_proj": (2 * head_dim, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (128, hidden),
        "mlp.up_proj": (128, hidden),
        "mlp.down_proj": (hidden, 128),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (128, hidden), "lm_head": (128, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": np.float32(rng.normal(0, 0.1, shape) if len(shape) == 2 else np.ones(shape))
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
