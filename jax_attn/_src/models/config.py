"""A checkpoint's config.json, and the weights that it implies. Whatever the decoder lacks is an error."""

import dataclasses
import itertools
from typing import Self

from jax_attn._src.models import rope
from jax_attn._src.models.fields import Json, flag, need, real, size

# transformers' defaults, where the architectures differ.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

type Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_length: int
    norm_eps: float
    frequencies: tuple[float, ...]  # of the rotary embedding, in radians a token
    biased: tuple[str, ...]
    normed_heads: bool
    tied: bool
    stop_tokens: tuple[int, ...]
    rope_gain: float = 1.0
    # Each run of like layers: how many they are, and how many keys they see. Empty if all see every key.
    windows: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def parse(cls, given: Json) -> Self:
        """Raises ValueError, naming the key."""
        kind = given.get("model_type")
        need("model_type", kind, *_DEFAULTS)
        given = _DEFAULTS[str(kind)] | given
        for architecture in given.get("architectures") or ():
            # Early Llamas say LLaMA, and a base model has what a tied causal one needs.
            name = str(architecture).replace("LLaMA", "Llama")
            need("architectures", name, *(str(kind).capitalize() + end for end in ("ForCausalLM", "Model")))
        need("hidden_act", given.get("hidden_act", "silu"), "silu", "swish")
        need("quantization_config", given.get("quantization_config"), None)
        layers, hidden, q_heads = (
            size(given, key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")
        )
        kv_heads, head_dim = (
            size(given, "num_key_value_heads", q_heads),
            size(given, "head_dim", hidden // q_heads),
        )
        if q_heads % kv_heads or head_dim % 2:
            raise ValueError(
                f"it has {q_heads}/{kv_heads} heads of size {head_dim}; "
                "the query heads must be a multiple of the KV heads, and the size even"
            )
        attention_biases = (
            (*_QKV, "self_attn.o_proj") if kind != "mistral" and flag(given, "attention_bias") else ()
        )
        mlp_biases = _MLP if kind == "llama" and flag(given, "mlp_bias") else ()
        rotary = rope.parse(given, head_dim)
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=size(given, "intermediate_size"),
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocabulary=size(given, "vocab_size"),
            max_length=rotary.max_length,
            norm_eps=real(given, "rms_norm_eps", 1e-6),
            frequencies=tuple(rotary.frequencies.tolist()),
            rope_gain=rotary.gain,
            windows=() if kind == "llama" else _windows(given, layers),
            biased=_QKV if kind == "qwen2" else attention_biases + mlp_biases,
            normed_heads=kind == "qwen3",
            tied=flag(given, "tie_word_embeddings"),
            stop_tokens=stop_tokens(given.get("eos_token_id")),
        )

    @property
    def outer_shapes(self) -> Shapes:
        table = self.vocabulary, self.hidden
        return {
            "model.embed_tokens.weight": table,
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": table,
        }

    @property
    def layer_shapes(self) -> Shapes:
        hidden, q, kv = self.hidden, self.q_heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: Shapes = {
            "input_layernorm": (hidden,),
            **dict(zip(_QKV, [(q, hidden), (kv, hidden), (kv, hidden)], strict=True)),
            **{f"self_attn.{name}_norm": (self.head_dim,) for name in "qk" if self.normed_heads},
            "self_attn.o_proj": (hidden, q),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        biases = {f"{name}.bias": shapes[name][:1] for name in self.biased}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def _windows(given: Json, layers: int) -> tuple[tuple[int, int | None], ...]:
    if given["model_type"] == "mistral":  # It has no switch, and every layer slides.
        given = given | {"use_sliding_window": True, "max_window_layers": 0}
    slides = flag(given, "use_sliding_window") and given.get("sliding_window", 4096) is not None
    window = size(given, "sliding_window", 4096) if slides else None
    kinds = given.get("layer_types")
    if not kinds:
        first = min(layers, max(0, given.get("max_window_layers", 28))) if slides else layers
        return tuple(run for run in ((first, None), (layers - first, window)) if run[0])
    for kind in kinds:
        need("layer_types", kind, "full_attention", "sliding_attention")
    if "sliding_attention" not in kinds:
        return ()
    if not slides:
        raise ValueError(
            "layer_types has 'sliding_attention', which needs use_sliding_window and sliding_window"
        )
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return tuple(
        (len(list(run)), window if kind == "sliding_attention" else None)
        for kind, run in itertools.groupby(kinds)
    )


def stop_tokens(value: object) -> tuple[int, ...]:
    tokens = () if value is None else tuple(value) if isinstance(value, list) else (value,)
    if any(type(token) is not int for token in tokens):
        raise ValueError(f"eos_token_id is {value!r}; it must be a token id or a list of them")
    return tokens
